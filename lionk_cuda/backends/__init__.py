"""The two executors of a plan, and the choice between them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..rule import KERNEL_DTYPES
from ..tensors import Item, Run, Work
from . import runtime
from .cuda_backend import CudaBackend
from .torch_backend import TorchBackend


class Backend(Protocol):
    """Turns descriptions into work that can be run at every step. Equal backends share launches.

    All the arrays of a slot are dense, with the same strides, and not empty.
    """

    def __hash__(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def sweep(self, kernel: str, items: Sequence[Item]) -> Work:
        """One pass over whole tensors. `kernel` is a direction other than msign, or:

        "momentum": advance the momentum, and set direction = -scale * M~.
        "update": apply the decay and -scale * direction, times variance per neuron if there is one.
        "find_nonfinite": set the context's found_inf if a gradient is not finite.
        "count_steps": add 1 to step.
        "write_packets": set direction = the packets of -M~ (packets.py), and change nothing else.
        "step_along": if direction's flag is set, advance the momentum and do as "update" does.
        """

    def orthogonalize(self, runs: Sequence[Run], workspace_bytes: int, assign: bool) -> Work:
        """The msign step. Without momentum, -M~ is the gradient. With `assign`, the weights are
        left alone and direction = msign(-M~), with no shape scale."""

    def direction_dtype(self, weight: torch.dtype) -> torch.dtype:
        """The narrowest type that loses nothing of what `orthogonalize` computes."""


def select(tensor: Tensor, backend: str, kernel: str) -> Backend:
    """Raises if the kernels are asked for, or would be expected, and cannot be had."""
    device = tensor.device
    if backend == "torch":
        return TorchBackend(device)
    if tensor.dtype not in KERNEL_DTYPES:
        obstacle: str | None = f"the kernels do not take {tensor.dtype}"
    else:
        obstacle = runtime.current.obstacle(device)
    if obstacle is None:
        return CudaBackend.create(runtime.current, device, kernel)
    if backend == "cuda" or kernel != "auto":
        asked = "backend='cuda'" if backend == "cuda" else f"kernel={kernel!r}"
        raise ValueError(f"{asked} cannot be used, since {obstacle}: use 'auto'")
    return TorchBackend(device)
