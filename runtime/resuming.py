"""Make sure that a run goes on as the run that it was."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callboard.core import policy_file
from callboard.core.errors import InputError
from callboard.core.policy import Policy
from callboard.runtime import run_folder
from callboard.runtime.checkpoints import Checkpoint, Checkpoints
from callboard.runtime.planning import Plan

LENGTHS = "steps", "updates"  # These may grow.
FREE = "compile", "dataset", "info_keys"  # What they stand for is checked by other means, or is not learned.


def identity(plan: Plan) -> dict[str, Any]:
    """All that a checkpoint depends on."""
    return plan.config | {"spaces": repr(plan.task.spaces), "the dataset's checksum": plan.checksum}


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A setting that `before` lacks is newer than it."""
    for name in before.keys() - FREE:
        old, new = (list(each) if isinstance(each, tuple) else each for each in (before[name], now.get(name)))
        if name in LENGTHS and isinstance(old, int) and isinstance(new, int):
            if new < old:
                raise InputError(f"The run has {name} {old:,}. That can grow, and can't fall to {new:,}.")
        elif old != new:
            raise InputError(
                f"The run began with {name} {str(old)[:300]}, and can't go on with {str(new)[:300]}. "
                "To change it, start a new run, with --init-from."
            )


def last_checkpoint(plan: Plan, store: Checkpoints) -> Checkpoint | None:
    if checkpoint := store.newest():
        refuse_changes(checkpoint.state["plan"], identity(plan))
    return checkpoint


def finished(plan: Plan, folder: Path) -> tuple[Policy, dict[str, Any]] | None:
    """The policy and summary of a run that has nothing left to do."""
    try:
        summary = json.loads((folder / run_folder.SUMMARY).read_bytes())
        if summary["status"] == "finished" and summary[plan.task.unit] >= plan.task.steps:
            return policy_file.read(folder / run_folder.POLICY, plan.task.encoder), summary
    except OSError, ValueError, KeyError, TypeError:
        pass  # The checkpoint gives both again.
    return None
