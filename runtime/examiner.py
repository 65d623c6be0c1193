"""Evaluate the broadcast weights beside training, in processes of their own, and keep the best policy."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

from callboard.actors import evaluation
from callboard.core import wire
from callboard.core.errors import Lost, RunError
from callboard.core.experiment import shares
from callboard.runtime.actor_process import PlayingActor
from callboard.runtime.hosts import Pending, Process, Seat, results
from callboard.runtime.stage import REPEATS, Stage
from callboard.runtime.team import Standing


class Examiner:
    """One evaluation runs at a time, and none is skipped, so which policy is best never depends on timing."""

    examined: int  # The progress at which the last one fell due.
    due: deque[tuple[int, int, wire.Frame]]  # Steps, updates and weights. The first may be running.
    last: dict[str, Any] | None
    best: dict[str, Any] | None

    def __init__(self, stage: Stage, keep: Callable[[wire.Frame], object]) -> None:
        """`keep` is given the weights of each new best evaluation."""
        self.stage, self.plan, self.keep = stage, stage.plan, keep
        self.actors: list[Process] = []
        self.restore(None)

    def start(self, has_seats: bool = True) -> None:
        """With a dataset it gets the actors' seats. Otherwise, or after a loss, it squeezes in anywhere."""
        plan, host, is_offline = self.plan, self.stage.seats.host, bool(self.plan.task.demonstrations)
        host.end(self.actors)
        seat = Seat("an evaluating actor", cpus=int(is_offline and has_seats), on=self.stage.where.actors_on)
        count = self.stage.seats.actors if is_offline else int(bool(plan.eval_every))
        self.actors = [host.start(PlayingActor, seat) for _ in range(count)]
        spec = plan.algorithm.policy(plan.task)
        self.starting = [
            actor.call("start", plan.source, spec, plan.task.native, plan.evaluation) for actor in self.actors
        ]
        self.running: list[Pending] = []

    def see(self, standing: Standing) -> None:
        every, is_last = self.plan.eval_every, standing.progress >= self.plan.task.steps
        if every and (is_last or standing.progress // every > self.examined // every):
            self.examined = standing.progress
            self.due.append((standing.steps, standing.updates, standing.weights))

    def work(self, *, to_the_end: bool) -> None:
        """Otherwise it waits only while more than one evaluation is due."""
        while self.due:
            try:
                self.running = self.running or self._begin(self.due[0][2])
                calls = zip(self.actors, self.running, strict=True)
                if not (
                    to_the_end or len(self.due) > 1 or all(actor.has_ended(call) for actor, call in calls)
                ):
                    return
                with self.stage.ending.allowed():
                    outcomes = results(self.actors, self.running)
            except Lost as loss:
                self.losses += 1
                self.stage.health.restarts["actors"] += 1
                if self.losses > REPEATS:
                    raise RunError(f"Lost {loss}. That is {self.losses} times in one evaluation.") from None
                self.stage.display.warn(f"Lost {loss}. Redoing its evaluation.")
                self.start(has_seats=False)
            else:
                self._finish(evaluation.score([each for some in outcomes for each in some]))

    def metrics(self) -> dict[str, float]:
        if self.last is None or self.best is None:
            return {}
        normalised = {name: self.last[name] for name in ("normalised_score",) if name in self.last}
        return {
            "eval_return": self.last["mean_return"],
            "best_eval_return": self.best["mean_return"],
            **normalised,
        }

    def save(self) -> tuple[Any, ...]:
        return self.examined, list(self.due), self.last, self.best, self.best_weights

    def restore(self, saved: tuple[Any, ...] | None) -> None:
        self.examined, due, self.last, self.best, self.best_weights = saved or (0, [], None, None, None)
        self.due, self.running, self.losses = deque(due), [], 0
        if self.best_weights is not None:
            self.keep(self.best_weights)

    def _begin(self, weights: wire.Frame) -> list[Pending]:
        with self.stage.ending.allowed():
            lanes = results(self.actors, self.starting)[0]
        portions = zip(self.actors, shares(lanes, len(self.actors)), strict=True)
        return [actor.call("outcomes", weights, some) for actor, some in portions]

    def _finish(self, score: evaluation.Score) -> None:
        (steps, updates, weights), self.running, self.losses = self.due.popleft(), [], 0
        self.last = {"steps": steps, "updates": updates, **dataclasses.asdict(score)}
        if self.plan.reference_scores:
            low, high = self.plan.reference_scores
            self.last["normalised_score"] = 100 * (score.mean_return - low) / (high - low)
        if self.best is None or score.mean_return >= self.best["mean_return"]:
            self.best, self.best_weights = self.last, weights
            self.keep(weights)
