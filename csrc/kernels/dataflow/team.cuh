// A team is a warpgroup that computes every other ticket of its block. While it finishes one, the
// other team has the tensor cores.
#pragma once

#include "kernels/dataflow/shared_memory.cuh"
#include "kernels/msign/invert_leaf.cuh"
#include "kernels/msign/split_sum_and_measure.cuh"
#include "kernels/msign/wgmma.cuh"

namespace lionk::dataflow {

// The same value in every lane. The shuffle tells the compiler so.
template <class T>
LIONK_DEVICE T uniform(T value) {
  return __shfl_sync(0xffffffffu, value, 0);
}

struct Warpgroup {
  static constexpr int kThreads = 32 * kTeamWarps;
  LIONK_DEVICE int rank() const { return threadIdx.x % kThreads; }
  LIONK_DEVICE void sync() const { ptx::warpgroup_sync(); }
};

// A buffer as the copy engine sees it: rows of 128 bytes, in the 128-byte swizzle.
class PanelBuffer {
 public:
  LIONK_DEVICE PanelBuffer(const char* memory, int warp)
      : address_(ptx::shared_address(memory)), warp_(warp) {}

  LIONK_DEVICE Fragment read_strip() const {
    Fragment fragment;
#pragma unroll
    for (int j = 0; j < kPanel / 16; ++j) {
      uint32_t r[4];
      ptx::ldmatrix<false>(r, in_strip(j));
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.pairs[4 * j + i] = r[i];
    }
    return fragment;
  }

  template <bool kMirror>
  LIONK_DEVICE void write_strip(const Fragment& fragment) const {
#pragma unroll
    for (int j = 0; j < kPanel / 16; ++j) {
      ptx::stmatrix<kMirror>(kMirror ? in_mirror(j) : in_strip(j), fragment.pairs + 4 * j);
    }
  }

 private:
  // Pairs 4j to 4j + 3 of a fragment are the 8x8 quarters of a 16x16 square, down and then across.
  // These are the rows that this lane names for them, where they lie and in their mirror image.
  LIONK_DEVICE uint32_t in_strip(int j) const {
    const int lane = threadIdx.x % 32;
    return chunk(warp_ * kStripRows + lane % 16, 2 * j + lane / 16);
  }
  LIONK_DEVICE uint32_t in_mirror(int j) const {
    const int lane = threadIdx.x % 32;
    return chunk(16 * j + lane / 16 * 8 + lane % 8, 2 * warp_ + lane / 8 % 2);
  }
  LIONK_DEVICE uint32_t chunk(int row, int nth) const {
    return address_ + row * 128 + (nth ^ row % 8) * 16;
  }

  uint32_t address_;
  int warp_;
};

// A main loop of more slices hides the epilogue's waits for the weights by itself.
constexpr int kPrefetchUpToSlices = 24;

// A team brings its block's rectangle of a parameter's array into L2, with 16 lanes to a row.
LIONK_DEVICE void prefetch(const Ticket& ticket, Array array) {
  constexpr int kLanes = 16, kBytes = 64;
  static_assert(kLanes * kBytes >= kMostAcross * kPanel * sizeof(float));
  const Run& run = ticket.target;
  const bool tall = run.tall();
  const int top = tall ? ticket.col : ticket.row, left = tall ? ticket.row : ticket.col;
  const int bottom = min(top + (tall ? ticket.across * kPanel : kTileRows), run.rows);
  const int right = min(left + (tall ? kTileRows : ticket.across * kPanel), run.cols);
  const int rank = Warpgroup{}.rank(), width = array.element_bytes();
  const int col = left + rank % kLanes * kBytes / width;
#pragma unroll 1
  for (int row = top + rank / kLanes; row < bottom && col < right;
       row += Warpgroup::kThreads / kLanes) {
    ptx::prefetch_l2(array.address() + (row * run.pitch + col) * width);
  }
}

// One warp of a team. It has one strip of each panel.
class TeamWarp {
 public:
  LIONK_DEVICE TeamWarp(const Params& params, SharedMemory& shared, int team, int warp)
      : params_(params), shared_(shared), team_(team), warp_(warp) {}

  LIONK_DEVICE void run() {
    shared_.for_each_ticket(team_, kTeams, [&](const Ticket& ticket, uint32_t nth) {
      const int kind = uniform<int>(ticket.kind);
      if (kind == kTile) {
        compute_tile(ticket, nth);
      } else {
        // A sum or a norm ends before the other team's main loop does. A leaf would hold up its
        // next.
        if (kind == kInvert) skip_turn(nth);
        visit([&](char* scratch) { do_other(ticket, scratch); });
        if (kind != kInvert) skip_turn(nth);
      }
      arrive(shared_.ticket_ring.empty(nth));
    });
  }

 private:
  using Rounded = Fragment[kMostPanels];

  // For the whole warp.
  static LIONK_DEVICE void arrive(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(barrier);
  }

  // A parity tells only adjacent laps apart, so a team waits until the other has had its cells.
  LIONK_DEVICE void await_turn(uint32_t nth) const {
    ptx::mbarrier_wait(shared_.turns[team_], (nth / kTeams + team_ + 1) % 2);
  }
  LIONK_DEVICE void pass_turn() const { arrive(shared_.turns[1 - team_]); }
  LIONK_DEVICE void skip_turn(uint32_t nth) const {
    await_turn(nth);
    pass_turn();
  }

  // Uses the clerk's next buffer. The fence comes before the copy that reads or overwrites it.
  template <class Use>
  LIONK_DEVICE void visit(Use use) {
    shared_.buffer_rings[team_].await_filled(visited_);
    use(shared_.buffers[team_][visited_ % kBuffers]);
    ptx::fence_proxy_async();
    arrive(shared_.buffer_rings[team_].empty(visited_++));
  }

  LIONK_DEVICE int row_of(const Ticket& ticket, int panel) const {
    return ticket.row_of(panel) + warp_ * kStripRows;
  }

  LIONK_DEVICE void do_other(const Ticket& ticket, char* scratch) const {
    static_assert(kLeafSharedBytes <= kPanelBytes);
    const Problem& problem = ticket.task.problem;
    if (ticket.kind == kSum) {
      const int strips = strips_per_matrix(problem);
      const int strip = (ticket.index * kPair + ptx::cluster_rank()) * kTeamWarps + warp_;
      if (strip < strips)
        sum_splits(problem, ticket.matrix * strips + strip, StripBuffer(scratch, warp_));
    } else if (ptx::cluster_rank() != 0) {
      return;
    } else if (ticket.kind == kMeasure) {
      measure(problem, ticket.matrix, reinterpret_cast<double*>(scratch));
    } else {
      invert_leaf(ticket.task.leaf, ticket.matrix, scratch, Warpgroup{});
    }
  }

  LIONK_DEVICE void measure(const Problem& problem, int matrix, double* totals) const {
    const Warpgroup team;
    const double own =
        warp_reduce(share_of_squares(problem, matrix, team.rank(), team.kThreads), Sum{});
    if (threadIdx.x % 32 == 0) totals[warp_] = own;
    team.sync();
    if (team.rank() == 0)
      set_scalar(problem, matrix, totals[0] + totals[1] + totals[2] + totals[3]);
  }

  LIONK_DEVICE void compute_tile(const Ticket& ticket, uint32_t nth) {
    static_assert(kMostAcross == 3);
    if (ticket.goes_to_weights() && !params_.assign && ticket.slices <= kPrefetchUpToSlices) {
      prefetch(ticket, ticket.target.operands.weight);
      if (ticket.target.operands.residual) prefetch(ticket, ticket.target.operands.residual);
    }
    Rounded rounded;
    const int across = uniform(ticket.across);
    if (across == 3) {
      multiply<3>(ticket, nth, rounded);
    } else if (across == 2) {
      multiply<2>(ticket, nth, rounded);
    } else {
      multiply<1>(ticket, nth, rounded);
    }
    if (!ticket.visits.has(Visits::kScratch)) return store(ticket, rounded);
    visit([&](char* scratch) {
      if (ticket.goes_to_weights()) update(ticket, rounded, StripBuffer(scratch, warp_));
    });
  }

  // Leaves the result in `rounded`, and a share of a split k in the partial sums too.
  template <int kAcross>
  LIONK_DEVICE void multiply(const Ticket& ticket, uint32_t nth, Rounded& rounded) {
    const Problem& problem = ticket.task.problem;
    const float factor = result_factor(problem, ticket.matrix);
    const float betas[] = {term_factor(problem, 0, ticket.matrix),
                           term_factor(problem, 1, ticket.matrix)};
    Accumulators<kDown, kAcross, kPanel> sum;
    sum.start(problem, ticket.split, row_of(ticket, 0) - ticket.col);
    if (uniform<int>(ticket.task.transpose_b)) {
      main_loop<true>(ticket, nth, sum.values);
    } else {
      main_loop<false>(ticket, nth, sum.values);
    }

    const auto panel_of = [](int s) { return s / kAcross * kMostAcross + s % kAcross; };
    const Visits visits = {uniform(ticket.visits.bits)};
#pragma unroll 1
    for (int term = 0; term < 2; ++term) {
#pragma unroll
      for (int s = 0; s < kDown * kAcross; ++s) {
        if (!visits.has(Visits::term(term, panel_of(s)))) continue;
        visit([&](char* buffer) {
          sum.add(sum.strip(s), term ? betas[1] : betas[0],
                  PanelBuffer(buffer, warp_).read_strip());
        });
      }
    }
    if (problem.splits > 1) {
      sum.spill_all(problem, ticket.matrix, ticket.split, row_of(ticket, 0), ticket.col);
    }
#pragma unroll
    for (Fragment& fragment : rounded) fragment = {};
#pragma unroll
    for (int s = 0; s < kDown * kAcross; ++s) {
      rounded[panel_of(s)] = Fragment::of(sum.strip(s), factor);
    }
  }

  template <bool kTransposeB, int kFloats>
  LIONK_DEVICE void main_loop(const Ticket& ticket, uint32_t nth, float (&sums)[kDown][kFloats]) {
    const auto release = [&](uint32_t at) {
      const unsigned lane = threadIdx.x % 32;
      if (lane < kPair) ptx::mbarrier_arrive_in<ptx::kBlock>(lane, shared_.cell_ring.empty(at));
    };
    const uint32_t first = uniform(ticket.first_cell), end = first + uniform(ticket.slices);
    await_turn(nth);
    pin(sums);
    // ptxas serialises every wgmma if it sees a path around this loop.
    uint32_t at = first;
#pragma unroll 1
    do {
      shared_.cell_ring.await_filled(at);
      multiply_slice<kTransposeB>(sums, shared_.cell(at), shared_.cell(at) + kDown * kPanelBytes);
      ptx::wgmma_wait<1>();
      if (at != first) release(at - 1);
    } while (++at != end);
    pass_turn();
    ptx::wgmma_wait<0>();
    pin(sums);
    release(at - 1);
  }

  // Loops over the panels stay rolled, to keep the code short. Only picking one is unrolled.
  static LIONK_DEVICE Fragment pick(const Rounded& rounded, int panel) {
    Fragment picked = rounded[0];
#pragma unroll
    for (int i = 1; i < kMostPanels; ++i) {
      if (i == panel) picked = rounded[i];
    }
    return picked;
  }

  LIONK_DEVICE void store(const Ticket& ticket, const Rounded& rounded) {
    const Visits visits = {uniform(ticket.visits.bits)};
#pragma unroll 1
    for (int panel = 0; panel < kMostPanels; ++panel) {
      if (!visits.has(Visits::store(panel, false))) continue;
      const Fragment strip = pick(rounded, panel);
      if (ticket.task.problem.measure) {
        StripBits bits = {};
#pragma unroll
        for (int i = 0; i < kStripFloats / 2; ++i) pair(bits, i) = strip.pairs[i];
        note_squares(ticket.task.problem, ticket.matrix, row_of(ticket, panel),
                     ticket.col_of(panel), bits);
      }
      visit([&](char* buffer) { PanelBuffer(buffer, warp_).write_strip<false>(strip); });
      if (!visits.has(Visits::store(panel, true))) continue;
      visit([&](char* buffer) { PanelBuffer(buffer, warp_).write_strip<true>(strip); });
    }
  }

  LIONK_DEVICE void update(const Ticket& ticket, const Rounded& rounded, StripBuffer buffer) const {
    if (skipped(params_.context)) return;
#pragma unroll 1
    for (int panel = 0; panel < kMostPanels; ++panel) {
      const int row = row_of(ticket, panel), col = ticket.col_of(panel);
      if (!ticket.has_panel(panel)) continue;
      buffer.write(pick(rounded, panel));
      to_weights(params_.context, params_.assign, ticket.target, 0, row, col, buffer);
    }
  }

  const Params& params_;
  SharedMemory& shared_;
  int team_, warp_;
  uint32_t visited_ = 0;
};

}  // namespace lionk::dataflow
