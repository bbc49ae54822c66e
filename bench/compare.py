"""Runs the contenders of one case side by side."""

import contextlib
import importlib.util
import statistics
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import floors, meters
from .case import Case
from .contenders import OURS, WITH_PRODUCTS, Contender


@dataclass
class Row:
    suite: str
    workload: str
    dtype: str
    name: str
    status: str = "ok"  # or "wrong", "failed", "missing" or "skipped", with the reason in `note`
    note: str = ""
    traceback: str = ""
    samples: list[float] = field(default_factory=list)
    seconds: float | None = None
    spread: float | None = None
    speedup: float | None = None  # over the fastest peer whose result is right
    floor_share: float | None = None
    launches: int | None = None
    peak_bytes: int | None = None
    state_per_weight: float | None = None
    error: float | None = None
    cosine: float | None = None

    @property
    def ours(self) -> bool:
        return self.name.startswith(OURS)


@contextlib.contextmanager
def _failing_alone(row: Row) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # one peer exits when an import fails
        first_line = str(error).strip().partition("\n")[0][:200]
        row.status, row.note = "failed", f"{type(error).__name__}: {first_line}"
        row.traceback = traceback.format_exc()


def _absence(contender: Contender, case: Case, compile_peers: bool) -> tuple[str, str] | None:
    if contender.gpu_only and case.device.type != "cuda":
        return "skipped", "needs a GPU"
    if missing := [module for module in contender.needs if not importlib.util.find_spec(module)]:
        return "missing", f"{missing[0]} is not installed"
    if contender.fp32_only and case.dtype != torch.float32:
        return "skipped", "takes only fp32"
    if contender.compiles and not compile_peers:
        return "skipped", "needs --compile"
    return None


def _state_bytes(built: Any) -> int:
    entries = getattr(built, "state", {}).values()
    return sum(v.nbytes for entry in entries for v in entry.values() if isinstance(v, Tensor))


def _prepare(row: Row, contender: Contender, case: Case) -> tuple[meters.Call, int]:
    """Checks the contender, and returns its warmed-up call with the repeats that make a sample."""
    device, pools = case.device, meters.graph_pool_bytes(case.device)
    built = contender.build(case.params)
    row.error, row.cosine = case.check(built, contender.oracle)
    if not row.error <= case.tolerance:
        row.status, row.note = "wrong", f"its error is above {case.tolerance}"
    call = case.call(built)
    if contender.compiles:  # CUDA graphs are recorded at a later call than the first
        meters.seconds(call, device, 3)
    row.state_per_weight = _state_bytes(built) / case.workload.weights
    row.peak_bytes = meters.peak_bytes(call, device)
    row.peak_bytes += max(0, meters.graph_pool_bytes(device) - pools)
    return call, meters.repeats_for(call, device)


def _rate(rows: list[Row], case: Case, ceilings: floors.Ceilings) -> None:
    weights = case.workload.weights
    flops = floors.least_flops(case.workload.shapes) if case.suite in WITH_PRODUCTS else 0
    medians = [statistics.median(row.samples) for row in rows]
    peers = [median for row, median in zip(rows, medians, strict=True) if not row.ours]
    for row, median in zip(rows, medians, strict=True):
        state = round(weights * (row.state_per_weight or 0))
        moved = floors.least_bytes(weights, case.dtype.itemsize, state, case.suite)
        row.seconds, row.spread = median, meters.spread(row.samples)
        row.floor_share = floors.seconds(flops, moved, ceilings) / median
        row.speedup = min(peers) / median if peers else None


def compare(
    case: Case,
    contenders: Sequence[Contender],
    ceilings: floors.Ceilings,
    rounds: int,
    compile_peers: bool = False,
    count_launches: bool = False,
) -> list[Row]:
    """Every round times each contender once, so that a drifting clock speed affects all alike."""
    rows, ready = [], []
    dtype = str(case.dtype).removeprefix("torch.")
    for contender in contenders:
        rows.append(row := Row(case.suite, case.workload.name, dtype, contender.name))
        if absence := _absence(contender, case, compile_peers):
            row.status, row.note = absence
            continue
        with _failing_alone(row):
            ready.append((row, *_prepare(row, contender, case)))

    for turn in range(rounds):
        for row, call, repeats in ready[:: -1 if turn % 2 else 1]:
            if row.status == "ok":
                with _failing_alone(row):
                    row.samples.append(meters.seconds(call, case.device, repeats))
    for row, call, _ in ready:
        if count_launches and row.status == "ok":
            with _failing_alone(row):
                row.launches = len(meters.launches(call, case.device))
    _rate([row for row in rows if row.status == "ok"], case, ceilings)
    return rows
