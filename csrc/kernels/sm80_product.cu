// Batched products on mma.sync, fed by cp.async: sm_80 and later. One block per tile.
#include "host/launch.h"
#include "kernels/epilogue.cuh"
#include "kernels/kernels.h"

namespace lionk {
namespace {

// Each warp computes kWarpM x 64 of the tile.
template <int kTileM, int kTileN, int kWarpRows, int kStageCount>
struct Shape {
  static constexpr int kM = kTileM, kN = kTileN, kWarpM = kWarpRows, kStages = kStageCount;
  static constexpr int kWarpsAcross = kN / kPanel;
  static constexpr int kThreads = 32 * (kM / kWarpM) * kWarpsAcross;
  static constexpr int kPanels = (kM + kN) / kPanel;
  static constexpr int kStageBytes = kPanels * kPanelBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
};

// Rows are 128 bytes. Permuting their 16-byte chunks lets ldmatrix read 8 rows without conflict.
LIONK_DEVICE uint32_t chunk_address(uint32_t panel, int row, int chunk) {
  return panel + row * 128 + (chunk ^ (row % 8)) * 16;
}

template <class S, bool kTransposeB>
LIONK_DEVICE void load_stage(const Work& work, int step, uint32_t stage) {
  const Problem& problem = work.problem;
#pragma unroll
  for (int i = 0; i < S::kPanels; ++i) {
    const PanelSource from = panel_source<S::kM, kTransposeB>(work, step, i);
    const int rows = from.of_a ? problem.m : kTransposeB ? problem.n : problem.k;
    const int pitch = from.of_a || kTransposeB ? problem.k : problem.n;
    const bool inside = from.row < rows && from.col < pitch;
    const uint16_t* source =
        (from.of_a ? problem.a : problem.b) +
        (inside ? (int64_t{work.matrix} * rows + from.row) * pitch + from.col : 0);
#pragma unroll
    for (int pass = 0; pass < kPanel * 8 / S::kThreads; ++pass) {
      const int row = pass * (S::kThreads / 8) + threadIdx.x / 8, chunk = threadIdx.x % 8;
      ptx::cp_async(chunk_address(stage + i * kPanelBytes, row, chunk),
                    source + int64_t{row} * pitch + chunk * 8, inside);
    }
  }
}

template <class S, bool kTransposeB, class Params>
__global__ __launch_bounds__(S::kThreads,
                             1) void mma_product(const __grid_constant__ Params params) {
  const Work work = locate_work<S::kM, S::kN>(params, blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / S::kWarpsAcross * S::kWarpM,
            warp_col = warp % S::kWarpsAcross * kPanel;
  const uint32_t memory = ptx::shared_address(ptx::shared_memory());
  const auto stage = [&](int step) { return memory + step % S::kStages * S::kStageBytes; };
  // An empty group is committed past the end, so that the count of pending groups stays constant.
  const auto prefetch = [&](int step) {
    if (step < work.steps) load_stage<S, kTransposeB>(work, step, stage(step));
    ptx::cp_async_commit();
  };

  for (int step = 0; step < S::kStages - 1; ++step) prefetch(step);
  constexpr int kDown = S::kWarpM / kStripRows;
  Accumulators<kDown, 1, kStripRows> sum;
  sum.begin(work, work.row + warp_row, work.col + warp_col);

  for (int step = 0; step < work.steps; ++step) {
    ptx::cp_async_wait<S::kStages - 2>();
    __syncthreads();  // this stage has arrived, and every warp has left the previous one
    prefetch(step + S::kStages - 1);

    const uint32_t b_panel = stage(step) + (S::kM + warp_col) / kPanel * kPanelBytes;
#pragma unroll
    for (int k = 0; k < kPanel / 16; ++k) {
      uint32_t a[kDown][4];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        ptx::ldmatrix<false>(
            a[i], chunk_address(stage(step), warp_row + 16 * i + lane % 16, 2 * k + lane / 16));
      }
#pragma unroll
      for (int j = 0; j < kPanel / 16; ++j) {
        uint32_t b[4];  // both halves of k for eight columns, then for the next eight
        ptx::ldmatrix<!kTransposeB>(
            b, kTransposeB
                   ? chunk_address(b_panel, 16 * j + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2)
                   : chunk_address(b_panel, 16 * k + lane % 16, 2 * j + lane / 16));
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          ptx::mma(sum.values[i] + 8 * j, a[i], b[0], b[1]);
          ptx::mma(sum.values[i] + 8 * j + 4, a[i], b[2], b[3]);
        }
      }
    }
  }

  __syncthreads();  // the strips' buffers overlay the pipeline
  sum.finish(params, work, work.row + warp_row, work.col + warp_col,
             StripBuffer(ptx::shared_memory(), warp));
}

template <class S>
struct Launcher : S {
  template <bool kTransposeB, class Params>
  static void run(const Params& params, int, cudaStream_t stream) {
    launch<mma_product<S, kTransposeB, Params>>(params, params.work.total(), S::kThreads,
                                                S::kSharedBytes, stream);
  }
};

}  // namespace

std::vector<ProductKernel> mma_kernels() {
  return {
      ProductKernel::of<Launcher<Shape<128, 256, 64, 3>>>(
          "mma"),  // least shared-memory traffic; 144 KB
      ProductKernel::of<Launcher<Shape<128, 128, 32, 3>>>(
          "mma"),  // 96 KB, which fits sm_86, sm_89 and sm_120
      ProductKernel::of<Launcher<Shape<64, 64, 16, 3>>>(
          "mma"),  // small or few matrices; several blocks per SM
  };
}

}  // namespace lionk
