// gradK for the elementwise rules. To add one, define it here, name it in elementwise.cu, and give
// it a twin in lionk_cuda/backends/directions.py.
#pragma once

#include "kernels/update_rule.cuh"

namespace lionk {

struct Identity {
  static LIONK_DEVICE float at(float u, float) { return u; }
};

struct Sign {
  static LIONK_DEVICE float at(float u, float) { return u == 0.0f ? 0.0f : copysignf(1.0f, u); }
};

struct Clip {
  static LIONK_DEVICE float at(float u, float threshold) {
    return fminf(fmaxf(u * (1.0f / threshold), -1.0f), 1.0f);
  }
};

struct Tanh {
  static LIONK_DEVICE float at(float u, float threshold) { return tanhf(u * (1.0f / threshold)); }
};

struct SoftSign {
  static LIONK_DEVICE float at(float u, float threshold) {
    return fabsf(u) > threshold ? copysignf(1.0f, u) : 0.0f;
  }
};

// A direction is built per tensor, fetches what state it has, and maps u to gradK(u).
template <class Function>
struct Pointwise {
  float threshold;

  LIONK_DEVICE Pointwise(const Coefficients& group, const SweepEntry&)
      : threshold(group.threshold) {}

  LIONK_DEVICE uint4 fetch(Span) const { return make_uint4(0, 0, 0, 0); }

  LIONK_DEVICE Pack operator()(Span, uint4, Pack u, const Pack&) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      // Adding 0 * u lets a NaN or an infinity show in the weight. Comparisons would hide it.
      u.v[i] = fmaf(0.0f, u.v[i], Function::at(u.v[i], threshold));
    }
    return u;
  }
};

struct AdamW {
  Array variance;
  float keep, take, eps, unbias, unbias_root;

  LIONK_DEVICE AdamW(const Coefficients& group, const SweepEntry& entry)
      : variance{reinterpret_cast<uint64_t>(entry.variance), kF32},
        keep(group.variance_keep),
        take(group.variance_take),
        eps(group.eps),
        unbias(-1.0f / expm1f(*entry.step * group.log_keep)),
        unbias_root(1.0f / sqrtf(-expm1f(*entry.step * group.log_variance_keep))) {}

  LIONK_DEVICE uint4 fetch(Span at) const { return lionk::fetch(variance, at); }

  LIONK_DEVICE Pack operator()(Span at, uint4 bits, Pack u, const Pack& g) const {
    Pack v = decode(kF32, bits);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      v.v[i] = fmaf(keep, v.v[i], take * g.v[i] * g.v[i]);
      u.v[i] = unbias * u.v[i] / fmaf(sqrtf(v.v[i]), unbias_root, eps);
    }
    store(variance, at, v);
    return u;
  }
};

}  // namespace lionk
