"""`callboard check`: is this environment ready for a run, and how large a one?"""

import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Any

from callboard import config
from callboard.actors import checkup, sources
from callboard.actors.actor import Actor, Arrival
from callboard.core.errors import InputError
from callboard.core.experiment import Experiment, Task
from callboard.core.messages import Weights
from callboard.core.networks import threads
from callboard.core.specs import RolloutSpec
from callboard.learner.ppo import PPO
from callboard.replay.rollout import join
from callboard.runtime import planning

SECONDS = 0.5  # For each of the two timings.


@dataclass(frozen=True)
class Checkup:
    spaces: str
    action_mask: str  # Where it was found, if anywhere.
    algorithms: list[str]
    breaches: list[str]  # Of Gymnasium's contract.
    repeats: bool
    rebuilds: bool | None
    episodes_end: bool
    steps_per_second: float | None = None  # Of one actor, with PPO's default network, if it can train.
    actors: int | None = None  # That keep PPO's learner busy, uncompiled on one core of this machine.

    @property
    def can_train(self) -> bool:
        return not set(self.breaches) - {checkup.OUT_OF_BOUNDS}

    def __str__(self) -> str:
        rows = {
            "Spaces": self.spaces,
            "Action mask": f"in the {self.action_mask}" if self.action_mask else "none",
            "Algorithms": ", ".join(self.algorithms),
            "Episodes": "end"
            if self.episodes_end
            else "none ended in the trial, and reinforce needs them to",
            "Gymnasium's contract": f"broken: {'; '.join(self.breaches)}" if self.breaches else "kept",
            "Repeats under a seed": "yes"
            if self.repeats
            else "no: draw all random numbers from self.np_random",
            "Rebuilds after a fault": {
                True: "yes",
                False: "no: an episode depends on more than np_random and its actions",
                None: "not tried, since it has only a vector form",
            }[self.rebuilds],
        }
        if self.steps_per_second:
            rows["Steps a second"] = f"{self.steps_per_second:,.0f} on one actor"
            rows["Actors it keeps busy"] = (
                f"{self.actors} for PPO's defaults with an uncompiled learner on one core, and several times "
                "that with a compiled one"
            )
        return "\n".join(f"{name:<24}{value}" for name, value in rows.items())


@threads(1)
def check(env: Any, **settings: Any) -> Checkup:
    """Every flag of `callboard check` is a keyword."""
    source = sources.find(sources.Environment(env=env, **settings))
    plan = planning.plan(PPO(rollout_steps=1), source, Experiment(compile=False))
    findings, spaces = checkup.examine(source), plan.task.spaces
    algorithms = [name for name in config.ALGORITHMS if _fits(name, plan)]
    found = Checkup(
        str(spaces),
        spaces.mask,
        algorithms,
        findings.breaches,
        findings.repeats,
        findings.rebuilds,
        findings.episodes_end,
    )
    if not found.can_train:
        return found
    acting, learning = _rates(source, plan.task, findings)
    return dataclasses.replace(found, steps_per_second=acting, actors=math.ceil(learning / acting))


def _fits(name: str, plan: planning.Plan) -> bool:
    try:
        config.algorithm_class(name)().policy(plan.task)
    except InputError:
        return False
    return True


def _rates(source: sources.Source, task: Task, findings: checkup.Findings) -> tuple[float, float]:
    """The steps a second of one actor and of the learner, on as many environments as there is time for."""
    envs = max(int(min(SECONDS / max(findings.build_seconds, findings.step_seconds), task.tile)), 1)
    steps = max(min(int(SECONDS / (findings.step_seconds * envs)), 32), 1)
    ppo = PPO(rollout_steps=max(steps, 128 // envs), epochs=1)
    task = dataclasses.replace(task, envs=envs, tile=envs)
    learner = ppo.learner(task, "cpu")
    actor, weights = Actor(source, task, ppo.policy(task), RolloutSpec(steps)), Weights(0, learner.weights())
    actor.host([Arrival(lane) for lane in task.lanes()])
    try:
        start = time.perf_counter()
        segment = join(actor.collect(task.lanes(), weights)[0])
        acting = segment.valid.sum() / (time.perf_counter() - start)
    finally:
        actor.close()
    start = time.perf_counter()
    rows = learner.update(segment).updates * learner.size
    return float(acting), rows / (time.perf_counter() - start) / PPO().epochs
