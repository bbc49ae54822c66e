"""Where a step's tensors lie: whole in this process, or (distributed/placement.py) on ranks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from lionk_cuda.backends.interface import Column, Columns
from lionk_cuda.core import frameworks, state, tensor_checks
from lionk_cuda.core.layout import Layout, layout_of
from lionk_cuda.core.options import Coefficients, Rule
from lionk_cuda.step.group import Group
from lionk_cuda.step.plan import Plan
from lionk_cuda.step.slots import Slot

Entry = dict[str, Any]  # one weight's state


class Placement(Protocol):
    """Stands between the user's tensors and the plain, local ones that a backend steps."""

    # ---- One weight and its state ----

    def examine(self, weight: Tensor, rule: Rule) -> tuple[Layout, dict[str, state.Spec]]:
        """Checks a weight against its rule. Returns its local layout, and the state it needs."""

    def local_state(self, entry: Entry, weight: Tensor, rule: Rule) -> Entry:
        """A weight's state, live or saved, as the plain tensors that `examine` describes."""

    def placed_state(self, local: Entry, weight: Tensor, rule: Rule) -> Entry:
        """The inverse of `local_state`, in the same memory."""

    def with_last_axis(self, expand: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Applies `expand`, which adds an axis, to an array of state."""

    # ---- A step ----

    def local_columns(self, given: Columns) -> Columns:
        """It may communicate for each gradient, so a step hands those over only once."""

    def local_tensors(self, column: Column) -> Column: ...

    def plan_key(self, weights: list[Tensor]) -> object:
        """What the plan depends on, beyond the rules and the local weights."""

    def plan(
        self, slots: list[Slot], weights: list[Tensor], columns: Columns, workspace_bytes: int
    ) -> Plan: ...

    def objection(
        self,
        groups: Sequence[Group],
        coefficients: Sequence[Coefficients],
        grads: Column,
        skip_nonfinite: bool,
    ) -> Tensor | None:
        """A flag that is not zero, on every process alike, if this step must be skipped.
        It raises instead where it can know without waiting."""

    def agree(self, flag: Tensor) -> None:
        """Raises `flag` if another process has raised its own."""


class LocalPlacement:
    """Every tensor is whole, and no other process takes part."""

    def examine(self, weight: Tensor, rule: Rule) -> tuple[Layout, dict[str, state.Spec]]:
        tensor_checks.check_tensor(weight, "it")
        frameworks.check_is_whole(weight, rule)
        layout = layout_of(weight, rule)
        return layout, state.specs(weight, rule, layout)

    def local_state(self, entry: Entry, weight: Tensor, rule: Rule) -> Entry:
        return entry

    def placed_state(self, local: Entry, weight: Tensor, rule: Rule) -> Entry:
        return local

    def with_last_axis(self, expand: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        return expand(tensor)

    def local_columns(self, given: Columns) -> Columns:
        return given

    def local_tensors(self, column: Column) -> Column:
        return column

    def plan_key(self, weights: list[Tensor]) -> object:
        return None

    def plan(
        self, slots: list[Slot], weights: list[Tensor], columns: Columns, workspace_bytes: int
    ) -> Plan:
        return Plan(slots, columns.weight, workspace_bytes)

    def objection(
        self,
        groups: Sequence[Group],
        coefficients: Sequence[Coefficients],
        grads: Column,
        skip_nonfinite: bool,
    ) -> Tensor | None:
        return None

    def agree(self, flag: Tensor) -> None:
        pass


class UnwrappingPlacement(LocalPlacement):
    """Likewise, but some tensors are inside wrappers, such as torchao's for float8."""

    def examine(self, weight: Tensor, rule: Rule) -> tuple[Layout, dict[str, state.Spec]]:
        frameworks.check_is_whole(weight, rule)  # marks are on the wrapper
        return super().examine(frameworks.unwrapped(weight), rule)

    def local_columns(self, given: Columns) -> Columns:
        return Columns._make(map(self.local_tensors, given))

    def local_tensors(self, column: Column) -> Column:
        return list(map(frameworks.unwrapped, column))
