"""Spares a step from reading a group again in which only the learning rate has changed."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

Reading = TypeVar("Reading")

_CONSTANT = {type(None), bool, int, float, str, torch.dtype}


class GroupMemo(Generic[Reading]):
    def __init__(self, options: Iterable[str]) -> None:
        self._options = [option for option in options if option != "lr"]
        self._latest: dict[int, tuple[tuple[Any, ...], Reading]] = {}  # by the group's index

    def reading(
        self, index: int, group: dict[str, Any], read: Callable[[dict[str, Any]], Reading]
    ) -> Reading:
        """`read(group)`, which must depend on nothing but the options other than lr."""
        values = tuple(map(group.get, self._options))
        latest = self._latest.get(index)
        if latest and all(map(operator.is_, values, latest[0])):
            return latest[1]
        reading = read(group)
        if _are_constant(values):
            self._latest[index] = values, reading
        return reading


def _are_constant(values: tuple[Any, ...]) -> bool:
    """A list or a tensor can change its value and stay the same object."""
    others = [value for value in values if type(value) not in _CONSTANT]
    return all(type(value) is tuple and _are_constant(value) for value in others)
