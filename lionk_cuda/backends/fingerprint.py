"""Tells quickly whether a step's tensors still look as they did when they were checked."""

import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lionk_cuda.backends.cuda import runtime
from lionk_cuda.backends.interface import Tensors


class Fingerprint(NamedTuple):
    """A tensor's looks are its type, device, shape and strides, and whether it has its memory."""

    weights: Hashable  # the looks of all weights
    addresses: Hashable  # of all weights
    slots: Sequence[Hashable]  # for each slot with a gradient: its index, and its tensors' looks


def fingerprint(tensors: Tensors) -> Fingerprint:
    """The compiled reader is the faster."""
    columns = tensors.columns
    weights = columns.weight
    if runtime.current.is_built and weights and (weights[0].is_cuda or weights[0].is_cpu):
        looks, addresses, slots = runtime.current.snapshot(tensors).fingerprint()
        return Fingerprint(looks, addresses, array.array("Q", slots))
    return Fingerprint(
        weights=tuple(map(_looks, weights)),
        addresses=tuple(w.data_ptr() if _is_array(w) else None for w in weights),
        slots=[
            (slot, *map(_looks, columns.at(slot)))
            for slot, grad in enumerate(columns.grad)
            if grad is not None
        ],
    )


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.layout == torch.strided


def _looks(tensor: Tensor) -> Hashable:
    if not _is_array(tensor):
        return type(tensor)
    has_memory = tensor.data_ptr() != int(tensor.storage_offset()) * tensor.itemsize
    layout = tensor.shape, tensor.stride(), tensor.is_neg()
    return type(tensor), tensor.dtype, tensor.device, layout, has_memory
