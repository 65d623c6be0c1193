"""The public parts that an algorithm of your own is written with. `examples/a2c.py` shows them at work."""

from callboard.core.experiment import Task
from callboard.core.interfaces import Algorithm, Learner, Progress
from callboard.core.messages import Demonstrations, Priorities, Segment, Transitions
from callboard.core.networks import PolicyNetwork
from callboard.core.settings import setting, settings
from callboard.core.specs import DemonstrationSpec, PolicySpec, ReplaySpec, RolloutSpec
from callboard.learner.actor_critic import ActorCritic
from callboard.learner.batches import Rollout, example, in_batches, minibatches, tensors
from callboard.learner.engine import Engine, Result
from callboard.learner.initial import start_from
from callboard.learner.normalisers import Moments, ObservationNormaliser
from callboard.learner.pieces import (
    Adam,
    Flat,
    clip_norm,
    clip_value,
    gradient,
    masked_mean,
    polyak,
    standardise,
)
from callboard.learner.returns import gae
from callboard.learner.schedules import scheduled

__all__ = [
    "ActorCritic",
    "Adam",
    "Algorithm",
    "DemonstrationSpec",
    "Demonstrations",
    "Engine",
    "Flat",
    "Learner",
    "Moments",
    "ObservationNormaliser",
    "PolicyNetwork",
    "PolicySpec",
    "Priorities",
    "Progress",
    "ReplaySpec",
    "Result",
    "Rollout",
    "RolloutSpec",
    "Segment",
    "Task",
    "Transitions",
    "clip_norm",
    "clip_value",
    "example",
    "gae",
    "gradient",
    "in_batches",
    "masked_mean",
    "minibatches",
    "polyak",
    "scheduled",
    "setting",
    "settings",
    "standardise",
    "start_from",
    "tensors",
]
