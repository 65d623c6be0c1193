"""One training run, from resolved settings to a finished run folder."""

import contextlib
import dataclasses
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callboard.actors.sources import Source
from callboard.actors.survey import survey
from callboard.core import machine, wire
from callboard.core.experiment import Experiment, Task
from callboard.core.interfaces import Algorithm
from callboard.core.messages import Weights
from callboard.core.policy import Policy
from callboard.runtime import planning, run_folder
from callboard.runtime.display import Display
from callboard.runtime.metrics import Metrics
from callboard.runtime.placement import Placement
from callboard.runtime.signals import orderly_ending
from callboard.runtime.team import Standing, Team

REPORT_SECONDS = 1.0


@dataclass(frozen=True)
class Run:
    """A finished run. `summary` is the content of its `summary.json`."""

    folder: Path
    policy: Policy
    summary: dict[str, Any]


def train(algorithm: Algorithm, source: Source, experiment: Experiment, placement: Placement) -> Run:
    metrics, display = Metrics(algorithm.metrics), Display(experiment.steps, placement.quiet)
    surveyed = survey(source, experiment.native)
    task = planning.make_task(experiment, algorithm, surveyed)
    with orderly_ending() as ending, contextlib.ExitStack() as stack:
        folder = stack.enter_context(run_folder.reserve(placement.out, f"{algorithm.name}-{source.name}"))
        if placement.metrics_port:
            stack.enter_context(metrics.served(placement.metrics_host, placement.metrics_port))
        opening = f"Starting {algorithm.name} on {source.name} for {task.steps:,} steps, in {folder.path}"
        seats = stack.enter_context(planning.seats(placement, algorithm, task, lambda: display.say(opening)))
        team = Team(seats.host, algorithm, source, task, seats.actors, seats.device)
        inexact = _announce(display, placement, task, seats, team, surveyed.repeats)

        def report(standing: Standing) -> None:
            folder.append_metrics(metrics.report(standing))
            display.show(metrics.latest)

        rounds, status = team.rounds(), "failed"
        standing = next(rounds)
        folder.begin(_config(algorithm, source, task, team))
        metrics.report(standing)
        try:
            for standing in rounds:
                metrics.record(standing)
                is_edge = not metrics.latest["steps"] or standing.steps >= task.steps
                if is_edge or metrics.seconds - metrics.latest["seconds"] >= REPORT_SECONDS:
                    report(standing)
            status = "finished"
            team.close_environments()
        finally:  # However the run ends, the weights of its last whole round are kept.
            ending.shield()
            policy = Policy(
                algorithm.policy(task),
                wire.decode(standing.weights, Weights).arrays,
                source.name,
                task.native,
            )
            summary = {
                "status": "interrupted" if ending.signal and status != "finished" else status,
                "steps": standing.steps,
                "updates": standing.updates,
                "seconds": metrics.seconds,
                "weights_sha256": policy.sha256,
                "exact": not inexact,
                "inexact_because": inexact,
                "compiled": team.compilation.compiled,
                "device": seats.device,
                "actors": 0 if placement.actors == 0 else seats.actors,
                "versions": machine.versions()
                | ({} if placement.actors == 0 else {"ray": importlib.metadata.version("ray")}),
            }
            folder.finish(policy.to_bytes(), summary)
            if standing.steps > metrics.latest["steps"]:
                report(standing)
            display.close()
            if status != "finished":
                display.warn(f"Saved the policy after {standing.steps:,} steps in {folder.path}")
    return Run(folder.path, policy, summary)


def _announce(
    display: Display, placement: Placement, task: Task, seats: planning.Seats, team: Team, repeats: bool
) -> list[str]:
    """Say how the run is laid out. Gives the reasons, if any, why another run may reach other weights."""
    lanes, cpus = len(task.lanes()), seats.host.cpus()
    where = (
        "in this process" if placement.actors == 0 else f"on {seats.actors} actor{'s' * (seats.actors > 1)}"
    )
    usable = "" if placement.actors == 0 else f"; the run can use {min(lanes + 1, cpus)} of {cpus} CPUs"
    display.say(
        f"{task.envs} environments in {lanes} lane{'s' * (lanes > 1)} {where}, "
        f"{'compiled' if team.compilation.compiled else 'eager'} learner on {seats.device}{usable}"
    )
    if (placement.actors or 0) > lanes:
        remedy = "Raise --envs, or lower --tile," if task.native else "Raise --envs"
        display.warn(f"An actor needs a lane of its own. {remedy} to use {placement.actors} actors.")
    if task.horizon < task.steps:
        display.say(f"Schedules end at step {task.horizon:,}, the run's horizon.")
    if team.compilation.obstacle:
        display.warn(f"Training uncompiled, because {team.compilation.obstacle}")
    checks = {
        "the environment does not repeat under a seed": repeats,
        "the actors differ in processor or library versions": team.actors_alike,
    }
    inexact = [reason for reason, passed in checks.items() if not passed]
    if inexact:
        display.warn(f"This run is not exactly repeatable, because {' and '.join(inexact)}.")
    return inexact


def _config(algorithm: Any, source: Source, task: Task, team: Team) -> dict[str, Any]:
    resolved = vars(task) | {"env": source.name, "compile": team.compilation.compiled}
    shared = {field.name: resolved[field.name] for field in dataclasses.fields(Experiment)}
    own = {name: value for name, value in dataclasses.asdict(algorithm).items() if value is not None}
    return {"algorithm": algorithm.name, **shared, **own}
