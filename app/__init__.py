"""Callboard: fast, repeatable actor-learner reinforcement learning on Ray.

Names load on first use, so that `--help` is instant and a buffer's process never loads torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from callboard.checking import check as check
    from callboard.core.errors import InputError as InputError
    from callboard.core.errors import RunError as RunError
    from callboard.core.errors import StopRun as StopRun
    from callboard.core.policy import Policy as Policy
    from callboard.exporting import export as export
    from callboard.learner.ddqn import DDQN as DDQN
    from callboard.learner.gan_bc import GANBC as GANBC
    from callboard.learner.ppo import PPO as PPO
    from callboard.learner.reinforce import REINFORCE as REINFORCE
    from callboard.loading import load as load
    from callboard.playing import evaluate as evaluate
    from callboard.playing import record as record
    from callboard.reporting import report as report
    from callboard.runtime.driver import Run as Run
    from callboard.sweeping import sweep as sweep
    from callboard.training import resume as resume
    from callboard.training import train as train
    from callboard.watching import status as status

_HOMES = {
    "DDQN": "learner.ddqn",
    "GANBC": "learner.gan_bc",
    "PPO": "learner.ppo",
    "REINFORCE": "learner.reinforce",
    "InputError": "core.errors",
    "RunError": "core.errors",
    "StopRun": "core.errors",
    "Policy": "core.policy",
    "Run": "runtime.driver",
    "check": "checking",
    "evaluate": "playing",
    "export": "exporting",
    "load": "loading",
    "record": "playing",
    "report": "reporting",
    "resume": "training",
    "status": "watching",
    "sweep": "sweeping",
    "train": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'callboard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"callboard.{_HOMES[name]}"), name)
