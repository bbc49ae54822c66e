"""Lion-K for PyTorch: one update rule that gives Nesterov momentum, Lion and Muon."""

from . import reference, spectral
from .optimizer import LionK
from .polar import msign
from .presets import Lion, Muon

__all__ = ["Lion", "LionK", "Muon", "msign", "reference", "spectral"]
