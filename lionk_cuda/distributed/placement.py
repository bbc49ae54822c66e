"""The placement of tensors that lie on several ranks. It adds the exchanges to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lionk_cuda.backends.cuda import runtime
from lionk_cuda.backends.eager.backend import TorchBackend
from lionk_cuda.backends.interface import Column, Columns
from lionk_cuda.core import frameworks, state, tensor_checks
from lionk_cuda.core.layout import Layout
from lionk_cuda.core.options import Coefficients, Rule
from lionk_cuda.distributed import locality
from lionk_cuda.distributed.dtensors import (
    Spread,
    check_shard,
    local_gradient,
    state_spread,
    unwrap,
)
from lionk_cuda.distributed.exchange import exchange
from lionk_cuda.distributed.lines import GivenGroup, reduce_along
from lionk_cuda.distributed.roll_call import RollCall
from lionk_cuda.distributed.teams import Teams
from lionk_cuda.step.group import Group
from lionk_cuda.step.placement import UnwrappingPlacement
from lionk_cuda.step.plan import Plan
from lionk_cuda.step.slots import Slot


class ShardedPlacement:
    def __init__(self, process_group: Any) -> None:
        self._given = None if process_group is None else GivenGroup(process_group)
        self._teams: Teams | None = None  # of the last plan
        self._roll_call = RollCall()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_teams": None, "_roll_call": RollCall()}

    # ---- One weight and its state ----

    def examine(self, weight: Tensor, rule: Rule) -> tuple[Layout, dict[str, state.Spec]]:
        local = unwrap(weight)
        if isinstance(weight, DTensor):
            tensor_checks.check_tensor(local, "its shard")
            frameworks.check_is_whole(weight, rule)
            check_shard(weight)
            spread = Spread.of(weight)
            layout = locality.local_layout(local, spread.box(), spread.sharding(), rule)
        else:
            layout, _ = UnwrappingPlacement().examine(weight, rule)
            if self._given and self._given.size > 1 and rule.orthogonalizes:
                layout = locality.exchanged_layout(tuple(local.shape), local, rule)
        return layout, state.specs(local, rule, layout)

    def local_state(self, entry: dict[str, Any], weight: Tensor, rule: Rule) -> dict[str, Any]:
        if not isinstance(weight, DTensor):
            return entry
        local = dict(entry)
        for key, value in entry.items():
            if isinstance(value, Tensor) and (spread := state_spread(key, value, weight, rule)):
                local[key] = spread.take(key, value)
        return local

    def placed_state(self, local: dict[str, Any], weight: Tensor, rule: Rule) -> dict[str, Any]:
        if not isinstance(weight, DTensor):
            return local
        entry = dict(local)
        for key, value in local.items():
            if type(value) is Tensor and (spread := state_spread(key, value, weight, rule)):
                entry[key] = spread.wrap(value)
        return entry

    def with_last_axis(self, expand: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        local = expand(unwrap(tensor))
        if not isinstance(tensor, DTensor):
            return local
        return Spread.of(tensor)._replace(shape=(*tensor.shape, local.shape[-1])).wrap(local)

    # ---- A step ----

    def local_columns(self, given: Columns) -> Columns:
        others = Columns._make(map(self.local_tensors, given._replace(grad=[])))
        return others._replace(grad=list(map(local_gradient, given.weight, given.grad)))

    def local_tensors(self, column: Column) -> Column:
        return list(map(unwrap, column))

    def plan_key(self, weights: list[Tensor]) -> object:
        return [Spread.of(weight) if isinstance(weight, DTensor) else None for weight in weights]

    def plan(
        self, slots: list[Slot], weights: list[Tensor], columns: Columns, workspace_bytes: int
    ) -> Plan:
        """Nothing is sent here. The roll call compares the ranks' plans before they run."""
        given = self._given.group() if self._given else None
        teams = Teams(slots, weights, given, workspace_bytes)
        slots = [replace(slot, shared=slot.index in teams.exchanged) for slot in slots]
        plan = Plan(slots, columns.weight, workspace_bytes)
        # A rank with nothing to step still needs a flag, to take part in a skip.
        for backend in [slot.backend for slot in slots] or [TorchBackend(teams.device)]:
            plan.add(backend)
        # A checkpoint keeps any one rank's count of steps, so an empty shard's are counted too.
        for slot in slots:
            if "step" in slot.rule.traits.state and not columns.weight[slot.index].numel():
                plan.add(slot.backend, slot.backend.sweep("count_steps", [slot.item()]))
        for parameters, team, backend, wire in teams.exchanges:
            plan.add(backend, exchange(parameters, team, backend, wire, workspace_bytes))
        self._teams = teams
        return plan

    def objection(
        self,
        groups: Sequence[Group],
        coefficients: Sequence[Coefficients],
        grads: Column,
        skip_nonfinite: bool,
    ) -> Tensor | None:
        teams = self._teams
        assert teams is not None
        # Whether a roll call is due must not depend on what is frozen, which may differ.
        coupled = teams.has_replicas or any(group.rule.orthogonalizes for group in groups)
        if not teams.rolls or not (coupled or self._roll_call.is_new(teams.rolls)):
            return None
        if runtime.current.capturing(teams.device):  # a replay would compare what was captured
            return None
        return self._roll_call.take(teams.rolls, coefficients, grads, skip_nonfinite, teams.device)

    def agree(self, flag: Tensor) -> None:
        assert self._teams is not None
        reduce_along(flag, dist.ReduceOp.MAX, (roll.group for roll in self._teams.rolls))
