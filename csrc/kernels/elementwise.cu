// Kernels that sweep once over a list of tensors. The first is the whole step of every elementwise
// rule; the next two are its halves, for directions that are computed between them.
#include <map>

#include "host/launch.h"
#include "kernels/directions.cuh"
#include "kernels/kernels.h"
#include "kernels/norms.cuh"

namespace lionk {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kDepth = 4;  // packs per thread and array in flight
constexpr int kWarpElements = 32 * kDepth * kPack;
constexpr int kBlockElements = kWarps * kWarpElements;

// The tensor of this block, and the consecutive elements of it that belong to this warp.
struct Slice {
  const SweepEntry& entry;
  int64_t first;

  LIONK_DEVICE Span pack(int i) const {
    const int64_t index = first + (32 * i + threadIdx.x % 32) * kPack;
    return span(index, entry.size - index);
  }
};

LIONK_DEVICE Slice locate(const SweepParams& params) {
  const int tensor = params.blocks.owner(blockIdx.x);
  const int64_t block = blockIdx.x - params.blocks.first[tensor];
  return {params.entries[tensor], block * kBlockElements + threadIdx.x / 32 * kWarpElements};
}

template <class Direction>
__global__ __launch_bounds__(kThreads,
                             2) void elementwise_step(const __grid_constant__ SweepParams params) {
  if (skipped(params.context)) return;
  const Slice slice = locate(params);
  const Operands& operands = slice.entry.operands;
  const MomentumRule momentum(params.context, operands);
  const WeightRule weights(params.context, operands);
  const Direction direction(params.context.groups[operands.group], slice.entry);

  MomentumBits m[kDepth];
  WeightBits w[kDepth];
  uint4 state[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    m[i] = momentum.fetch(slice.pack(i));
    w[i] = weights.fetch(slice.pack(i));
    state[i] = direction.fetch(slice.pack(i));
  }
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const Span at = slice.pack(i);
    const Pack u = momentum.advance(at, m[i]);
    weights.apply(at, w[i], direction(at, state[i], u, momentum.gradient(m[i])));
  }
}

// Advances the momentum and writes scale * u to `direction`.
__global__ __launch_bounds__(kThreads) void momentum_half(
    const __grid_constant__ SweepParams params) {
  const Slice slice = locate(params);
  const MomentumRule momentum(params.context, slice.entry.operands);
  MomentumBits m[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) m[i] = momentum.fetch(slice.pack(i));
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    Pack u = momentum.advance(slice.pack(i), m[i]);
#pragma unroll
    for (int j = 0; j < kPack; ++j) u.v[j] *= slice.entry.operands.scale;
    store(slice.entry.direction, slice.pack(i), u);
  }
}

LIONK_DEVICE void scale_by_neuron(const SweepEntry& entry, Span at, Pack& direction) {
  const int64_t line = at.index / entry.inner;
  int64_t outer = line / entry.fan_in;
  int input = line - outer * entry.fan_in, inner = at.index - line * entry.inner;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < at.size) direction.v[i] *= entry.variance[outer * entry.inner + inner];
    if (++inner < entry.inner) continue;
    inner = 0;
    if (++input == entry.fan_in) input = 0, ++outer;
  }
}

// Applies `direction`, times a factor per neuron if there is one, and the decay.
__global__ __launch_bounds__(kThreads) void update_half(
    const __grid_constant__ SweepParams params) {
  if (skipped(params.context)) return;
  const Slice slice = locate(params);
  const WeightRule weights(params.context, slice.entry.operands);
  WeightBits w[kDepth];
  uint4 d[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    w[i] = weights.fetch(slice.pack(i));
    d[i] = fetch(slice.entry.direction, slice.pack(i));
  }
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    Pack direction = decode(slice.entry.direction.format, d[i]);
    if (slice.entry.variance) scale_by_neuron(slice.entry, slice.pack(i), direction);
    weights.apply(slice.pack(i), w[i], direction);
  }
}

// The whole step for gradK = each row over its norm. A warp reads its row twice: the second time
// from cache.
__global__ __launch_bounds__(kThreads) void row_norm_step(
    const __grid_constant__ SweepParams params) {
  if (skipped(params.context)) return;
  const int tensor = params.blocks.owner(blockIdx.x);
  const SweepEntry& entry = params.entries[tensor];
  const int64_t row = int64_t{blockIdx.x - params.blocks.first[tensor]} * kWarps + threadIdx.x / 32;
  const int64_t begin = row * entry.fan_in, end = begin + entry.fan_in;
  if (begin >= entry.size) return;
  const MomentumRule momentum(params.context, entry.operands);
  const WeightRule weights(params.context, entry.operands);
  const auto pack = [&](int64_t first, int i) {
    const int64_t index = Slice{entry, first}.pack(i).index;
    return span(index, end - index);
  };

  MomentumBits m[kDepth];
  double squares = 0.0;
  for (int64_t first = begin; first < end; first += kWarpElements) {
    Pack u[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) m[i] = momentum.fetch(pack(first, i));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) u[i] = momentum.peek(m[i]);
    squares += sum_of_squares(u);
  }
  const double norm =
      Largest{}(params.context.groups[entry.operands.group].eps, sqrt(warp_reduce(squares, Sum{})));
  // 1 / norm can lie outside fp32's range, so its root is applied twice.
  const float root = norm == 0.0 ? 0.0 : 1.0 / sqrt(norm);

  for (int64_t first = begin; first < end; first += kWarpElements) {
    WeightBits w[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      m[i] = momentum.fetch(pack(first, i));
      w[i] = weights.fetch(pack(first, i));
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      Pack u = momentum.advance(pack(first, i), m[i]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) u.v[j] = u.v[j] * root * root;
      weights.apply(pack(first, i), w[i], u);
    }
  }
}

// Raises found_inf if any gradient holds a NaN or an infinity.
__global__ __launch_bounds__(kThreads) void find_nonfinite(
    const __grid_constant__ SweepParams params) {
  const Slice slice = locate(params);
  const Array grad = slice.entry.operands.grad;
  uint4 g[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) g[i] = fetch(grad, slice.pack(i));
  float zero = 0.0f;
#pragma unroll
  for (int i = 0; i < kDepth * kPack; ++i) {
    zero = fmaf(0.0f, decode(grad.format, g[i / kPack]).v[i % kPack], zero);
  }
  if (zero != 0.0f) *params.context.found_inf = 1.0f;
}

// A launch of its own, because every block of AdamW's step reads the count.
__global__ void count_steps(const __grid_constant__ SweepParams params) {
  if (!skipped(params.context)) *params.entries[blockIdx.x].step += 1.0f;
}

int64_t blocks_by_elements(const SweepEntry& entry) { return ceil_div(entry.size, kBlockElements); }
int64_t blocks_by_rows(const SweepEntry& entry) {
  return ceil_div(entry.size / entry.fan_in, kWarps);
}
int64_t one_block(const SweepEntry&) { return 1; }

template <void (*kKernel)(SweepParams), int kBlockThreads = kThreads>
void launch_sweep(const SweepParams& params, cudaStream_t stream) {
  launch<kKernel>(params, params.blocks.total(), kBlockThreads, 0, stream);
}

template <class Direction>
constexpr SweepKernel kStep{launch_sweep<elementwise_step<Direction>>, blocks_by_elements};

}  // namespace

const SweepKernel& sweep_kernel(const std::string& name) {
  static const std::map<std::string, SweepKernel> kernels = {
      {"identity", kStep<Pointwise<Identity>>},
      {"sign", kStep<Pointwise<Sign>>},
      {"clip", kStep<Pointwise<Clip>>},
      {"tanh", kStep<Pointwise<Tanh>>},
      {"soft_sign", kStep<Pointwise<SoftSign>>},
      {"adamw", kStep<AdamW>},
      {"row_norm", {launch_sweep<row_norm_step>, blocks_by_rows}},
      {"momentum", {launch_sweep<momentum_half>, blocks_by_elements}},
      {"update", {launch_sweep<update_half>, blocks_by_elements}},
      {"find_nonfinite", {launch_sweep<find_nonfinite>, blocks_by_elements}},
      {"count_steps", {launch_sweep<count_steps, 1>, one_block}},
  };
  return kernels.at(name);
}

}  // namespace lionk
