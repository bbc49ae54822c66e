"""One suite on one workload: its tensors, and the check of a contender against the oracle."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import oracles
from .contenders import WITH_PRODUCTS
from .oracles import Oracle
from .workloads import Workload

CHECKED_STEPS = 2  # the second one tests momentum and decay
DISTINCT = 7  # gradients of a shape that are kept for the check. Further matrices repeat them.


def draw_gradient(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Like real momentum, it has leading singular values that fall as 1/i, above noise."""
    *batch, rows, cols = shape
    rank = min(256, -(-min(rows, cols) // 4))

    def normal(*sides: int) -> Tensor:
        return torch.randn(*batch, *sides, generator=generator, device=generator.device)

    strengths = 4 / torch.arange(1, rank + 1, device=generator.device)
    return normal(rows, cols).add_(normal(rows, rank) * strengths @ normal(rank, cols))


class Case:
    """All contenders share these weights and gradients, so only their state adds up."""

    def __init__(
        self, suite: str, workload: Workload, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.suite, self.workload, self.dtype, self.device = suite, workload, dtype, device
        shapes: list[Any] = workload.shapes
        if suite == "msign":
            shapes = [(count, *shape) for shape, count in Counter(shapes).items()]
        self.params: list[Any] = [
            torch.zeros(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes
        ]
        generator = torch.Generator(device).manual_seed(0)

        @functools.cache
        def gradient(step: int, shape: torch.Size, which: int) -> Tensor:
            return draw_gradient(shape, generator).to(dtype)

        turns = {weight.shape: itertools.cycle(range(DISTINCT)) for weight in self.params}
        self._gradients = [
            [gradient(step, weight.shape, next(turns[weight.shape])) for weight in self.params]
            for step in range(1 if suite == "msign" else CHECKED_STEPS)
        ]
        for weight in self.params:
            weight.grad = torch.empty_like(weight)
        # The oracle follows the last matrix of each shape.
        self._followed = list({w.shape: index for index, w in enumerate(self.params)}.values())
        self._expected: dict[Oracle, list[Tensor]] = {}
        self._polar: list[Tensor] = []

    @property
    def tolerance(self) -> float:
        """A few times the error of a sound bf16 iteration, or of sound bf16 or fp32 arithmetic."""
        if self.suite in WITH_PRODUCTS:
            return 0.1
        return 0.03 if self.dtype.itemsize == 2 else 1e-3

    def call(self, built: Any) -> Callable[[], object]:
        """What is timed."""
        if self.suite != "msign":
            return built.step

        @torch.no_grad()
        def each_batch() -> None:
            for batch in self.params:
                built(batch.grad)

        return each_batch

    def _inputs(self) -> Iterator[list[Tensor]]:
        for index in self._followed:
            steps = [gradients[index] for gradients in self._gradients]
            yield [batch[-1] for batch in steps] if self.suite == "msign" else steps

    @torch.no_grad()
    def _results(self, built: Any) -> Iterator[list[Tensor]]:
        """The followed matrices after each step."""
        torch._foreach_zero_(self.params)
        for gradients in self._gradients:
            torch._foreach_copy_([weight.grad for weight in self.params], gradients)
            if self.suite == "msign":
                yield [built(batch.grad)[-1].double() for batch in self.params]
                continue
            built.step()
            norms = torch.stack(torch._foreach_norm(self.params))
            if not (norms.isfinite() & (norms > 0)).all():
                raise ArithmeticError("a weight has not moved, or is not finite")
            yield [self.params[index].double() for index in self._followed]

    def check(self, built: Any, oracle: Oracle) -> tuple[float, float | None]:
        """The largest error of a matrix, and the first direction's mean cosine with U V^T.

        Errors are relative in the 1-norm, where a sign that rounding has flipped counts little.
        """
        steps = list(self._results(built))
        if oracle not in self._expected:
            self._expected[oracle] = [oracle(inputs)[-1].float() for inputs in self._inputs()]
        errors = [
            (result - expected).abs().sum() / expected.abs().sum()
            for result, expected in zip(steps[-1], self._expected[oracle], strict=True)
        ]
        error = float(torch.stack(errors).max())  # unlike max(), this keeps a NaN
        if self.suite not in WITH_PRODUCTS:
            return error, None
        self._polar = self._polar or [oracles.polar_factor(x[0]) for x in self._inputs()]
        sign = 1 if self.suite == "msign" else -1
        cosines = [
            sign * (result * polar).sum() / (result.norm() * polar.norm())
            for result, polar in zip(steps[0], self._polar, strict=True)
        ]
        return error, float(torch.stack(cosines).mean())
