"""Evaluate the broadcast weights beside training, in processes of their own, and keep the best policy."""

import dataclasses
from collections.abc import Callable
from typing import Any

from callboard.actors import evaluation
from callboard.core import wire
from callboard.core.experiment import shares
from callboard.runtime.hosts import Host, Pending, results
from callboard.runtime.planning import Plan
from callboard.runtime.processes import PlayingActor
from callboard.runtime.team import Standing


class Examiner:
    """One evaluation runs at a time, and none is skipped, so which policy is best never depends on timing."""

    def __init__(self, host: Host, plan: Plan, actors: int, keep: Callable[[wire.Frame], object]) -> None:
        """`keep` is given the weights of each new best evaluation."""
        self.plan, self.keep, self.examined = plan, keep, 0
        self.actors = [
            host.start(PlayingActor, cpus=int(bool(plan.task.demonstrations))) for _ in range(actors)
        ]
        spec = plan.algorithm.policy(plan.task)
        self.starting = [
            actor.call("start", plan.source, spec, plan.task.native, plan.evaluation) for actor in self.actors
        ]
        self.running: tuple[Standing, list[Pending]] | None = None
        self.last: dict[str, Any] | None = None
        self.best: dict[str, Any] | None = None

    def see(self, standing: Standing) -> None:
        if not self.actors:
            return
        every, is_last = self.plan.eval_every, standing.progress >= self.plan.task.steps
        is_due = is_last or standing.progress // every > self.examined // every
        calls = zip(self.actors, self.running[1] if self.running else [], strict=False)
        if self.running and (is_due or all(actor.has_ended(call) for actor, call in calls)):
            self._finish(*self.running)
        if is_due:
            self.examined = standing.progress
            lanes = results(self.actors, self.starting)[0]
            portions = zip(self.actors, shares(lanes, len(self.actors)), strict=True)
            self.running = (
                standing,
                [actor.call("outcomes", standing.weights, some) for actor, some in portions],
            )
            if is_last:
                self._finish(*self.running)

    def metrics(self) -> dict[str, float]:
        if self.last is None or self.best is None:
            return {}
        normalised = {name: self.last[name] for name in ("normalised_score",) if name in self.last}
        return {
            "eval_return": self.last["mean_return"],
            "best_eval_return": self.best["mean_return"],
            **normalised,
        }

    def _finish(self, standing: Standing, calls: list[Pending]) -> None:
        self.running = None
        score = evaluation.score([each for some in results(self.actors, calls) for each in some])
        self.last = {"steps": standing.steps, "updates": standing.updates, **dataclasses.asdict(score)}
        if self.plan.reference_scores:
            low, high = self.plan.reference_scores
            self.last["normalised_score"] = 100 * (score.mean_return - low) / (high - low)
        if self.best is None or score.mean_return >= self.best["mean_return"]:
            self.best = self.last
            self.keep(standing.weights)
