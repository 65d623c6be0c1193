"""Every metric that all runs have. This feeds `metrics.jsonl`, the Prometheus endpoint and the manual."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

ROLES = "actors", "buffers", "learner"
RESTARTED = *ROLES, "environments"


@dataclass(frozen=True)
class Declared:
    """With `roles` it is one series for each. Prometheus derives a rate by itself, and is not given one."""

    name: str
    help: str
    kind: Literal["counter", "gauge", "rate"] = "gauge"
    roles: tuple[str, ...] = ()

    def series(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each series' key in `metrics.jsonl`, and its labels."""
        if not self.roles:
            yield self.name, {}
        for role in self.roles:
            yield f"{role}_{self.name}", {"role": role}


CATALOGUE = (
    Declared("episode_return", "Mean return of the last 100 episodes, as the environment gave it"),
    Declared("episode_length", "Mean length of the last 100 episodes"),
    Declared("eval_return", "Mean return in the last evaluation"),
    Declared("best_eval_return", "Mean return in the best evaluation so far"),
    Declared(
        "normalised_score", "The last evaluation, with the dataset's random policy at 0 and its expert at 100"
    ),
    Declared("steps", "Environment transitions that reached the learner", "counter"),
    Declared("updates", "Optimiser steps", "counter"),
    Declared("episodes", "Episodes finished", "counter"),
    Declared("steps_per_second", "Rate of steps since the line before", "rate"),
    Declared("updates_per_second", "Rate of updates since the line before", "rate"),
    Declared("progress_ratio", "Share of the run that is done"),
    Declared("weight_version", "Rounds that the learner has finished"),
    Declared("policy_lag", "Versions by which the last round's oldest segment was behind the learner"),
    Declared("replay_transitions", "Transitions in replay"),
    Declared("replay_ratio", "Samples that have been trained on, for each transition collected"),
    Declared(
        "moved_bytes", "Weights and segments of the actors, and batches of the learner", "counter", ROLES[::2]
    ),
    Declared("seconds", "Time for which the run has been running"),
    Declared("work_seconds", "Time at work, summed over the role's processes", "counter", ROLES),
    Declared("wait_seconds", "The rest of their time", "counter", ROLES),
    Declared("round_age_seconds", "Time since the last round ended"),
    Declared("live_actors", "Actors that are ready for lanes"),
    Declared("live_nodes", "Nodes that hold a process of the run"),
    Declared("restarts", "Processes lost, and environments restarted", "counter", RESTARTED),
    Declared("checkpoint_age_seconds", "Time since the last checkpoint, or else since the start"),
    Declared("checkpoint_interval_seconds", "The time that is meant to lie between two; 0 is never"),
    Declared("checkpoint_duration_seconds", "Time for which the last checkpoint held up the learner"),
    Declared("exact", "1 while the run can be repeated bit for bit, and else 0"),
)
OWN_KEYS = {key for each in CATALOGUE for key, _ in each.series()}
