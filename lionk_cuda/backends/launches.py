"""Lays a chunk of batches out in the workspace, and turns its programs into kernel launches.

Every launch takes the next product of all the chunk's batches at once. So the number of launches
depends neither on the number of matrices nor on how many shapes they have.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..chunks import Batch
from ..programs import FIRST_RESULT, INPUT, SCALARS, SKETCH, Powers, Product, Program
from . import tiles

PANEL, STRIP_ROWS, GAIN = 64, 16, 64.0  # as in csrc/
MISSING = -1
# The kernels add the lower terms before multiplying by alpha, so alpha cannot be quite zero.
NEGLIGIBLE = 2.0**-40


class RunPlan(NamedTuple):
    """As in csrc/host/jobs.h."""

    slot: int
    group: int
    scale: float
    offset: int
    pitch: int
    stride: int
    rows: int
    cols: int
    matrices: int
    x: int
    sketch: int
    squares: int
    scalars: int
    takes_eps: bool


class ProblemPlan(NamedTuple):
    """As in csrc/host/jobs.h."""

    a: int
    b: int
    d: int
    terms: list[tuple[int, float, list[int]]]
    m: int
    n: int
    k: int
    matrices: int
    alpha: float
    powers: list[int]
    gamma: float
    scalars: int
    squares: int
    measure: int
    symmetric: bool
    splits: int
    partials: int
    first_matrix: int


class LaunchPlan(NamedTuple):
    kernel: Any
    transpose_b: bool
    last: bool
    problems: list[ProblemPlan]


class ChunkPlan(NamedTuple):
    runs: list[RunPlan]
    launches: list[LaunchPlan]
    workspace_bytes: int


class _Placed(NamedTuple):
    program: Program
    matrices: int
    first_matrix: int
    buffers: list[int]
    scalars: int
    squares: int


def _statistics_bytes(program: Program) -> int:
    """The scalars, and a sum of squares for each strip or panel. It keeps all buffers aligned."""
    n, m = program.shapes[INPUT]
    return -(-4 * (SCALARS + n * m // (STRIP_ROWS * PANEL)) // 256) * 256


def _buffer_bytes(program: Program) -> list[int]:
    """The last product goes to the weights, so its buffer counts only if another value uses it."""
    return [2 * rows * cols for rows, cols in program.shapes[: max(program.buffers[:-1]) + 1]]


def bytes_per_matrix(program: Program) -> int:
    return sum(_buffer_bytes(program)) + _statistics_bytes(program)


def _place(batches: Sequence[Batch]) -> tuple[list[RunPlan], list[_Placed], int]:
    runs, placed = [], []
    end = first_matrix = 0
    for batch in batches:
        size, buffers = batch.size, []
        for length in _buffer_bytes(batch.program):
            buffers.append(end)
            end += size * length
        program, scalars, squares = batch.program, end, end + 4 * SCALARS * size
        placed.append(_Placed(program, size, first_matrix, buffers, scalars, squares))
        lengths, index = _buffer_bytes(program), 0
        for slot, group, _, matrices in batch.runs:
            *geometry, count, scale = matrices
            arrays = (
                buffers[INPUT] + index * lengths[INPUT],
                buffers[SKETCH] + index * lengths[SKETCH] if program.is_sketched else MISSING,
                squares + index * 8 * (lengths[INPUT] // (2 * PANEL**2)),
                scalars + index * 4 * SCALARS,
            )
            fields = slot, group, scale, *geometry, count, *arrays, program.takes_eps
            runs.append(RunPlan._make(fields))
            index += count
        end += size * _statistics_bytes(batch.program)
        first_matrix += size
    return runs, placed, end


def _quarters(powers: Powers) -> list[int]:
    return [round(4 * power) for power in powers]


def _lower(batch: _Placed, index: int, splits: int, partials: int) -> ProblemPlan:
    """Folds the gains of the stored values into the coefficients."""
    p = batch.program.products[index]
    last = index == len(batch.program.products) - 1

    def gain(value: int) -> float:
        return 1.0 if value == INPUT else GAIN

    def address(value: int) -> int:
        return batch.buffers[batch.program.buffers[value]]

    alpha = (p.alpha or NEGLIGIBLE) / (gain(p.a) * gain(p.b))
    return ProblemPlan(
        a=address(p.a),
        b=address(p.b),
        d=MISSING if last else address(index + FIRST_RESULT),
        terms=[(address(c), beta / gain(c) / alpha, _quarters(by)) for c, beta, by in p.terms],
        m=p.rows,
        n=p.cols,
        k=p.inner,
        matrices=batch.matrices,
        alpha=alpha * (1.0 if last else GAIN),
        powers=_quarters(p.powers),
        gamma=p.gamma / alpha,
        scalars=batch.scalars,
        squares=batch.squares,
        measure=p.measure,
        symmetric=p.symmetric,
        splits=splits,
        partials=partials,
        first_matrix=batch.first_matrix,
    )


def plan_chunk(
    batches: Sequence[Batch],
    kernels: Sequence[Any],
    native: Any,
    multiprocessors: int,
    max_bytes: int,
) -> ChunkPlan:
    runs, placed, buffers_end = _place(batches)
    launches, workspace_bytes = [], buffers_end
    # Programs are aligned at their ends, so that one launch writes all the weights.
    for left in range(max(len(batch.program.products) for batch in placed), 0, -1):
        due: dict[bool, list[tuple[_Placed, Product]]] = {}
        for batch in placed:
            if left <= len(batch.program.products):
                product = batch.program.products[-left]
                due.setdefault(product.transpose_b, []).append((batch, product))
        for transpose_b, pairs in due.items():
            pairs.sort(key=lambda pair: -pair[1].inner)
            problems = [tiles.Problem(p, batch.matrices, p.inner // PANEL) for batch, p in pairs]
            kernel, splits = tiles.choose(
                problems,
                kernels,
                native.count_tiles,
                multiprocessors,
                max_bytes - buffers_end,
                left == 1,
            )
            plans, end = [], buffers_end
            for (batch, _), problem, split in zip(pairs, problems, splits, strict=True):
                plans.append(_lower(batch, len(batch.program.products) - left, split, end))
                end += problem.partial_bytes(split)
            launches.append(LaunchPlan(kernel, transpose_b, left == 1, plans))
            workspace_bytes = max(workspace_bytes, end)
    return ChunkPlan(runs, launches, workspace_bytes)
