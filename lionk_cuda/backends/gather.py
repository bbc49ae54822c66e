"""Collects the gradients and the state of a step's weights."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from lionk_cuda.backends.cuda import runtime
from lionk_cuda.backends.interface import Column, Columns
from lionk_cuda.core import state

Keys = tuple[str | None, ...]  # for each column of state, its key, or None to leave it empty


def keys_among(needed: Container[str]) -> Keys:
    keys = [state.KEYS[role] for role in Columns._fields if role in state.KEYS]
    return tuple(key if key in needed else None for key in keys)


def gather(weights: list[Tensor], states: Mapping[Tensor, dict[str, Any]], keys: Keys) -> Columns:
    """The tensors as the user holds them."""
    # The compiled twin is the faster, but would pass over a mapping's own way to look things up.
    is_plain = runtime.current.is_built and type(states).get is dict.get
    collect = runtime.current.native.gather if is_plain else _collect
    return Columns._make([*collect(weights, states, keys), []])  # no direction yet


def _collect(
    weights: list[Tensor], states: Mapping[Tensor, dict[str, Any]], keys: Keys
) -> list[Column]:
    """The twin of csrc/host/gather.cpp."""
    entries = [states.get(weight, {}) for weight in weights]
    by_key = ([entry.get(key) for entry in entries] if key else [] for key in keys)
    return [weights, [weight.grad for weight in weights], *by_key]
