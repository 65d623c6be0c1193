"""Read run folders for comparison, and group the seeds of one configuration."""

import itertools
import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callboard import config
from callboard.core.errors import InputError
from callboard.runtime import run_folder
from callboard.watching import readable, status

POINTS, MAX_RUNS = 300, 10_000
INCIDENTAL = "seed", "compile", "threads", "info_keys", "step_timeout"  # They make no other configuration.
FOLLOWERS = {"horizon": "steps", "tile": "envs"}  # Unless set, each is the other.
Line = dict[str, float]


@dataclass(frozen=True)
class History:
    folder: Path
    state: str
    settings: dict[str, Any]
    lines: list[Line]  # At most `POINTS` of its metrics, evenly spread, with the last one.

    @property
    def last(self) -> Line:
        return self.lines[-1] if self.lines else {}


@dataclass(frozen=True)
class Group:
    """Runs that differ in their seed alone."""

    runs: list[History]
    differences: dict[str, Any]  # Its settings that another group has otherwise.

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def subject(self) -> str:
        return str(self.settings.get("env") or self.settings.get("dataset"))

    @property
    def unit(self) -> str:
        return "updates" if "dataset" in self.settings else "steps"

    @property
    def label(self) -> str:
        words = (
            f"{name}={value:g}" if type(value) is float else f"{name}={value}"
            for name, value in self.differences.items()
        )
        return " ".join([str(self.settings.get("algorithm")), *words])

    @property
    def scores(self) -> list[float]:
        return [found for run in self.runs if (found := score(run.last)) is not None]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores) if self.scores else -math.inf

    def row(self) -> dict[str, str]:
        spread = f" ± {statistics.stdev(self.scores):,.1f}" if len(self.scores) > 1 else ""
        length, seconds = (
            statistics.fmean(run.last.get(key, 0) for run in self.runs) for key in (self.unit, "seconds")
        )
        states = sorted(run.state for run in self.runs)
        return {
            "environment": self.subject,
            "configuration": self.label,
            "final return": f"{self.mean:,.1f}{spread}" if self.scores else "none",
            "of": "evaluation" if any("eval_return" in run.last for run in self.runs) else "training",
            "length": f"{length:,.0f} {self.unit}",
            "time": f"{seconds:,.0f} s",
            "runs": ", ".join(f"{len(list(same))} {state}" for state, same in itertools.groupby(states)),
        }


def score(line: Line) -> float | None:
    """The last evaluation, or for a run without any, the mean of its last 100 episodes."""
    return line.get("eval_return", line.get("episode_return"))


def tenths(folder: Path) -> list[float | None]:
    """A run's score at each tenth of its length that it has reached."""
    lines = sample(folder / run_folder.METRICS)
    firsts = (next((line for line in lines if line["progress_ratio"] >= n / 10), None) for n in range(1, 11))
    return [score(line) for line in firsts if line]


def find(places: Iterable[run_folder.PathLike]) -> list[Path]:
    """Each place is a run folder, or holds some."""
    found: dict[Path, Path] = {}
    for place in (Path(each).expanduser() for each in places):
        with readable(place):
            below = [place] if run_folder.is_run(place) or not place.is_dir() else sorted(place.iterdir())
            if not (runs := list(filter(run_folder.is_run, below))):
                raise InputError(f"There is no run in {place}. Name run folders, or a folder of them.")
        found |= {run.resolve(): run for run in runs}
    if not 0 < len(found) <= MAX_RUNS:
        raise InputError(f"A report takes 1 to {MAX_RUNS:,} runs; got {len(found):,}.")
    return list(found.values())


def read(folder: Path) -> History:
    with readable(folder):
        settings = config.read_table(folder / run_folder.CONFIG)
        return History(folder, status(folder).state, settings, sample(folder / run_folder.METRICS))


def sample(file: Path) -> list[Line]:
    """It seeks, so a run of weeks costs no more than one of minutes. A line being written is left out."""
    if not (last := run_folder.last_line(file)):
        return []
    with file.open("rb") as stream:
        lines, size = [stream.readline()], file.stat().st_size
        for point in range(1, POINTS - 1):
            if (place := size * point // POINTS) > stream.tell():
                stream.seek(place - 1)
                stream.readline()
            lines.append(stream.readline())
    before = itertools.takewhile(lambda line: line != last and line.endswith(b"\n"), lines)
    return [{key: float(value) for key, value in json.loads(line).items()} for line in (*before, last)]


def grouped(runs: Iterable[History]) -> list[Group]:
    """By environment, and then the best first. Differences are within one algorithm and environment."""
    kinds: dict[str, dict[str, list[History]]] = {}
    for run in runs:
        kind = repr([run.settings.get(name) for name in ("algorithm", "env")])
        settings = sorted(item for item in run.settings.items() if item[0] not in INCIDENTAL)
        kinds.setdefault(kind, {}).setdefault(repr(settings), []).append(run)
    groups = []
    for configurations in kinds.values():
        tables = [same[0].settings for same in configurations.values()]
        names = dict.fromkeys(name for table in tables for name in table if name not in INCIDENTAL)
        differing = [name for name in names if any(each.get(name) != tables[0].get(name) for each in tables)]
        for name, source in FOLLOWERS.items():
            if name in differing and all(each.get(name) == each.get(source) for each in tables):
                differing.remove(name)
        for same, table in zip(configurations.values(), tables, strict=True):
            groups.append(Group(same, {name: table.get(name) for name in differing}))
    return sorted(groups, key=lambda group: (group.subject, -group.mean))
