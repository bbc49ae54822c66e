"""Takes a step: gathers the tensors, checks what has changed since the last, and runs the plan."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lionk_cuda import backends
from lionk_cuda.backends.cuda import runtime
from lionk_cuda.backends.cuda.coefficient_table import CoefficientTable
from lionk_cuda.backends.fingerprint import fingerprint
from lionk_cuda.backends.gather import Keys, gather, keys_among
from lionk_cuda.backends.interface import Column, Columns, Context, Tensors
from lionk_cuda.core import frameworks
from lionk_cuda.core.options import Coefficients
from lionk_cuda.step import selfcheck
from lionk_cuda.step.admission import Admission, States, is_blank, refuse_capture
from lionk_cuda.step.group import Group
from lionk_cuda.step.placement import Placement
from lionk_cuda.step.plan import Contexts, Plan
from lionk_cuda.step.slots import Slot


class Stepper:
    """Nothing is written until every check has passed and all memory is secured."""

    # Those that the plan needs: no backend sees any other. A pickled stepper may lack this.
    _state_keys = keys_among(set())

    def __init__(self, placement: Placement, workspace_bytes: int, skip_nonfinite: bool) -> None:
        self.placement = placement
        self.workspace_bytes, self.skip_nonfinite = workspace_bytes, skip_nonfinite
        with torch.inference_mode(False):
            self.skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        self.given_shapes = frameworks.GivenShapes()
        self._key: object = None
        self._admission: Admission | None = None
        self._tables: dict[torch.device, CoefficientTable] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_key": None, "_admission": None, "_tables": {}}

    @property
    def has_stepped(self) -> bool:
        return self._admission is not None

    def step(
        self,
        groups: Sequence[Group],
        coefficients: Sequence[Coefficients],
        states: States,
        grad_scale: Any,
        found_inf: Any,
        placement_for: Callable[[Placement, list[Tensor]], Placement],
    ) -> None:
        """`grad_scale` and `found_inf` are GradScaler's: a tensor, None, or the number 0.

        `placement_for` is asked when the weights look new, since a framework may have swapped
        sharded ones into the groups.
        """
        weights: list[Tensor] = []
        for group in groups:
            weights += group.params
        tensors = Tensors(self.placement.local_columns(gather(weights, states, self._state_keys)))
        grads = tensors.columns.grad
        seen = fingerprint(tensors)
        missing, frozen = [], []
        if len(seen.slots) < len(weights):
            missing = [slot for slot, grad in enumerate(grads) if grad is None]
            frozen = [slot for slot in missing if not weights[slot].requires_grad]

        rules = [(group.rule, len(group.params)) for group in groups]
        key = rules, frozen, seen.weights, self.placement, self.placement.plan_key(weights)
        if self._admission is None or key != self._key:
            if (placement := placement_for(self.placement, weights)) is not self.placement:
                self.placement = placement
                return self.step(groups, coefficients, states, grad_scale, found_inf, placement_for)
            plan, state_keys = self._plan(groups, weights, tensors.columns, set(frozen))
            self._forget_replaced(weights, states)
            self._admission, self._key = Admission(plan, self.placement), key
            self._state_keys = state_keys
        admission, plan = self._admission, self._admission.plan
        if admission.admit(groups, states, tensors.columns, seen):
            given = gather(weights, states, self._state_keys)._replace(grad=[])
            tensors = Tensors(self.placement.local_columns(given)._replace(grad=grads))
            seen = fingerprint(tensors)
            admission.remember(tensors.columns, seen)

        contexts = {}
        for device in plan.backends:
            table = self._table(plan, device, groups, coefficients)
            contexts[device] = Context(coefficients, table, _scalar_on(device, grad_scale))
        readable = admission.with_copies(tensors, seen)
        objection = self.placement.objection(groups, coefficients, grads, self.skip_nonfinite)
        self._decide_on_skipping(plan, readable, contexts, found_inf, objection)
        plan.secure_memory()
        plan.run(readable, contexts)
        admission.copy_back(tensors, readable)
        _mark_written(weights, grads if missing else None)
        if tensors.columns.weight is not weights:
            _mark_written(tensors.columns.weight, grads)

    def upload(self, index: int, coefficients: Coefficients) -> None:
        """Hands one group's numbers to graphs that are replayed without a call to `step`."""
        for device, table in self._tables.items():
            if index < table.groups:
                table.update([coefficients], runtime.current.capturing(device), first=index)

    def _plan(
        self, groups: Sequence[Group], weights: list[Tensor], columns: Columns, frozen: set[int]
    ) -> tuple[Plan, Keys]:
        """For every parameter that has a gradient, or may get one; and the state that they need."""
        slots, positions = [], itertools.count()
        needed: set[str] = set()
        for group in groups:
            rule = group.rule
            rule.check()
            self.given_shapes.check(group.params, rule)
            for index, weight in enumerate(group.params):
                position = next(positions)
                if position in frozen or torch.nn.parameter.is_lazy(weight):
                    continue
                with group.naming(index):
                    layout, specs = self.placement.examine(weight, rule)
                    backend = backends.select(columns.weight[position], rule.backend, rule.kernel)
                slots.append(Slot(position, group.number, rule, layout, backend))
                needed.update(specs)
        plan = self.placement.plan(slots, weights, columns, self.workspace_bytes)
        used = itertools.chain.from_iterable(plan.backends.values())
        selfcheck.require(used, [group.rule for group in groups if group.rule.orthogonalizes])
        return plan, keys_among(needed)

    def _forget_replaced(self, weights: list[Tensor], states: States) -> None:
        """Frees what a checkpoint allocated for a parameter that has since been replaced."""
        for gone in states.keys() - set(weights):
            if isinstance(gone, Tensor) and is_blank(self.placement, states[gone]):
                del states[gone]

    def _table(
        self,
        plan: Plan,
        device: torch.device,
        groups: Sequence[Group],
        coefficients: Sequence[Coefficients],
    ) -> Tensor | None:
        """The coefficients in the device's memory, if one of its backends reads them there."""
        capturable = [backend.can_be_captured for backend in plan.backends[device]]
        capturing = runtime.current.capturing(device)
        if capturing and not all(group.capturable for group in groups):
            raise RuntimeError(
                "capturing step() in a CUDA graph needs capturable=True in every group: "
                "without it, the graph would not follow a learning-rate schedule"
            )
        if capturing and not all(capturable):
            raise RuntimeError("a CUDA graph cannot capture a step on the torch backend")
        if not any(capturable):
            return None
        table = self._tables.get(device)
        if table is None or table.groups != len(groups):
            refuse_capture(device)
            table = self._tables[device] = CoefficientTable(device, len(groups))
        table.update(coefficients, capturing)
        return table.tensor

    def _decide_on_skipping(
        self,
        plan: Plan,
        tensors: Tensors,
        contexts: Contexts,
        found_inf: Any,
        objection: Tensor | None,
    ) -> None:
        """Sets each context's found_inf. One reason, on any device or rank, stops all of them."""
        if not contexts or (found_inf is None and objection is None and not self.skip_nonfinite):
            return
        flags = [torch.zeros((), dtype=torch.float32, device=device) for device in contexts]
        for context, flag in zip(contexts.values(), flags, strict=True):
            context.found_inf = flag
        if self.skip_nonfinite:
            plan.scan(tensors, contexts)
        total, *others = flags
        for reason in (*others, found_inf, objection):
            if (flag_here := _scalar_on(total.device, reason)) is not None:
                total.add_(flag_here)
        if self.skip_nonfinite or found_inf is not None:
            self.placement.agree(total)
        for flag in others:
            flag.copy_(total)
        counted = total if self.skip_nonfinite else _scalar_on(total.device, objection)
        if counted is not None:
            self.skipped = self.skipped.to(total.device).add_(counted != 0)


def _mark_written(weights: list[Tensor], grads: Column | None) -> None:
    """Tells autograd of the weights that have a gradient, or of all."""
    if grads is not None:
        weights = [w for w, grad in zip(weights, grads, strict=True) if grad is not None]
    torch.autograd.graph.increment_version(weights)


def _scalar_on(device: torch.device, value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device) if value else None
    return value.to(device, torch.float32).reshape(())
