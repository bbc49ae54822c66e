#include "host/normuon.h"

#include "host/stages.h"
#include "kernels/msign/neurons.h"

namespace lionk {
namespace {

// The first neuron of the matrix that starts at this element. The parameter is a dense stack of
// matrices, which its runs divide between neurons.
int64_t first_neuron(const RunPlan& plan, bool in_columns, int64_t element) {
  if (!in_columns) return element / plan.cols;
  return element / (plan.rows * plan.pitch) * plan.pitch + element % plan.pitch;
}

NeuronEntry entry_of(const Chunk& chunk, const PresentRun& present, const Normuon& stage) {
  const RunPlan& plan = present.plan;
  const NeuronPlan& batch = stage.batches.at(present.batch);
  NeuronEntry entry;
  entry.run = chunk.describe(plan, stage.assign);
  entry.in_columns = batch.in_columns.at(&plan - chunk.batches[present.batch].runs.data());
  const int64_t first = present.first_matrix;
  entry.result = chunk.at<uint16_t>(batch.result) + first * entry.run.panels() * kPanel * kPanel;
  entry.bands = chunk.at<Band>(batch.statistics) + first * entry.run.panels_along();
  const int64_t neuron = first_neuron(plan, entry.in_columns, plan.offset);
  entry.variance = chunk.tensors.floats(kVariance, plan.slot) + neuron;
  entry.variance_stride = first_neuron(plan, entry.in_columns, plan.offset + plan.stride) - neuron;
  return entry;
}

}  // namespace

int64_t Normuon::statistics_bytes(int64_t side) { return side / kPanel * sizeof(Band); }

void Normuon::run(const Chunk& chunk) const {
  NeuronParams params;
  params.context = chunk.call.context;
  params.eps = eps;
  params.assign = assign;
  int counts[kMaxRuns], entries = 0;
  for (const PresentRun& present : chunk.runs) {
    params.entries[entries] = entry_of(chunk, present, *this);
    counts[entries++] = present.plan.count;
    if (entries < kMaxRuns && &present != &chunk.runs.back()) continue;
    launch_normuon(params, counts, entries, chunk.call.stream);
    entries = 0;
  }
}

}  // namespace lionk
