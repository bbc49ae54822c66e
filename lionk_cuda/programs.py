"""A Newton-Schulz iteration as data: the list of batched products that every backend executes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .schedules import Schedule, Step

INPUT = 0  # the value X, which is n x m with n <= m and has a Frobenius norm of 1


class Product(NamedTuple):
    """alpha * a @ b + sum(beta * c for c, beta in terms) + gamma * I, with a rows x inner.

    Operands are values: INPUT, or i + 1 for the result of product i.
    """

    a: int
    b: int
    rows: int
    cols: int
    inner: int
    alpha: float
    terms: tuple[tuple[int, float], ...]
    gamma: float
    symmetric: bool
    transpose_b: bool

    @property
    def operands(self) -> set[int]:
        return {self.a, self.b, *(c for c, _ in self.terms)}


class Program(NamedTuple):
    products: tuple[Product, ...]
    buffers: tuple[int, ...]  # per value. A buffer is reused once its value is dead.
    shapes: tuple[tuple[int, int], ...]  # per buffer

    def flops(self, symmetric_cost: float = 0.5) -> float:
        return sum(
            2 * p.rows * p.cols * p.inner * (symmetric_cost if p.symmetric else 1)
            for p in self.products
        )


class _Builder:
    def __init__(self, n: int, m: int) -> None:
        self.products: list[Product] = []
        self.shapes = [(n, m)]

    def multiply(
        self,
        a: int,
        b: int,
        *terms: tuple[int, float],
        alpha: float = 1.0,
        gamma: float = 0.0,
        symmetric: bool = True,
        transpose_b: bool = False,
    ) -> int:
        (rows, inner), cols = self.shapes[a], self.shapes[b][0 if transpose_b else 1]
        self.products.append(
            Product(a, b, rows, cols, inner, alpha, terms, gamma, symmetric, transpose_b)
        )
        self.shapes.append((rows, cols))
        return len(self.products)

    def segment(self, x: int, steps: Sequence[Step]) -> int:
        """Takes x through `steps`, touching it only at the start and the end.

        With R = X X^T, a step is X <- (a + Z) X for Z = b R + c R^2, which turns R into
        (a + Z) R (a + Z). Q collects the factors. The a stays out of Z, where fp16 would round it.
        Rounded factors are not quite symmetric: transposing one makes the iteration diverge.
        """
        r = self.multiply(x, x, transpose_b=True)
        for i, (a, b, c) in enumerate(steps):
            z = self.multiply(r, r, (r, b), alpha=c)
            if i == 0:
                q, shift = z, a  # Q is q + shift * I
            elif shift:
                q, shift = self.multiply(z, q, (q, a), (z, shift), gamma=a * shift), 0.0
            else:
                q = self.multiply(z, q, (q, a))
            if i < len(steps) - 1:
                t = self.multiply(r, z, (r, a))
                r = self.multiply(z, t, (t, a))
        return self.multiply(q, x, *([(x, shift)] if shift else []), symmetric=False)

    def finish(self) -> Program:
        last_use = {value: i for i, p in enumerate(self.products) for value in p.operands}
        buffers, shapes = [0], [self.shapes[INPUT]]
        free: list[int] = []
        for i, product in enumerate(self.products):
            shape = product.rows, product.cols
            buffer = next((b for b in free if shapes[b] == shape), len(shapes))
            if buffer in free:
                free.remove(buffer)
            else:
                shapes.append(shape)
            buffers.append(buffer)
            free += [buffers[value] for value in product.operands if last_use[value] == i]
        return Program(tuple(self.products), tuple(buffers), tuple(shapes))


@functools.lru_cache(maxsize=1024)
def build(schedule: Schedule, n: int, m: int, gram: bool) -> Program:
    """The Gram iteration restarts every two steps. Three in a row overshoot by up to 0.2, which a
    later step would blow up, so only the last segment may have three."""
    builder, x, steps = _Builder(n, m), INPUT, schedule.steps
    while steps:
        length = 1 if not gram else 3 if len(steps) == 3 else 2
        x, steps = builder.segment(x, steps[:length]), steps[length:]
    return builder.finish()


def cheapest(schedule: Schedule, n: int, m: int, symmetric_cost: float, gram: bool) -> Program:
    """The form with the fewest FLOPs, where a symmetric product costs that share of a dense one."""
    forms = (False, True) if gram and schedule.survives_gram else (False,)
    return min((build(schedule, n, m, f) for f in forms), key=lambda p: p.flops(symmetric_cost))
