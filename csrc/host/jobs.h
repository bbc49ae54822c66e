// Jobs are sequences of launches that Python plans once. They hold shapes and offsets; each run
// fills in the addresses of that step.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "host/snapshot.h"
#include "kernels/kernels.h"

namespace lionk {

// Where one run of a job happens.
struct Call {
  int device;
  cudaStream_t stream;
  Context context;
};

class SweepJob {
 public:
  // slot, group, scale, fan_in, inner
  using Item = std::tuple<int, int, float, int, int>;

  SweepJob(const std::string& kernel, std::vector<Item> items)
      : kernel_(sweep_kernel(kernel)), items_(std::move(items)) {}

  void run(const Snapshot& tensors, const Call& call) const;

 private:
  const SweepKernel& kernel_;
  std::vector<Item> items_;
};

// Below, whatever names a buffer is a byte offset into the workspace, or -1 if there is none.
struct RunPlan {
  int slot, group;
  float scale;
  int64_t offset, pitch, stride;
  int rows, cols, count;
  int64_t x, sketch, squares, scalars;
  bool takes_eps;
};

using Quarters = std::array<int8_t, kScalars>;
using TermPlan = std::tuple<int64_t, float, Quarters>;  // c, beta and its powers

struct ProblemPlan {
  int64_t a, b, d;
  std::vector<TermPlan> terms;
  int m, n, k, count;
  float alpha;
  Quarters powers;
  float gamma;
  int64_t scalars, squares;
  int measure;
  bool symmetric;
  int splits;
  int64_t partials;
  int first_matrix;
};

struct LaunchPlan {
  ProductKernel kernel;
  bool transpose_b, last;
  int first_run;  // a last product updates up to kMaxRuns runs, from this one on
  std::vector<ProblemPlan> problems;
};

// The msign step for the matrices that share one workspace.
class MsignJob {
 public:
  // With `assign`, the result is written to the direction tensors and the weights are left alone.
  MsignJob(std::vector<RunPlan> runs, std::vector<LaunchPlan> launches, bool assign,
           int multiprocessors);

  void run(const Snapshot& tensors, const Call& call, char* workspace) const;

 private:
  void stage(const Snapshot& tensors, const Call& call, char* workspace, int first_run) const;
  void list_targets(UpdateParams& params, const Snapshot& tensors, int first_run) const;
  int runs_from(int first_run) const { return std::min<int>(kMaxRuns, runs_.size() - first_run); }

  std::vector<RunPlan> runs_;
  std::vector<LaunchPlan> launches_;
  bool assign_;
  int multiprocessors_;
};

}  // namespace lionk
