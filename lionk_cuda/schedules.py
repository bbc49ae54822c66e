"""Newton-Schulz schedules: for each step, the (a, b, c) of s -> a s + b s^3 + c s^5."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Step = tuple[float, float, float]
ScheduleLike = str | Sequence[Sequence[float]]
MAX_STEPS = 99

JORDAN_STEP: Step = (3.4445, -4.7750, 2.0315)

# minimax.design(degree=5, steps=5, lower=1e-3, safety=1.02). With a safety factor of 1.015,
# rounding in the Gram iteration lets nearly rank-1 matrices reach a spectral norm above 2.
POLAR_EXPRESS: tuple[Step, ...] = (
    (8.125378, -22.236738, 15.670767),
    (4.028863, -2.778984, 0.4936069),
    (3.883722, -2.746311, 0.5000840),
    (3.309100, -2.390762, 0.4688966),
    (2.324967, -1.643869, 0.3925943),
)

NAMED: dict[str, tuple[Step, ...]] = {"jordan": (JORDAN_STEP,) * 5, "polar_express": POLAR_EXPRESS}


class Schedule(NamedTuple):
    steps: tuple[Step, ...]

    @property
    def survives_gram(self) -> bool:
        """Whether the stress test covers these steps. Other ones get the plain iteration."""
        return self.steps == POLAR_EXPRESS or set(self.steps) == {JORDAN_STEP}


def resolve(schedule: ScheduleLike) -> Schedule:
    if isinstance(schedule, str):
        if schedule not in NAMED:
            raise ValueError(f"unknown schedule {schedule!r}: use one of {list(NAMED)}")
        return Schedule(NAMED[schedule])
    try:
        steps = tuple((float(a), float(b), float(c)) for a, b, c in schedule)
    except (TypeError, ValueError):
        steps = ()
    if not 0 < len(steps) <= MAX_STEPS or not all(map(math.isfinite, sum(steps, ()))):
        raise ValueError(
            f"a schedule is one of {list(NAMED)} or a list of 1 to {MAX_STEPS} steps, each exactly "
            f"3 finite coefficients (a, b, c); got {schedule!r}"
        )
    return Schedule(steps)
