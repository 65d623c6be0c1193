"""Callboard: fast, repeatable actor-learner reinforcement learning on Ray.

Names load on first use, so that `--help` is instant and a buffer's process never loads torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from callboard.api import evaluate, load, train
    from callboard.core.errors import InputError, RunError
    from callboard.core.policy import Policy
    from callboard.learner.ddqn import DDQN
    from callboard.learner.ppo import PPO
    from callboard.learner.reinforce import REINFORCE
    from callboard.runtime.driver import Run

__all__ = ["DDQN", "PPO", "REINFORCE", "InputError", "Policy", "Run", "RunError", "evaluate", "load", "train"]

_HOMES = {
    "DDQN": "learner.ddqn",
    "PPO": "learner.ppo",
    "REINFORCE": "learner.reinforce",
    "InputError": "core.errors",
    "Policy": "core.policy",
    "Run": "runtime.driver",
    "RunError": "core.errors",
    "evaluate": "api",
    "load": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'callboard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"callboard.{_HOMES[name]}"), name)
