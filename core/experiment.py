"""The learning settings that every algorithm shares."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from callboard.core.settings import setting, settings
from callboard.core.spaces import Array, Spaces
from callboard.core.specs import Activation, PolicySpec

MAX_STEPS = 10**15  # Whole numbers pass through a float when they are parsed, and stay exact up to here.


@settings
class Experiment:
    """With the algorithm's own settings, these decide what a run learns. None means chosen at the start."""

    steps: int = setting(1_000_000, "environment steps to take, rounded up to a round", min=1, max=MAX_STEPS)
    seed: int = setting(0, "seed of every random stream", min=0, max=MAX_STEPS)
    envs: int = setting(32, "environments to step", min=1, max=65_536)
    lag: int = setting(1, "rounds by which acting runs ahead of learning; 0 is synchronous", min=0, max=32)
    pacing: Literal["lockstep", "free"] = setting(
        "lockstep",
        "free takes whichever segments come first, which suits uneven environments and never repeats",
    )
    max_lag: int = setting(
        4, "with free pacing, the most rounds by which a segment may be late", min=1, max=1_024
    )
    native: bool | None = setting(
        None, "use the environment's native vector form, if any (default: from 8 envs on, or with images)"
    )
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
    dataset: Any = setting(
        None, "demonstrations: a Minari id or folder, an HDF5 or .npz file, or their folder"
    )
    init_from: Any = setting(None, "a run folder or policy file to start from")
    encoder: Any = setting(None, "module:Class of an nn.Module that turns observations into features")
    eval_every: int | None = setting(
        None,
        "steps, or with a dataset updates, between evaluations (default: never, or with a dataset ten times)",
        min=0,
        max=MAX_STEPS,
    )
    eval_episodes: int = setting(20, "episodes in each of them", min=1, max=100_000)
    compile: bool | None = setting(None, "compile the update (default: if the run is long enough to gain)")
    precision: Literal["float32", "mixed"] | None = setting(
        None,
        "mixed rounds convolutions and large products, where that is faster (default: with images)",
    )
    threads: int | None = setting(
        None, "threads of a learner on a CPU (default: by its update's size, up to 8)", min=1, max=1_024
    )


@dataclass(frozen=True)
class Task:
    """What actors and algorithms need to know of a run. Only `compile` and `threads` may still be open."""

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
    demonstrations: int = 0  # Rows in the dataset. With one, `steps` and `horizon` count updates.
    encoder: Any = None
    initial: tuple[PolicySpec, dict[str, Array]] | None = None  # The policy that the run starts from.
    max_lag: int = 0  # Of free pacing. 0 is lockstep.
    precision: str = "float32"
    threads: int | None = None

    @property
    def unit(self) -> str:
        """What `steps` and `horizon` count."""
        return "updates" if self.demonstrations else "steps"

    def policy(
        self, hidden: tuple[int, ...], activation: Activation, normalise: bool, **more: Any
    ) -> PolicySpec:
        """An algorithm's policy, with the run's encoder and, from an earlier policy, its squashing."""
        more.setdefault("squash", self.initial is not None and self.initial[0].squash)
        more |= {"encoder": self.encoder, "mixed": self.precision == "mixed"}
        return PolicySpec(self.spaces, hidden, activation, normalise, **more)

    def lanes(self) -> list[range]:
        """The environments of each lane: one, or a native vector that is a tile wide."""
        width = self.tile if self.native else 1
        return [range(first, min(first + width, self.envs)) for first in range(0, self.envs, width)]

    def most_lanes(self) -> int:
        """With free pacing, further actors bring lanes of their own."""
        return len(self.lanes()) * max(self.max_lag, 1)

    def tiles(self, lanes: list[range]) -> list[list[range]]:
        """`lanes`, which are in order, by the tile that they sit in."""
        return [list(some) for _, some in itertools.groupby(lanes, lambda lane: lane.start // self.tile)]


def shares[S: (range, list[Any])](items: S, count: int) -> list[S]:
    """`count` runs of neighbours, as even as they can be."""
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
