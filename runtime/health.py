"""What is true of a run right now. Other threads read it, since it matters most when no round ends."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from callboard.runtime.catalogue import RESTARTED
from callboard.runtime.hosts import Sign


@dataclass
class Health:
    signs: Callable[[], dict[int, Sign]] = dict
    actors: int = 0
    restarts: Counter[str] = field(default_factory=Counter)  # By role.
    inexact: list[str] = field(default_factory=list)  # Why another run may reach other weights.
    last_round: float = field(default_factory=time.monotonic)
    last_checkpoint: float = field(default_factory=time.monotonic)
    checkpoint_interval: float = 0
    checkpoint_duration: float | None = None

    def figures(self) -> dict[str, float]:
        now, duration = time.monotonic(), self.checkpoint_duration
        return {
            "round_age_seconds": now - self.last_round,
            "live_actors": self.actors,
            "live_nodes": len({sign.node for sign in self.signs().values()}),
            **{f"{role}_restarts": self.restarts[role] for role in RESTARTED},
            "checkpoint_age_seconds": now - self.last_checkpoint,
            "checkpoint_interval_seconds": self.checkpoint_interval,
            **({} if duration is None else {"checkpoint_duration_seconds": duration}),
            "exact": int(not self.inexact),
        }
