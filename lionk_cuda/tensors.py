"""The tensors of one step, and the words in which a plan tells a backend what to do with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .layout import Matrices
from .rule import Coefficients
from .schedules import Schedule

Column = list[Any]  # a tensor or None for each slot; or empty, for None throughout


class Columns(NamedTuple):
    """A slot is one parameter. The fields are in the order of `Role` in csrc/host/snapshot.h."""

    weight: Column
    grad: Column
    momentum: Column
    residual: Column
    variance: Column
    step: Column
    direction: Column

    @classmethod
    def of(cls, **columns: Column) -> "Columns":
        return cls(*(columns.get(role, []) for role in cls._fields))

    def at(self, slot: int) -> Any:
        """The same fields, each holding that slot's tensor or None."""
        return Columns._make([column[slot] if column else None for column in self])

    def select(self, slots: Sequence[int]) -> "Columns":
        return Columns(*([column[slot] for slot in slots] if column else [] for column in self))


@dataclass
class Tensors:
    columns: Columns
    snapshot: Any = None  # the compiled module's reading of the columns, made on first use


@dataclass
class Context:
    """What one step shares on one device."""

    groups: Sequence[Coefficients] = ()
    table: Tensor | None = None  # `groups` in device memory, for the kernels
    grad_scale: Tensor | None = None  # gradients are divided by it
    found_inf: Tensor | None = None  # unless it is zero, no weight and no state is written


class Item(NamedTuple):
    """One tensor of a sweep. In memory it is [outer][fan_in][inner], a neuron (outer, inner)."""

    slot: int
    group: int
    scale: float = 1.0
    fan_in: int = 1
    inner: int = 1


class Run(NamedTuple):
    """Matrices of one slot that are to be orthogonalised."""

    slot: int
    group: int
    schedule: Schedule
    matrices: Matrices


Work = Callable[[Tensors, Context], None]
