"""Open a stored policy. This needs neither Ray nor Gymnasium."""

import contextlib
from pathlib import Path
from typing import Any

from callboard import config
from callboard.core import names, policy_file
from callboard.core.errors import InputError
from callboard.core.policy import Policy
from callboard.runtime import run_folder
from callboard.runtime.run_folder import PathLike


def load(path: PathLike, encoder: Any = None) -> Policy:
    """The policy in a run folder or a `.safetensors` file. One with an `encoder` of yours needs it again."""
    policy = policy_file.read(file := locate(path), names.resolve(encoder))
    if str(policy.recipe.get("env_kwargs")).startswith(policy_file.WITHHELD):
        with contextlib.suppress(InputError):  # Acting does not need them, and playing will ask.
            stored = str(config.read_table(file.with_name(run_folder.CONFIG)).get("env_kwargs"))
            if policy_file.withheld(stored) == policy.recipe["env_kwargs"]:
                policy.recipe["env_kwargs"] = stored
    return policy


def locate(path: PathLike) -> Path:
    path = Path(path).expanduser()
    file = path / run_folder.POLICY if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no policy at {file}. Name a run folder, or a .safetensors file.")
    return file
