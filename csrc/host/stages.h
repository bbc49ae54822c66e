// The stages that take a chunk through its programs, with a launch for each level.
#pragma once

#include <array>

#include "host/jobs.h"

namespace lionk {

// Advances the momentum, and fills each batch's x, scalars and sketch.
struct Prepare : Stage {
  void run(const Chunk& chunk) const override;
};

using Quarters = std::array<int8_t, kScalars>;

// The rectangle from (row, col) on, in each matrix of a buffer.
struct BlockPlan {
  Offset buffer;
  int buffer_rows, buffer_cols;
  int row, col;
};

struct TermPlan {
  BlockPlan c;
  float beta;
  Quarters powers;
};

// A `Problem` for the present matrices of one batch.
struct ProblemPlan {
  int batch;
  BlockPlan a, b;
  std::optional<BlockPlan> d;  // the last product has none
  std::vector<TermPlan> terms;
  int m, n, k;
  float alpha;
  Quarters powers;
  float gamma;
  int measure;
  float least_norm;
  bool symmetric, transpose_b, triangular;
  int splits;
  Offset partials;
};

// For `count` matrices of the plan's batch, from matrix `first` on.
Problem describe_problem(const ProblemPlan& plan, const ProductKernel& kernel, const Chunk& chunk,
                         int first, int count);

// A `LeafProblem` for the present matrices of one batch.
struct LeafPlan {
  int batch;
  TermPlan a, damping;
  float shift;
  BlockPlan d;
  std::optional<BlockPlan> remainder;
  int side;
};

LeafProblem describe_leaf(const LeafPlan& plan, const Chunk& chunk);

// Up to kMaxLeaves independent leaves.
struct Invert : Stage {
  std::vector<LeafPlan> leaves;

  void run(const Chunk& chunk) const override;
};

// Up to kMaxProblems independent products, into the workspace. All or none of them transpose b.
struct Multiply : Stage {
  ProductKernel kernel;
  std::vector<ProblemPlan> problems;

  void run(const Chunk& chunk) const override;
};

// The last product of every batch, into the weights. It takes up to kMaxRuns of the present runs.
struct Update : Stage {
  ProductKernel kernel;
  std::vector<ProblemPlan> problems;
  int first_run;
  bool assign;  // the result goes to the direction tensors, and the weights are left alone

  void run(const Chunk& chunk) const override;
};

}  // namespace lionk
