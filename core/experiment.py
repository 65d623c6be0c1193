"""The learning settings that every algorithm shares."""

from dataclasses import dataclass
from typing import Any, TypeVar

from callboard.core.settings import setting, settings
from callboard.core.spaces import Spaces

S = TypeVar("S", range, list[Any])
MAX_STEPS = 10**15  # Whole numbers pass through a float when they are parsed, and stay exact up to here.


@settings
class Experiment:
    """With the algorithm's own settings, these decide what a run learns. None means chosen at the start."""

    env: str = setting("", "a Gymnasium id, module:Id-v0 or module:factory")
    steps: int = setting(1_000_000, "environment steps to take, rounded up to a round", min=1, max=MAX_STEPS)
    seed: int = setting(0, "seed of every random stream", min=0, max=MAX_STEPS)
    envs: int = setting(32, "environments to step", min=1, max=65_536)
    lag: int = setting(1, "rounds by which acting runs ahead of learning; 0 is synchronous", min=0, max=32)
    native: bool = setting(True, "use the environment's native vector form, where it has one")
    tile: int | None = setting(
        None,
        "rows in each call of the acting network, and the width of a native vector "
        "(default: envs, up to 64, or up to 16 with images)",
        min=1,
        max=65_536,
    )
    horizon: int | None = setting(
        None, "steps over which schedules run (default: steps)", min=1, max=MAX_STEPS
    )
    compile: bool | None = setting(None, "compile the update (default: if the run is long enough to gain)")


@dataclass(frozen=True)
class Task:
    """What actors and algorithms need to know of a run, with nothing left to choose but compilation."""

    spaces: Spaces
    steps: int
    seed: int
    envs: int
    lag: int
    native: bool
    tile: int
    horizon: int
    compile: bool | None
    stack_axes: tuple[int | None, ...] = ()  # For each leaf that is a stack of frames, the axis of time.

    def lanes(self) -> list[range]:
        """The environments of each lane: one, or a native vector that is a tile wide."""
        width = self.tile if self.native else 1
        return [range(first, min(first + width, self.envs)) for first in range(0, self.envs, width)]


def shares(items: S, count: int) -> list[S]:
    """`count` runs of neighbours, as even as they can be."""
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
