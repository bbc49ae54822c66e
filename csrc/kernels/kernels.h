// The kernels, as the host code sees them.
#pragma once

#include <string>
#include <vector>

#include "params.h"

namespace lionk {

struct SweepKernel {
  void (*launch)(const SweepParams&, cudaStream_t);
  int64_t (*blocks)(const SweepEntry&);
};

const SweepKernel& sweep_kernel(const std::string& name);

// Entry i of `params` has counts[i] matrices. Overwrites params.blocks.
void launch_stage(StageParams& params, const int* counts, int runs, cudaStream_t stream);

// One tile shape of one product kernel.
struct ProductKernel {
  template <class Params>
  using Launch = void (*)(const Params&, int multiprocessors, cudaStream_t);

  std::string family;
  int tile_m, tile_n, shared_bytes;
  Launch<ProductParams> transposed, straight;  // a @ b^T and a @ b
  Launch<UpdateParams> update;                 // a @ b into the weights

  template <class L>
  static ProductKernel of(const char* family) {
    return {family,
            L::kM,
            L::kN,
            L::kSharedBytes,
            L::template run<true, ProductParams>,
            L::template run<false, ProductParams>,
            L::template run<false, UpdateParams>};
  }
};

std::vector<ProductKernel> mma_kernels();
std::vector<ProductKernel> wgmma_kernels();

// These follow a product launch, and do nothing unless it split k or measures a result. They
// overwrite params.work.
void launch_split_sum(ProductParams& params, cudaStream_t stream);
void launch_measure(ProductParams& params, cudaStream_t stream);

}  // namespace lionk
