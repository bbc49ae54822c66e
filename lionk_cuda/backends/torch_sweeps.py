"""The torch backend's passes over whole tensors: the twins of csrc/kernels/elementwise.cu."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensors import Columns, Context, Item
from . import directions, packets
from .torch_rule import Step, exact_dtype

# On a CPU, all passes over one piece find it in cache. Elsewhere pieces only bound the temporaries.
CPU_PIECE, DEVICE_PIECE = 2**17, 2**25


def _flat(array: Tensor) -> Tensor:
    return array.as_strided((array.numel(),), (1,))


def _pieces(length: int, first: Tensor, *others: Tensor | None) -> Iterable[Sequence[Any]]:
    if first.numel() <= length:
        return [(first, *others)]
    splits = (itertools.repeat(None) if a is None else _flat(a).split(length) for a in others)
    return zip(_flat(first).split(length), *splits, strict=False)


def _whole_step(kernel: str, item: Item, one: Any, step: Step, length: int) -> None:
    group, dtype = step.groups[item.group], exact_dtype(one.weight.dtype)
    if kernel == "row_norm":
        length = max(1, length // item.fan_in) * item.fan_in
    arrays = one.weight, one.grad, one.momentum, one.residual, one.variance
    for weight, grad, momentum, residual, variance in _pieces(length, *arrays):
        g = step.gradient(grad, dtype)
        u = step.advance(group, g, momentum)
        if kernel == "adamw":
            u = directions.adamw(u, g, variance, float(one.step), group)
        elif kernel == "row_norm":
            directions.normalize(_flat(u).view(-1, item.fan_in), (1,), group.eps)
        else:
            u = directions.POINTWISE[kernel](u, group.threshold)
        step.apply(group, u, item.scale, weight, residual)


def _momentum_half(_: str, item: Item, one: Any, step: Step, length: int) -> None:
    for u, grad, momentum in _pieces(length, one.direction, one.grad, one.momentum):
        step.advance(step.groups[item.group], step.gradient(grad, u.dtype), momentum, out=u)
        u.mul_(item.scale)


def _update_half(_: str, item: Item, one: Any, step: Step, length: int) -> None:
    direction = one.direction
    if one.variance is not None:
        direction = direction.to(one.variance.dtype)
        by_neuron = _flat(direction).view(-1, item.fan_in, item.inner)
        by_neuron.mul_(one.variance.view(-1, 1, item.inner))
    for weight, d, residual in _pieces(length, one.weight, direction, one.residual):
        step.apply(step.groups[item.group], d, item.scale, weight, residual)


def sweep(kernel: str, items: Sequence[Item], columns: Columns, context: Context) -> None:
    step = Step(context)
    length = CPU_PIECE if columns.weight[items[0].slot].is_cpu else DEVICE_PIECE
    if kernel == "find_nonfinite":
        assert context.found_inf is not None
        extremes = [e for item in items for e in _flat(columns.grad[item.slot]).aminmax()]
        context.found_inf.add_(~torch.stack(extremes).isfinite().all())
    elif step.skipped and kernel != "momentum":
        return
    elif kernel in packets.SWEEPS:
        packets.SWEEPS[kernel](items, columns, step, length)
    elif kernel == "count_steps":
        torch._foreach_add_([columns.step[item.slot] for item in items], 1.0)
    else:
        each = {"momentum": _momentum_half, "update": _update_half}.get(kernel, _whole_step)
        for item in items:
            each(kernel, item, columns.at(item.slot), step, length)
