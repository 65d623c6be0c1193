"""`callboard.sweep`: train many configurations and seeds, and rank them."""

import dataclasses
import functools
import json
import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callboard import config, histories, training
from callboard.core import names
from callboard.core.errors import InputError, RunError
from callboard.core.settings import declared, divide, given
from callboard.histories import Group
from callboard.reporting import report
from callboard.runtime import cluster, run_folder, tuning
from callboard.runtime.display import Display
from callboard.runtime.placement import Cluster, Placement
from callboard.search import NOT_SHARED, Search, variants
from callboard.watching import readable

LOGS, REPORT = "logs", "report.html"


@dataclass(frozen=True)
class Sweep:
    """`ranking` has the best first. A configuration with a seed that did not finish comes after the rest."""

    folder: Path
    ranking: list[Group]
    failed: list[str]  # Trials. Their logs say why.

    def __str__(self) -> str:
        rows = [{"rank": str(rank), **group.row()} for rank, group in enumerate(self.ranking, 1)]
        columns = [[name, *(row[name] for row in rows)] for name in rows[0]]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def sweep(algorithm: Any, env: Any = None, **settings: Any) -> Sweep:
    """Every flag of `callboard sweep` is a keyword. The same call with the same `out` continues a sweep."""
    if unshared := [name for name in NOT_SHARED if name in settings]:
        raise InputError(f"The trials of a sweep can't share {unshared[0]}. See `callboard sweep --help`.")
    search = Search(**{name: settings.pop(name) for name in declared(Search) if name in settings})
    cls = config.algorithm_class(algorithm, training.GROUPS)
    if cluster.connected():
        settings.setdefault("address", cluster.address())
    settings.setdefault("actors", int(bool(settings.get("address"))))
    settings |= {} if env is None else {"env": env}
    where, placement = _part(Cluster, settings), _part(Placement, settings)
    if where.address and not where.actors:
        raise InputError("--actors 0 runs without Ray, so it can't use --address. Drop one of the two.")
    trials = _trials(search, cls, settings)
    name, first = next(iter(trials.items()))
    if placement.out:
        first = first | {"out": Path(placement.out, name), "resume": True}
    training.prepare(algorithm, **first)
    with run_folder.claimed(placement.out, f"sweep-{cls.name}", _refuse_used) as folder:
        trials = {name: own | {"out": folder / name, "resume": True} for name, own in trials.items()}
        say, stopped, failed = Display(0, "", where.quiet).say, _stopped(folder), []

        def ended(name: str, code: int | None) -> None:
            if code:
                failed.append(name)
                Display.warn(f"The trial {name} failed. See {folder / LOGS / name}.log")
                return
            say(f"The trial {name} {'has finished' if code == 0 else 'was stopped early'}.")
            if code is None:
                stopped.append(name)
                _write(folder, stopped)

        def trial(name: str, own: dict[str, Any]) -> tuning.Trial:
            job = None if name in stopped else functools.partial(_train, algorithm, own)
            scores = functools.partial(histories.tenths, (folder / name).absolute())
            return tuning.Trial(name, job, scores, (folder / LOGS / f"{name}.log").absolute())

        _write(folder, stopped)
        (folder / LOGS).mkdir(exist_ok=True)
        say(f"Sweeping {len(trials):,} trials. To continue after a stop, repeat it with --out {folder}")
        tuning.run(
            [trial(*each) for each in trials.items()], where, placement.device, search.stop_early, ended
        )
        return _conclude(folder, list(trials), stopped, failed, len(set(search.seeds)))


def _part[T](cls: type[T], settings: dict[str, Any]) -> T:
    return cls(**{name: settings[name] for name in declared(cls) if name in settings})


def _trials(search: Search, cls: Any, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each one's settings, by its folder's name. All are checked before any starts."""
    groups, trials = (cls, *training.GROUPS), {}
    fields = {name: field for group in groups[:3] for name, field in declared(group).items()}
    for variant in variants(search, fields):
        if fixed := variant.keys() & settings.keys():
            raise InputError(f"{fixed.pop()} is both given and varied. Keep one.")
        typed = {key: value for each in divide(variant, *groups) for key, value in given(each).items()}
        for seed in search.seeds:
            trials[_name(typed | {"seed": seed})] = settings | typed | {"seed": seed}
    return trials


def _name(variant: dict[str, Any]) -> str:
    """Where it can't show the values whole, a checksum keeps it apart from the others."""

    def word(value: Any) -> str:
        if isinstance(value, tuple):
            return "x".join(map(word, value))
        return str(value) if isinstance(value, int | float) else names.name_of(value)

    whole = ",".join(f"{name}={word(value)}" for name, value in variant.items())
    name = re.sub(r"[^\w.,=+-]+", "-", whole, flags=re.ASCII)[:150]
    return name if name == whole else f"{name}-{zlib.crc32(whole.encode(errors='replace')):08x}"


def _train(algorithm: Any, settings: dict[str, Any]) -> None:
    try:
        training.train(algorithm, **settings)
    except (InputError, RunError) as error:
        sys.exit(f"callboard: {error}")


def _conclude(folder: Path, trials: list[str], stopped: list[str], failed: list[str], seeds: int) -> Sweep:
    runs = [histories.read(folder / name) for name in trials if run_folder.is_run(folder / name)]
    runs = [dataclasses.replace(r, state="stopped") if r.folder.name in stopped else r for r in runs]
    if not any(run.state == "finished" for run in runs):
        raise RunError(f"No trial has finished. Their logs are in {folder / LOGS}.")

    def standing(group: Group) -> tuple[float, float]:
        return sum(run.state == "finished" for run in group.runs) / seeds, group.mean

    ranking = sorted(histories.grouped(runs), key=standing, reverse=True)
    with run_folder.replacing(folder / run_folder.CONFIG) as partial:
        partial.write_bytes((ranking[0].runs[0].folder / run_folder.CONFIG).read_bytes())
    report(*(run.folder for run in runs), out=folder / REPORT)
    return Sweep(folder, ranking, failed)


def _stopped(folder: Path) -> list[str]:
    record = folder / run_folder.SWEEP
    with readable(folder):
        return list(json.loads(record.read_bytes())["stopped"]) if record.exists() else []


def _write(folder: Path, stopped: list[str]) -> None:
    with run_folder.replacing(folder / run_folder.SWEEP) as partial:
        partial.write_text(json.dumps({"stopped": stopped}))


def _refuse_used(folder: Path) -> None:
    if not (folder / run_folder.SWEEP).exists():
        raise InputError(f"{folder} is not empty, and holds no sweep. Choose another --out.")
