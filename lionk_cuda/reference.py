"""The oracle: Lion-K in float64, as the equations have it. It shares no code with the backends."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Direction = Callable[[Tensor], Tensor]


def step(
    x: Tensor,
    m: Tensor,
    g: Tensor,
    *,
    grad_k: Direction,
    lr: float,
    bp: float,
    bn: float,
    weight_decay: float = 0.0,
    cautious: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the new X and M. An optimizer's `momentum_buffer` is -M."""
    x, m, g = x.double(), m.double(), g.double()
    m = bp * m - (1 - bp) * g
    direction = grad_k(bn * m - (1 - bn) * g)
    decayed = x * (direction * x <= 0) if cautious else x
    return x + lr * (direction - weight_decay * decayed), m


def msign(x: Tensor) -> Tensor:
    """U V^T, over the singular values that are not zero."""
    u, s, vt = torch.linalg.svd(x.double(), full_matrices=False)
    return u * (s > 1e-12 * s[..., :1]).unsqueeze(-2) @ vt


def newton_schulz(x: Tensor, steps: Sequence[Sequence[float]], eps: float = 0.0) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return newton_schulz(x.mT, steps, eps).mT
    x = x.double() / torch.linalg.matrix_norm(x.double(), keepdim=True).clamp(min=eps or 1e-300)
    for a, b, c in steps:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def clip(m: Tensor, threshold: float) -> Tensor:
    return (m / threshold).clamp(-1, 1)


def tanh(m: Tensor, threshold: float) -> Tensor:
    return (m / threshold).tanh()


def soft_sign(m: Tensor, threshold: float) -> Tensor:
    return m.sign() * (m.abs() > threshold)


def row_norm(m: Tensor, eps: float = 0.0) -> Tensor:
    return m / m.norm(dim=-1, keepdim=True).clamp(min=eps or 1e-300)


def adamw(
    m: Tensor, v: Tensor, g: Tensor, t: int, beta1: float, beta2: float, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the direction at step t = 1, 2, ... (with bp = beta1, bn = 1) and the new v."""
    v = beta2 * v + (1 - beta2) * g.double() ** 2
    return m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps), v


def normuon(o: Tensor, v: Tensor, beta2: float) -> tuple[Tensor, Tensor]:
    """Evens out the rows of the orthogonalised `o` at the same Frobenius norm; also the new v."""
    v = beta2 * v + (1 - beta2) * (o**2).mean(-1)
    even = o / (v.sqrt().unsqueeze(-1) + 1e-10)
    norm = torch.linalg.matrix_norm
    return even * norm(o, keepdim=True) / (norm(even, keepdim=True) + 1e-10), v
