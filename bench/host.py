"""Measures how long a steady step() keeps the host busy, for 30, 300 and 3,000 parameters."""

import argparse
import contextlib
import ctypes
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

import lionk_cuda
from lionk_cuda.backends import CudaBackend
from lionk_cuda.backends.cuda import runtime
from lionk_cuda.core.directions import DIRECTIONS
from lionk_cuda.step import selfcheck

from . import machine, meters
from .counts import H100
from .report import markdown

SIZES = (30, 300, 3000)
LAYER = ((768, 256), (256, 256), (256, 1024))
STEPS = 101


@contextlib.contextmanager
def dry_h100() -> Iterator[Any]:
    """CPU tensors take the real launch code as far as the driver. No kernel runs."""
    from emulator.as_gpu import emulated  # needs g++, which a run on a GPU does not

    with (
        emulated(dry=True, **H100) as current,
        mock.patch.object(selfcheck, "require", lambda *_: None),
    ):
        yield current


def keep_freed_memory() -> None:
    """As a GPU's allocator does. glibc would map and unmap the workspace at every step, at a cost
    that depends on where it lands."""
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(most_mappings, 0)


def stand_in(
    build: Callable[..., Any], shapes: Sequence[tuple[int, int]], device: torch.device
) -> Any:
    """An optimizer whose gradients and state all share one array, so its results mean nothing."""
    sizes = [rows * cols for rows, cols in shapes]
    weights, shared = (torch.empty(size, device=device) for size in (sum(sizes), max(sizes)))

    def array(block: torch.Tensor, shape: tuple[int, int], start: int = 0) -> torch.Tensor:
        return block.new_empty(0).set_(block.untyped_storage(), start, shape, (shape[1], 1))

    placed = zip(shapes, itertools.accumulate(sizes, initial=0), strict=False)
    optimizer = build([array(weights, shape, start).requires_grad_() for shape, start in placed])
    keys = "momentum_buffer", *DIRECTIONS[optimizer.defaults["direction"]].state
    for weight, shape in zip(optimizer.param_groups[0]["params"], shapes, strict=True):
        weight.grad = array(shared, shape)
        optimizer.state[weight] = {
            key: shared.new_zeros(()) if key == "step" else array(shared, shape) for key in keys
        }
    return optimizer


def host_seconds(optimizer: Any, device: torch.device, missing: float = 0.0) -> float:
    """The median, with an idle device and a new learning rate at each step. Each step lacks
    another random share of the gradients, `missing`."""
    now = time.perf_counter if device.type == "cuda" else time.thread_time
    pairs = [(weight, weight.grad) for weight in optimizer.param_groups[0]["params"]]
    draw, samples = random.Random(0).random, []
    for _ in range(STEPS):
        optimizer.param_groups[0]["lr"] *= 0.999
        for weight, grad in pairs if missing else ():
            weight.grad = None if draw() < missing else grad
        meters.wait(device)
        start = now()
        optimizer.step()
        samples.append(now() - start)
    return statistics.median(samples)


def table(device: torch.device, sizes: Sequence[int] = SIZES) -> str:
    usable = CudaBackend.usable_kernels(runtime.current, device)
    builds: dict[str, Callable[..., Any]] = {
        "Lion": lionk_cuda.Lion,
        "AdamW rule": functools.partial(lionk_cuda.LionK, lr=1e-3, direction="adamw"),
        **{
            f"Muon, {k.family}": functools.partial(lionk_cuda.Muon, kernel=k.family) for k in usable
        },
    }
    lines = []
    rows = [(name, build, 0.0) for name, build in builds.items()]
    rows.append(("Muon, a changing quarter without gradients", lionk_cuda.Muon, 0.25))
    for name, build, missing in rows:
        shapes = ([LAYER[i % len(LAYER)] for i in range(size)] for size in sizes)
        times = (host_seconds(stand_in(build, each, device), device, missing) for each in shapes)
        lines.append([name, *(f"{1e3 * seconds:.3f}" for seconds in times)])
    return markdown(["Host ms a step", *(f"{size:,} parameters" for size in sizes)], lines)


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.host", description=__doc__).parse_args()
    device = machine.default_device()
    gpu = device.type == "cuda"
    place = (
        f"launching on {torch.cuda.get_device_name(device)}"
        if gpu
        else "through the emulator's dry mode, which leaves out the driver's cost of each launch"
    )
    print(f"{machine.processor()}, torch {torch.__version__}, {place}.\n")
    if not gpu:
        keep_freed_memory()
    with contextlib.nullcontext() if gpu else dry_h100():
        print(table(device))


if __name__ == "__main__":
    main()
