"""Spares a step from reading a group again in which only the learning rate has changed."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

Reading = TypeVar("Reading")

_UNREAD = {"lr", "initial_lr", "params", "param_names"}
_CONSTANT = {type(None), bool, int, float, str, torch.dtype}


class GroupMemo(Generic[Reading]):
    def __init__(self) -> None:
        # By the group's index: its keys, their values, and the reading.
        self._latest: dict[int, tuple[list[str], list[Any], Reading]] = {}

    def reading(
        self, index: int, group: dict[str, Any], read: Callable[[dict[str, Any]], Reading]
    ) -> Reading:
        """`read(group)`, which must depend neither on the lr nor on the parameters."""
        if index in self._latest:
            keys, values, reading = self._latest[index]
            if all(map(operator.is_, map(group.get, keys), values)):
                return reading
        reading = read(group)
        keys = [key for key in group if key not in _UNREAD]
        if _are_constant(values := list(map(group.get, keys))):
            self._latest[index] = keys, values, reading
        return reading


def _are_constant(values: Iterable[Any]) -> bool:
    """A list or a tensor can change its value and stay the same object."""
    others = [value for value in values if type(value) not in _CONSTANT]
    return all(type(value) is tuple and _are_constant(value) for value in others)
