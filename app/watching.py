"""`callboard.status`: how a run is doing, from its folder alone."""

import contextlib
import json
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from callboard import config
from callboard.core.errors import InputError
from callboard.runtime import run_folder
from callboard.runtime.catalogue import RESTARTED

SILENT_SECONDS = 30  # A live driver writes its status every second.
HEALTH = "live_actors", "live_nodes", "round_age_seconds", "checkpoint_age_seconds"


@dataclass(frozen=True)
class Status:
    """`state` is starting, running or unresponsive; finished, stopped, interrupted or failed; or dead."""

    state: str
    unit: str
    progress: int
    length: int | None
    per_second: float | None
    seconds_left: float | None
    episode_return: float | None
    health: dict[str, float]  # Of a live run.
    restarts: dict[str, int]
    exact: bool
    inexact_because: list[str]
    bottleneck: str | None
    advice: str
    more_cpus: int

    def __str__(self) -> str:
        facts = [f"{self.progress:,} of {self.length:,} {self.unit}"] if self.length else []
        facts += [f"{self.per_second:,.0f} a second"] if self.per_second else []
        facts += [f"{timedelta(seconds=round(self.seconds_left))} left"] if self.seconds_left else []
        facts += [] if self.episode_return is None else [f"return {self.episode_return:,.1f}"]
        lines = [f"{self.state.title()}{': ' * bool(facts)}{', '.join(facts)}."]
        if self.health:
            ages = "Since the last round: {:,.0f} s. Since the last checkpoint, or the start: {:,.0f} s."
            lines.append(f"Actors: {{:,}}. Nodes: {{:,}}. {ages}".format(*map(self.health.get, HEALTH)))
        if any(self.restarts.values()):
            lines.append(f"Restarts: {', '.join(f'{role} {n}' for role, n in self.restarts.items() if n)}.")
        if not self.exact:
            lines.append(f"Not exactly repeatable: {'; '.join(self.inexact_because) or 'see its log'}.")
        return "\n".join([*lines, self.advice]).strip()


def status(folder: run_folder.PathLike) -> Status:
    """A run is live for as long as a driver holds the lock in its folder."""
    folder = Path(folder).expanduser()
    with readable(folder):
        is_live = folder.is_dir() and run_folder.is_locked(folder)
        if not (is_live or run_folder.is_run(folder)):
            raise InputError(f"There is no run in {folder}. Name a run folder.")
        return _read(folder, is_live)


@contextlib.contextmanager
def readable(folder: Path) -> Iterator[None]:
    """Around the reading of a run's records."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from error
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"The records in {folder} are damaged ({error!r}).") from error


def _read(folder: Path, is_live: bool) -> Status:
    settings = config.read_table(folder / run_folder.CONFIG) if run_folder.is_run(folder) else {}
    line = dict(json.loads(run_folder.last_line(folder / run_folder.METRICS) or "{}"))
    record = _json(folder / (run_folder.STATUS if is_live else run_folder.SUMMARY))
    unit = "updates" if "dataset" in settings else "steps"
    progress, length, rate = line.get(unit, 0), settings.get(unit), record.get("per_second")
    if not is_live:
        state = record.get("status", "dead")
        if state == "dead":
            record["advice"] = (
                f"Its driver ended without a word. Go on with: callboard resume {shlex.quote(str(folder))}"
            )
    elif not record:
        state = "starting"
    elif (silence := time.time() - record["written"]) > SILENT_SECONDS:
        state, rate = "unresponsive", None
        record = {"bottleneck": "driver", "advice": f"Its driver has been silent for {silence:,.0f} s."}
    else:
        state = "running"
    health = line | record.get("health", {})
    return Status(
        state=state,
        unit=unit,
        progress=progress,
        length=length,
        per_second=rate,
        seconds_left=max(length - progress, 0) / rate if rate and length else None,
        episode_return=line.get("episode_return", line.get("eval_return")),
        health={name: health[name] for name in HEALTH} if state == "running" else {},
        restarts={role: health.get(f"{role}_restarts", 0) for role in RESTARTED},
        exact=bool(record.get("exact", health.get("exact", True))),
        inexact_because=record.get("inexact_because", []),
        bottleneck=record.get("bottleneck"),
        advice=record.get("advice", ""),
        more_cpus=record.get("more_cpus", 0),
    )


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return {}
