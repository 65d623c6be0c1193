"""One training run, from its plan to a finished run folder."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callboard.core import machine, policy_file, wire
from callboard.core.errors import StopRun
from callboard.core.messages import Weights
from callboard.core.networks import one_thread
from callboard.core.policy import Policy
from callboard.replay import sizes
from callboard.runtime import run_folder, seating
from callboard.runtime.display import Display
from callboard.runtime.examiner import Examiner
from callboard.runtime.metrics import Metrics
from callboard.runtime.placement import Cluster, Placement
from callboard.runtime.planning import Plan
from callboard.runtime.signals import orderly_ending
from callboard.runtime.team import Standing, Team

REPORT_SECONDS = 1.0
Callback = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class Run:
    """A finished run. `summary` is the content of its `summary.json`."""

    folder: Path
    policy: Policy
    summary: dict[str, Any]


def train(
    plan: Plan, where: Cluster, placement: Placement, callback: Callback | None, metrics: Metrics
) -> Run:
    task, unit = plan.task, "updates" if plan.task.demonstrations else "steps"
    display, subject = (
        Display(task.steps, unit, where.quiet),
        plan.config.get("env") or plan.config["dataset"],
    )
    with orderly_ending() as ending, contextlib.ExitStack() as stack:
        folder = stack.enter_context(run_folder.reserve(placement.out, f"{plan.algorithm.name}-{subject}"))
        if placement.metrics_port:
            stack.enter_context(metrics.served(placement.metrics_host, placement.metrics_port))

        def announce() -> None:
            display.say(
                f"Starting {plan.algorithm.name} on {subject} for {task.steps:,} {unit}, in {folder.path}"
            )

        @one_thread()
        def fill_the_compile_cache(device: str) -> None:
            if device == "cpu":
                plan.algorithm.learner(task, device)

        def save(name: str, weights: wire.Frame) -> Policy:
            policy = plan.policy(wire.decode(weights, Weights).arrays)
            folder.write(name, policy_file.to_bytes(policy))
            return policy

        def report(standing: Standing) -> dict[str, float]:
            folder.append_metrics(line := metrics.report(standing, examiner.metrics()))
            display.show(line)
            return dict(line)

        seats = stack.enter_context(
            seating.seats(where, _needs(plan, placement), announce, fill_the_compile_cache)
        )
        team = Team(seats, plan)
        examiners = seats.actors if task.demonstrations else int(bool(plan.eval_every))
        examiner = Examiner(seats.host, plan, examiners, lambda weights: save(run_folder.BEST, weights))
        stack.callback(team.close)
        team.start()
        inexact = _describe(display, plan, where, seats, team)

        rounds, status = team.rounds(), "failed"
        standing = next(rounds)
        folder.begin(plan.config | {"compile": team.compilation.compiled})
        metrics.report(standing, {})
        try:
            for standing in rounds:
                metrics.record(standing)
                examiner.see(standing)
                is_edge = not metrics.latest[unit] or standing.progress >= task.steps
                if is_edge or metrics.seconds - metrics.latest["seconds"] >= REPORT_SECONDS:
                    line = report(standing)
                    if callback:
                        callback(line)
            status = "finished"
        except StopRun:
            status = "stopped"
        finally:  # However the run ends, the weights of its last whole round are kept.
            ending.shield()
            policy = save(run_folder.POLICY, standing.weights)
            summary = {
                "status": "interrupted" if ending.signal and status != "finished" else status,
                "steps": standing.steps,
                "updates": standing.updates,
                "seconds": metrics.seconds,
                "weights_sha256": policy.sha256,
                "last_evaluation": examiner.last,
                "best_evaluation": examiner.best,
                "exact": not inexact,
                "inexact_because": inexact,
                "compiled": team.compilation.compiled,
                "device": seats.device,
                "actors": 0 if where.actors == 0 else seats.actors,
                "versions": machine.versions()
                | ({} if where.actors == 0 else {"ray": importlib.metadata.version("ray")}),
            }
            folder.finish(summary)
            if getattr(standing, unit) > metrics.latest[unit]:
                report(standing)
            display.close()
            if status not in ("finished", "stopped"):
                display.warn(f"Saved the policy after {getattr(standing, unit):,} {unit} in {folder.path}")
    return Run(folder.path, policy, summary)


def _needs(plan: Plan, placement: Placement) -> seating.Needs:
    """With a dataset, the actors are there to evaluate. Otherwise one more process does that."""
    task, spec, is_examined = plan.task, plan.algorithm.buffer(plan.task), bool(plan.eval_every)
    return seating.Needs(
        lanes=plan.evaluation.episodes * is_examined if task.demonstrations else len(task.lanes()),
        source=plan.source,
        users_code=(plan.algorithm, task.encoder),
        others=1 + spec.shards + (is_examined and not task.demonstrations),
        device=placement.device,
        shards=spec.shards,
        shard_bytes=sizes.shard_bytes(spec, task),
        is_held_here=bool(task.demonstrations),
    )


def _describe(display: Display, plan: Plan, where: Cluster, seats: seating.Seats, team: Team) -> list[str]:
    """Say how the run is laid out. Gives the reasons, if any, why another run may reach other weights."""
    task, lanes, cpus = plan.task, len(plan.task.lanes()), seats.host.cpus()
    learner = f"{'compiled' if team.compilation.compiled else 'eager'} learner on {seats.device}"
    if task.demonstrations:
        display.say(f"{task.demonstrations:,} demonstrations, {learner}")
    else:
        place = (
            "in this process" if where.actors == 0 else f"on {seats.actors} actor{'s' * (seats.actors > 1)}"
        )
        usable = "" if where.actors == 0 else f"; the run can use {min(lanes + 1, cpus)} of {cpus} CPUs"
        display.say(f"{task.envs} environments in {lanes} lane{'s' * (lanes > 1)} {place}, {learner}{usable}")
        if (where.actors or 0) > lanes:
            remedy = "Raise --envs, or lower --tile," if task.native else "Raise --envs"
            display.warn(f"An actor needs a lane of its own. {remedy} to use {where.actors} actors.")
    if task.horizon < task.steps:
        display.say(f"Schedules end at {task.horizon:,}, the run's horizon.")
    if team.compilation.obstacle:
        display.warn(f"Training uncompiled, because {team.compilation.obstacle}")
    checks = {
        "the environment does not repeat under a seed": plan.repeats or task.demonstrations,
        "the actors differ in processor or library versions": team.actors_alike,
    }
    inexact = [reason for reason, passed in checks.items() if not passed]
    if inexact:
        display.warn(f"This run is not exactly repeatable, because {' and '.join(inexact)}.")
    return inexact
