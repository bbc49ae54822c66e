"""Collects the gradients and the state of a step's weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lionk_cuda.backends.cuda import runtime
from lionk_cuda.backends.interface import Column, Columns
from lionk_cuda.core import state

_KEYS = tuple(state.KEYS[role] for role in Columns._fields if role in state.KEYS)


def gather(weights: list[Tensor], states: Mapping[Tensor, dict[str, Any]]) -> Columns:
    """The tensors as the user holds them. The column of a key that no entry has is empty."""
    collect = runtime.current.native.gather if runtime.current.is_built else _collect
    return Columns._make([*collect(weights, states, _KEYS), []])  # no direction yet


def _collect(
    weights: list[Tensor], states: Mapping[Tensor, dict[str, Any]], keys: tuple[str, ...]
) -> list[Column]:
    """The twin of csrc/host/gather.cpp, for an install without the compiled module."""
    entries = [states.get(weight, {}) for weight in weights]
    held = set().union(*entries)
    by_key = ([entry.get(key) for entry in entries] if key in held else [] for key in keys)
    return [weights, [weight.grad for weight in weights], *by_key]
