"""Launches every kernel on small tensors, for compute-sanitizer to watch."""

from collections.abc import Sequence
from typing import Any

import torch

from lionk_cuda import LionK, msign, schedules
from lionk_cuda.backends import CudaBackend, runtime, tiles
from lionk_cuda.doctor import MSIGN_SHAPES
from lionk_cuda.rule import DIRECTIONS, KERNEL_DTYPES

from . import meters


def _step(device: torch.device, shapes: Sequence[Sequence[int]], **options: Any) -> None:
    weights = []
    for index, shape in enumerate(shapes):
        dtype = KERNEL_DTYPES[index % len(KERNEL_DTYPES)]
        grad = torch.randn(shape)
        grad[..., :64] *= 2.0**-20  # panels of unequal scale, which `normalize` rewrites
        weights.append(torch.zeros(shape, dtype=dtype, device=device, requires_grad=True))
        weights[-1].grad = grad.to(device, dtype)
    LionK(weights, lr=0.1, weight_decay=0.1, matrix="batch", backend="cuda", **options).step()
    meters.wait(device)
    print(f"ran {options}", flush=True)


def run(device: torch.device) -> None:
    """mma goes before wgmma, so that a fault in the second leaves the first one checked."""
    for direction in (*(name for name in DIRECTIONS if name != "msign"), torch.sign):
        _step(device, MSIGN_SHAPES, direction=direction, threshold=0.5, kernel="mma")
    _step(device, MSIGN_SHAPES, normuon=True, skip_nonfinite=True, kernel="mma")
    for schedule in schedules.NAMED:
        _step(device, MSIGN_SHAPES, schedule=schedule, kernel="mma")
    # Enough matrices that some persistent blocks take three tiles in a row.
    many = 2 * runtime.current.describe(device)["multiprocessors"] + 1, 64, 320
    for name in map(tiles.name, CudaBackend.usable_kernels(runtime.current, device)):
        msign(torch.randn(65, 33).to(device), kernel=name)
        _step(device, MSIGN_SHAPES, kernel=name)
        _step(device, [many], schedule=[schedules.JORDAN_STEP], kernel=name)


if __name__ == "__main__":
    torch.manual_seed(0)
    run(torch.device("cuda:0"))
