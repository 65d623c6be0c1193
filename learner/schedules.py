"""Values that change over a run."""

from typing import Literal

Schedule = Literal["constant", "linear", "exponential"]


def scheduled(schedule: Schedule, start: float, floor: float, progress: float) -> float:
    """`start` at progress 0, falling to `start · floor` at progress 1, and staying there."""
    progress = 0.0 if schedule == "constant" else min(progress, 1.0)
    return start * float(floor**progress if schedule == "exponential" else 1 + (floor - 1) * progress)
