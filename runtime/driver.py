"""One training run, from its plan to a finished run folder, through any loss of its learner or buffer."""

import contextlib
import dataclasses
import importlib.metadata
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callboard.core import machine, policy_file, wire
from callboard.core.errors import LaneFault, Lost, RunError, StopRun
from callboard.core.messages import Weights
from callboard.core.networks import threads
from callboard.core.policy import Policy
from callboard.replay import sizes
from callboard.runtime import resuming, run_folder, seating
from callboard.runtime.checkpoints import Checkpoint, Checkpoints
from callboard.runtime.display import Display
from callboard.runtime.endpoint import Endpoint
from callboard.runtime.examiner import Examiner
from callboard.runtime.health import Health
from callboard.runtime.learner_process import Started
from callboard.runtime.metrics import Metrics
from callboard.runtime.monitor import Monitor
from callboard.runtime.placement import Cluster, Placement, Recovery
from callboard.runtime.planning import Plan
from callboard.runtime.signals import orderly_ending
from callboard.runtime.stage import REPEATS, Stage
from callboard.runtime.team import Standing, Team

REPORT_SECONDS, DEAD_NODE_SECONDS = 1.0, 120
Callback = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class Run:
    """A finished run. `summary` is the content of its `summary.json`."""

    folder: Path
    policy: Policy
    summary: dict[str, Any]


def train(
    plan: Plan,
    where: Cluster,
    placement: Placement,
    recovery: Recovery,
    callback: Callback | None,
) -> Run:
    task, unit = plan.task, plan.task.unit
    display, label = Display(task.steps, unit, where.quiet), f"{plan.algorithm.name}-{plan.subject}"
    with orderly_ending() as ending, contextlib.ExitStack() as stack:
        folder = stack.enter_context(run_folder.reserve(placement.out, label, recovery.resume))
        store = Checkpoints(folder.path / run_folder.CHECKPOINTS, display.warn)
        checkpoint = resuming.last_checkpoint(plan, store)
        if done := resuming.finished(plan, folder.path):
            display.say(f"The run in {folder.path} has its {task.steps:,} {unit} already.")
            return Run(folder.path, *done)
        metrics = Metrics(plan, health := Health(checkpoint_interval=recovery.checkpoint_seconds))
        if placement.metrics_port:
            endpoint = Endpoint(metrics, folder.path.resolve().name)
            stack.enter_context(endpoint.served(placement.metrics_host, placement.metrics_port))
        if placement.tensorboard:
            from callboard.runtime.events import Events

            events = Events(folder.path / run_folder.TENSORBOARD, unit, plan.algorithm.metrics)
            folder.events = stack.enter_context(contextlib.closing(events))

        def announce() -> None:
            verb = "Resuming" if checkpoint else "Starting"
            display.say(
                f"{verb} {plan.algorithm.name} on {plan.subject} for {task.steps:,} {unit}, in {folder.path}"
            )

        @threads(1)
        def fill_the_compile_cache(has_gpu: bool) -> None:
            if not has_gpu:
                plan.algorithm.learner(task, "cpu")

        needs = _needs(plan, placement)
        seats = stack.enter_context(
            seating.seats(where, needs, display.warn, announce, fill_the_compile_cache)
        )
        stage = Stage(plan, where, placement, recovery, seats, display, ending, health)
        health.signs = seats.host.signs
        driver = Driver(stage, folder, store, metrics, callback)
        with driver.monitor.running():
            return driver.run(checkpoint)


def _needs(plan: Plan, placement: Placement) -> seating.Needs:
    """With a dataset, the actors are there to evaluate. Otherwise one more process does that."""
    task, spec, is_examined = plan.task, plan.algorithm.buffer(plan.task), bool(plan.eval_every)
    return seating.Needs(
        lanes=plan.evaluation.episodes * is_examined if task.demonstrations else task.most_lanes(),
        source=plan.source,
        users_code=(plan.algorithm, task.encoder),
        others=1 + spec.shards + (is_examined and not task.demonstrations),
        placement=placement,
        shards=spec.shards,
        shard_bytes=sizes.shard_bytes(spec, task),
        is_held_here=bool(task.demonstrations),
    )


class Driver:
    """A loss that the team can't make good is met like a resume: a new team starts from a checkpoint."""

    def __init__(
        self,
        stage: Stage,
        folder: run_folder.RunFolder,
        store: Checkpoints,
        metrics: Metrics,
        callback: Callback | None,
    ) -> None:
        self.stage = stage
        self.folder = folder
        self.store = store
        self.metrics = metrics
        self.callback = callback
        self.plan, self.display, self.unit = stage.plan, stage.display, stage.display.unit
        self.examiner = Examiner(stage, lambda weights: self._save(run_folder.BEST, weights))
        self.standing: Standing | None = None
        self.monitor = Monitor(stage, metrics, folder)
        self.interval = stage.recovery.checkpoint_seconds or math.inf  # Until the next checkpoint.
        self.last_actors = 0
        self.furthest = self.losses = 0  # The most rounds ever, and the losses since they were reached.

    def run(self, checkpoint: Checkpoint | None) -> Run:
        status = "failed"
        try:
            self._restore(checkpoint, is_resume=True)
            while True:
                team, began = Team(self.stage), time.monotonic()
                try:
                    self._lead(team, checkpoint)
                    break
                except Lost as loss:
                    checkpoint = self._go_back(team, loss, time.monotonic() - began)
                finally:
                    team.close()
            self.stage.review()
            status = "finished"
        except StopRun:
            status = "stopped"
        finally:  # However the run ends, the weights of its last whole round are kept.
            self.stage.ending.shield()
            if self.standing:
                run = self._finish(self.standing, status)
        return run

    def _lead(self, team: Team, checkpoint: Checkpoint | None) -> None:
        started = team.start(
            checkpoint,
            self.store,
            lambda: self.examiner.start(has_seats=not self.stage.health.restarts.total()),
        )
        self._begin(started, team.standing, checkpoint)
        self.saved, due = team.standing.rounds, time.monotonic() + self.interval
        with self.stage.ending.deferred():
            try:
                for standing in team.rounds():
                    self._see(standing)
                    if time.monotonic() >= due and standing.progress < self.plan.task.steps:
                        self._checkpoint_or_warn(team)
                        self.interval = self.stage.recovery.checkpoint_seconds
                        due = time.monotonic() + self.interval
                self.examiner.work(to_the_end=True)
            except Lost:
                raise
            except BaseException:
                if team.is_steady:
                    with contextlib.suppress(Lost, LaneFault):
                        self._checkpoint_or_warn(team, is_ending=True)
                raise
            self._checkpoint(team, is_ending=True)

    def _begin(self, started: Started, standing: Standing, checkpoint: Checkpoint | None) -> None:
        plan, is_first = self.plan, self.standing is None
        self.standing, self.started, self.stage.health.last_round = standing, started, time.monotonic()
        plan.task = dataclasses.replace(plan.task, threads=started.compilation.threads)  # For later learners.
        config = plan.config | {"compile": started.compilation.compiled, "threads": plan.task.threads}
        metrics_bytes = checkpoint.state["metrics_bytes"] if checkpoint else 0
        self.folder.begin(config, metrics_bytes, getattr(standing, self.unit))
        if plan.earlier and not (self.folder.path / run_folder.INITIAL).exists():
            self.folder.write(run_folder.INITIAL, policy_file.to_bytes(plan.earlier))
        self.metrics.report(standing, self.examiner.metrics())
        if is_first:
            self.stage.describe(started, standing.progress)
        self.stage.begin(started)

    def _see(self, standing: Standing, is_ending: bool = False) -> None:
        metrics, is_last = self.metrics, standing.progress >= self.plan.task.steps
        assert self.standing
        before, self.standing = self.standing, standing
        if standing.rounds > self.furthest:
            self.furthest, self.losses = standing.rounds, 0
        metrics.record(standing, before)
        self.last_actors = self.stage.health.actors
        self.examiner.see(standing)
        if is_ending:
            return
        self.examiner.work(to_the_end=is_last)
        if (
            is_last
            or not metrics.latest[self.unit]
            or metrics.seconds - metrics.latest["seconds"] >= REPORT_SECONDS
        ):
            line = self._report(standing)
            if self.callback:
                with self.stage.ending.allowed():
                    self.callback(line)

    def _report(self, standing: Standing) -> dict[str, float]:
        self.folder.append_metrics(line := self.metrics.report(standing, self.examiner.metrics()))
        self.display.show(line)
        return dict(line)

    def _checkpoint(self, team: Team, is_ending: bool) -> None:
        for standing in team.catch_up():
            self._see(standing, is_ending)
        if is_ending and getattr(team.standing, self.unit) > self.metrics.latest[self.unit]:
            self._report(team.standing)
        if team.standing.rounds > self.saved:
            start = time.monotonic()
            beside = {
                "plan": resuming.identity(self.plan),
                "stage": self.stage.save(),
                "examiner": self.examiner.save(),
                "metrics": self.metrics.save(),
                "metrics_bytes": self.folder.sync_metrics(),
            }
            try:
                team.checkpoint(self.store, beside)
            finally:
                self.store.prune()
            self._save(run_folder.POLICY, team.standing.weights)
            self.saved, health = team.standing.rounds, self.stage.health
            health.last_checkpoint, health.checkpoint_duration = time.monotonic(), time.monotonic() - start

    def _checkpoint_or_warn(self, team: Team, is_ending: bool = False) -> None:
        try:
            self._checkpoint(team, is_ending)
        except run_folder.CannotWrite as error:
            self.display.warn(f"{error} There is no new checkpoint, and the earlier ones are intact.")

    def _go_back(self, team: Team, loss: Lost, lifetime: float) -> Checkpoint | None:
        """Where losses come quickly, the next checkpoint comes sooner, so that the run still gets on."""
        is_learner = any(loss.process == each.number for each in team.services[:1])
        self.stage.health.restarts["learner" if is_learner else "buffers"] += 1
        team.close()
        # Ray keeps offering a dead node for up to a minute, and what it sends there never starts.
        self.losses += team.is_seated or time.monotonic() - self.stage.health.last_round > DEAD_NODE_SECONDS
        if self.losses > REPEATS:
            raise RunError(
                f"Lost {loss}. That is {self.losses} losses without getting past round {self.furthest}."
            ) from None
        checkpoint = self.store.newest()
        rounds = checkpoint.state["team"]["standing"][0] if checkpoint else 0
        redone = max(self.standing.rounds - rounds, 0) if self.standing else 0
        back_to = f"the checkpoint of round {rounds:,}" if checkpoint else "the start"
        self.display.warn(
            f"Lost {loss}. Going back to {back_to}, and redoing {redone:,} round{'s' * (redone != 1)}."
        )
        if self.interval < math.inf:
            self.interval = min(self.interval, lifetime / 2)
        self._restore(checkpoint)
        time.sleep(1)  # For Ray to count the old team's resources as free.
        return checkpoint

    def _restore(self, checkpoint: Checkpoint | None, is_resume: bool = False) -> None:
        state = checkpoint.state if checkpoint else {}
        self.stage.restore(state.get("stage"))
        self.examiner.restore(state.get("examiner"))
        self.metrics.restore(state.get("metrics"), is_resume)

    def _save(self, name: str, weights: wire.Frame) -> Policy:
        policy = self.plan.policy(wire.decode(weights, Weights).arrays)
        self.folder.write(name, policy_file.to_bytes(policy))
        return policy

    def _finish(self, standing: Standing, status: str) -> Run:
        stage, unit, policy = self.stage, self.unit, self._save(run_folder.POLICY, standing.weights)
        has_ray, actors = stage.where.actors != 0, stage.most_actors or stage.seats.actors
        summary = {
            "status": "interrupted" if stage.ending.signal and status != "finished" else status,
            "steps": standing.steps,
            "updates": standing.updates,
            "seconds": self.metrics.seconds,
            "weights_sha256": policy.sha256,
            "last_evaluation": self.examiner.last,
            "best_evaluation": self.examiner.best,
            "exact": not stage.health.inexact,
            "inexact_because": stage.health.inexact,
            "compiled": self.started.compilation.compiled,
            "precision": self.started.compilation.precision,
            "threads": self.started.compilation.threads,
            "device": self.started.device,
            "actors": actors * has_ray,
            **self.monitor.limit(self.last_actors or actors)._asdict(),
            "versions": machine.versions() | ({"ray": importlib.metadata.version("ray")} if has_ray else {}),
        }
        self.folder.finish(summary)
        if getattr(standing, unit) > self.metrics.latest[unit]:
            self._report(standing)
        self.display.close()
        if status not in ("finished", "stopped"):
            self.display.warn(
                f"Saved the policy after {getattr(standing, unit):,} {unit} in {self.folder.path}"
            )
        return Run(self.folder.path, policy, summary)
