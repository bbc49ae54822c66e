// The Lion-K update, which every kernel that touches momentum or weights goes through:
//
//     u = old_share * m + new_share * g        (m and u are -M and -M~ of the paper)
//     m = keep * m + take * g
//     w = w - lr * (scale * gradK(u) + weight_decay * w)
#pragma once

#include "kernels/packs.cuh"

namespace lionk {

LIONK_DEVICE bool skipped(const Context& context) {
  return context.found_inf && *context.found_inf != 0.0f;
}

struct MomentumBits {
  uint4 grad, momentum;
};

class MomentumRule {
 public:
  // Without a momentum buffer, u is the gradient: that is the function msign.
  LIONK_DEVICE MomentumRule(const Context& context, const Operands& operands)
      : grad_(operands.grad), momentum_(operands.momentum), frozen_(skipped(context)) {
    if (!momentum_.address) return;
    const Coefficients& group = context.groups[operands.group];
    keep_ = group.keep, take_ = group.take;
    old_share_ = group.old_share, new_share_ = group.new_share;
    if (context.grad_scale) unscale_ = 1.0f / *context.grad_scale;
  }

  LIONK_DEVICE MomentumBits fetch(Span at) const {
    return {lionk::fetch(grad_, at),
            momentum_.address ? lionk::fetch(momentum_, at) : make_uint4(0, 0, 0, 0)};
  }

  LIONK_DEVICE Pack gradient(const MomentumBits& bits) const {
    Pack g = decode(grad_.format, bits.grad);
#pragma unroll
    for (int i = 0; i < kPack; ++i) g.v[i] *= unscale_;
    return g;
  }

  // u, with nothing written.
  LIONK_DEVICE Pack peek(const MomentumBits& bits) const {
    return mix(old_share_, new_share_, bits);
  }

  // u, with the new momentum written.
  LIONK_DEVICE Pack advance(Span at, const MomentumBits& bits) const {
    if (momentum_.address && !frozen_) store(momentum_, at, mix(keep_, take_, bits));
    return peek(bits);
  }

 private:
  LIONK_DEVICE Pack mix(float of_momentum, float of_grad, const MomentumBits& bits) const {
    const Pack g = gradient(bits);
    Pack m = decode(momentum_.format, bits.momentum);
#pragma unroll
    for (int i = 0; i < kPack; ++i) m.v[i] = fmaf(of_momentum, m.v[i], of_grad * g.v[i]);
    return m;
  }

  Array grad_, momentum_;
  bool frozen_;
  float keep_ = 0.0f, take_ = 0.0f, old_share_ = 0.0f, new_share_ = 1.0f, unscale_ = 1.0f;
};

// An fp32 weight, or a 16-bit weight in x and y with its residual in z and w.
using WeightBits = uint4;

// The residual of a 16-bit weight is an int16 that counts 2^-16ths of the weight's last place: for
// bf16, the low half of an fp32 master. Being relative, it is harmless if the weight is
// overwritten. lionk_cuda/backends/residual.py has the same format.
class WeightRule {
 public:
  LIONK_DEVICE WeightRule(const Context& context, const Operands& operands)
      : weight_(operands.weight), residual_(operands.residual), scale_(operands.scale) {
    const Coefficients& group = context.groups[operands.group];
    lr_ = group.lr, decay_ = group.weight_decay, cautious_ = group.cautious != 0.0f;
  }

  LIONK_DEVICE WeightBits fetch(Span at) const {
    WeightBits bits = lionk::fetch(weight_, at);
    if (residual_.address) {
      const uint4 residual = lionk::fetch({residual_.address, kInt16}, at);
      bits.z = residual.x, bits.w = residual.y;
    }
    return bits;
  }

  LIONK_DEVICE void apply(Span at, WeightBits bits, const Pack& direction) const {
    Pack w = decode(weight_.format, bits);
    if (residual_.address) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const int16_t count = (i < 2 ? bits.z : bits.w) >> (16 * (i % 2));
        w.v[i] = fmaf(count, __uint_as_float(residual_unit(w.v[i])), w.v[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float d = scale_ * direction.v[i];
      const float decay = cautious_ && d * w.v[i] < 0.0f ? 0.0f : decay_;
      w.v[i] = fmaf(-lr_, fmaf(decay, w.v[i], d), w.v[i]);
    }
    const uint4 rounded = encode(weight_.format, w);
    put(weight_, at, rounded);
    if (residual_.address) {
      put({residual_.address, kInt16}, at, remainder(w, decode(weight_.format, rounded)));
    }
  }

 private:
  LIONK_DEVICE uint32_t residual_unit(float rounded) const {
    return weight_.format == kF16 ? binade(rounded, -14) - ((10 + 16) << 23)
                                  : binade(rounded, -100) - ((7 + 16) << 23);
  }

  LIONK_DEVICE uint4 remainder(const Pack& exact, const Pack& rounded) const {
    uint32_t counts[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float per_unit = reciprocal_of_binade(residual_unit(rounded.v[i]));
      counts[i] = min(max(__float2int_rn((exact.v[i] - rounded.v[i]) * per_unit), -32768), 32767);
    }
    return make_uint4((counts[0] & 0xffff) | counts[1] << 16,
                      (counts[2] & 0xffff) | counts[3] << 16, 0, 0);
  }

  Array weight_, residual_;
  float scale_, lr_, decay_;
  bool cautious_;
};

}  // namespace lionk
