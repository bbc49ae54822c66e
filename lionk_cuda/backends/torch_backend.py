"""Runs a plan on torch's own operators: for CPU, MPS, ROCm, float64 and GPUs before Ampere."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import chunks, iterations
from ..rule import Coefficients
from ..tensors import Columns, Context, Item, Run, Tensors, Work
from . import directions, packets, residual
from .torch_products import execute

# On a CPU, all passes over one piece find it in cache. Elsewhere pieces only bound the temporaries.
CPU_PIECE, DEVICE_PIECE = 2**17, 2**25
CPU_WORKSPACE_BYTES = 2**25


def _exact(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@functools.cache
def cpu_iteration_dtype() -> torch.dtype:
    """fp16 products are slow on any CPU, and bf16 ones unless it has instructions for them."""
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _flat(array: Tensor) -> Tensor:
    return array.as_strided((array.numel(),), (1,))


def _pieces(arrays: Sequence[Tensor | None], length: int) -> Iterator[Sequence[Tensor | None]]:
    assert arrays[0] is not None
    if arrays[0].numel() <= length:
        return iter([arrays])
    splits = (itertools.repeat(None) if a is None else _flat(a).split(length) for a in arrays)
    return zip(*splits, strict=False)


def _get(column: list[Tensor | None], slot: int) -> Tensor | None:
    return column[slot] if column else None


class _Step:
    """The update rule of csrc/kernels/update_rule.cuh. Reads the step's scalars on the host."""

    def __init__(self, context: Context) -> None:
        self.groups = [
            group._replace(lr=float(group.lr), weight_decay=float(group.weight_decay))
            for group in context.groups
        ]
        self.skipped = context.found_inf is not None and bool(context.found_inf)
        self.grad_scale = 1.0 if context.grad_scale is None else float(context.grad_scale)

    def gradient(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        grad = grad if grad.dtype == dtype else grad.to(dtype)
        return grad if self.grad_scale == 1.0 else grad / self.grad_scale

    def advance(
        self, group: Coefficients, g: Tensor, momentum: Tensor, out: Tensor | None = None
    ) -> Tensor:
        m = momentum if momentum.dtype == g.dtype else momentum.to(g.dtype)
        u = torch.lerp(m, g, group.new_share, out=out)
        if not self.skipped:
            m.lerp_(g, group.take)
            if m is not momentum:
                momentum.copy_(m)
        return u

    def apply(
        self, group: Coefficients, d: Tensor, scale: float, weight: Tensor, low: Tensor | None
    ) -> None:
        if low is not None:
            w = residual.join(weight, low)
        else:
            w = weight if weight.itemsize > 2 else weight.float()
        lr, decay = float(group.lr), float(group.lr * group.weight_decay)
        if decay:
            w.add_(w * ((d * scale) * w >= 0) if group.cautious else w, alpha=-decay)
        w.add_(d, alpha=-lr * scale)
        if low is not None:
            residual.split(w, weight, low)
        elif w is not weight:
            weight.copy_(w)


@dataclass(frozen=True)
class TorchBackend:
    device: torch.device

    def direction_dtype(self, weight: torch.dtype) -> torch.dtype:
        if weight == torch.float64:
            return weight
        return cpu_iteration_dtype() if self.device.type == "cpu" else torch.float16

    def sweep(self, kernel: str, items: Sequence[Item]) -> Work:
        def work(tensors: Tensors, context: Context) -> None:
            columns, step = tensors.columns, _Step(context)
            if kernel == "find_nonfinite":
                assert context.found_inf is not None
                extremes = [e for item in items for e in _flat(columns.grad[item.slot]).aminmax()]
                context.found_inf.add_(~torch.stack(extremes).isfinite().all())
            elif step.skipped and kernel != "momentum":
                return
            elif kernel in packets.SWEEPS:
                length = CPU_PIECE if self.device.type == "cpu" else DEVICE_PIECE
                packets.SWEEPS[kernel](items, columns, step, length)
            elif kernel == "count_steps":
                torch._foreach_add_([columns.step[item.slot] for item in items], 1.0)
            else:
                for item in items:
                    self._sweep_one(kernel, item, columns, step)

        return work

    def _sweep_one(self, kernel: str, item: Item, columns: Columns, step: _Step) -> None:
        slot, group = item.slot, step.groups[item.group]
        dtype = _exact(columns.weight[slot].dtype)
        arrays = [_get(column, slot) for column in columns]
        count, arrays[5] = arrays[5], None
        length = CPU_PIECE if self.device.type == "cpu" else DEVICE_PIECE
        if kernel == "row_norm":
            length = max(1, length // item.fan_in) * item.fan_in
        elif kernel == "update" and arrays[4] is not None:
            factors, arrays[4] = arrays[4].view(-1, 1, item.inner), None
            direction = arrays[6] = columns.direction[slot].to(dtype)
            _flat(direction).view(-1, item.fan_in, item.inner).mul_(factors)

        for weight, grad, momentum, low, variance, _, given in _pieces(arrays, length):
            if kernel == "update":
                step.apply(group, given, item.scale, weight, low)
                continue
            g = step.gradient(grad, dtype)
            u = step.advance(group, g, momentum)
            if kernel == "momentum":
                torch.mul(u, item.scale, out=given)
                continue
            if kernel == "adamw":
                u = directions.adamw(u, g, variance, float(count), group)
            elif kernel == "row_norm":
                directions.normalize(_flat(u).view(-1, item.fan_in), (1,), group.eps)
            else:
                u = directions.POINTWISE[kernel](u, group.threshold)
            step.apply(group, u, item.scale, weight, low)

    def orthogonalize(self, runs: Sequence[Run], workspace_bytes: int, assign: bool) -> Work:
        if self.device.type == "cpu":
            workspace_bytes = min(workspace_bytes, CPU_WORKSPACE_BYTES)
        polynomial = all(run.schedule.shrink_from is None for run in runs)

        def iteration_dtype(exact: torch.dtype) -> torch.dtype:
            # In 16 bits, torch rounds between the terms of a product. Only plain steps survive it.
            return self.direction_dtype(exact) if polynomial else exact

        @functools.cache
        def batches(dtype: torch.dtype) -> list[chunks.Batch]:
            gram = iteration_dtype(dtype).itemsize > 2
            planned = chunks.chunk(
                runs,
                functools.partial(iterations.cheapest, symmetric_cost=1.0, gram=gram),
                lambda p: dtype.itemsize * sum(r * c for r, c in (p.shapes[0], *p.shapes)),
                workspace_bytes,
                max_batches=1,
            )
            return [batch for [batch] in planned]

        def work(tensors: Tensors, context: Context) -> None:
            step = _Step(context)
            if step.skipped and not assign:
                return
            dtype = _exact(tensors.columns.weight[runs[0].slot].dtype)
            for batch in batches(dtype):
                x = self._stage(batch, tensors.columns, step, dtype)
                x = execute(batch.program, x.to(iteration_dtype(dtype)))
                self._deliver(batch, x, tensors.columns, step, assign)

        return work

    def _stage(
        self, batch: chunks.Batch, columns: Columns, step: _Step, dtype: torch.dtype
    ) -> Tensor:
        x = torch.empty(batch.size, *batch.program.shapes[0], dtype=dtype, device=self.device)
        takes_eps, eps = step.groups and batch.program.takes_eps, []
        for run, u in _shares(batch, x):
            g = step.gradient(run.matrices.view(columns.grad[run.slot]), dtype)
            if (momentum := _get(columns.momentum, run.slot)) is None:
                u.copy_(g)
            elif u.is_contiguous():
                step.advance(step.groups[run.group], g, run.matrices.view(momentum), out=u)
            else:
                u.copy_(step.advance(step.groups[run.group], g, run.matrices.view(momentum)))
            eps += [step.groups[run.group].eps if takes_eps else 0.0] * run.matrices.count
        floor = eps[0] if len(set(eps)) == 1 else x.new_tensor(eps).view(-1, 1, 1)
        return directions.normalize(x, (1, 2), floor)

    def _deliver(
        self, batch: chunks.Batch, x: Tensor, columns: Columns, step: _Step, assign: bool
    ) -> None:
        for (slot, group, _, matrices), d in _shares(batch, x):
            if assign:
                matrices.view(columns.direction[slot]).copy_(d)
                continue
            low = _get(columns.residual, slot)
            low = None if low is None else matrices.view(low)
            step.apply(
                step.groups[group], d, matrices.scale, matrices.view(columns.weight[slot]), low
            )


def _shares(batch: chunks.Batch, x: Tensor) -> Iterator[tuple[Run, Tensor]]:
    """Each run with its part of x, which holds tall matrices transposed."""
    parts = x.split([run.matrices.count for run in batch.runs])
    for run, part in zip(batch.runs, parts, strict=True):
        yield run, part.mT if run.matrices.rows > run.matrices.cols else part
