"""Why a run is slow or stuck, and whether more nodes would help."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from callboard.core.experiment import Task
from callboard.runtime.catalogue import ROLES
from callboard.runtime.hosts import Sign

STUCK_SECONDS, STUCK_STEPS = 5, 10  # A step is stuck once it has taken this long, and this many usual ones.
BUSY = 0.7  # Of its time. A role that works less than this is not the limit.


class Diagnosis(NamedTuple):
    bottleneck: str | None  # None until there is something to go by.
    advice: str
    more_cpus: int = 0  # That would make the run faster.


def stuck(signs: Mapping[int, Sign], done: Mapping[str, float]) -> Diagnosis | None:
    usual = done["actors_work_seconds"] / max(done["steps"], 1)
    worst = max(signs.values(), key=lambda sign: sign.stalled_seconds, default=None)
    if worst is None or worst.stalled_seconds < max(STUCK_SECONDS, STUCK_STEPS * usual):
        return None
    return Diagnosis(
        "environment",
        f"A lane on {worst.node} has been {worst.where} for {worst.stalled_seconds:,.0f} s. "
        "More nodes won't help. See --step-timeout, and --on-env-error restart to go on after it.",
    )


def slow(done: Mapping[str, float], task: Task, actors: int, is_local: bool) -> Diagnosis:
    """`done` is what the counters have gained over some rounds."""
    work = {role: done[f"{role}_work_seconds"] for role in ROLES}
    if not work["learner"]:
        return Diagnosis(None, "It is too early to say what the limit is.")
    seconds = work["learner"] + done["learner_wait_seconds"]
    # The time of one process, in each role. The number of actors may have changed meanwhile.
    each = {role: seconds * work[role] / (work[role] + done[f"{role}_wait_seconds"] or 1) for role in ROLES}
    limit = max(each, key=each.__getitem__)
    share = each[limit] / seconds
    if share < BUSY and not is_local:
        return Diagnosis(
            "waiting", f"No part works more than {share:.0%} of the time. {_overlap(task, actors)}"
        )
    busy = f"at work for {share:.0%} of the time"
    if limit == "learner":
        return Diagnosis(
            limit,
            f"The learner is the limit, {busy}, and more nodes won't help. "
            "A GPU may, or fewer or larger updates.",
        )
    if limit == "buffers":
        remedy = "Where it is replay, raise --shards."
        return Diagnosis(limit, f"The buffer is the limit, {busy}, and more actors won't help. {remedy}")
    enough = math.ceil(work["actors"] / max(each["learner"], each["buffers"]))
    lanes = task.most_lanes()
    more, advice = max(min(enough, lanes) - actors, 0), f"The actors are the limit, {busy}."
    if more:
        advice += f" Up to {more:,} more CPU{'s' * (more > 1)} would help{', without --actors 0' * is_local}."
    if enough > lanes:
        flags = "--envs, or lower --tile" if task.native else "--envs"
        advice += f" To use more than {lanes:,} actor{'s' * (lanes > 1)}, raise {flags}."
    return Diagnosis(limit, advice, more)


def _overlap(task: Task, actors: int) -> str:
    remedies = ["longer rounds"]
    if not (task.max_lag or task.demonstrations):
        remedies += ["--lag 1, so that acting overlaps learning"] * (task.lag == 0)
        remedies += ["--pacing free, if the environments are uneven"] * (actors > 1)
    return f"More nodes won't help. Try {', or '.join(reversed(remedies))}."
