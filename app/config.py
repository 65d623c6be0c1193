"""Where settings come from, beside flags and keywords: config files and presets."""

import importlib.resources
import pkgutil
import tomllib
from pathlib import Path
from typing import Any

from callboard.core.errors import InputError

ALGORITHMS = {
    "ppo": "callboard.learner.ppo:PPO",
    "reinforce": "callboard.learner.reinforce:REINFORCE",
    "ddqn": "callboard.learner.ddqn:DDQN",
}
MAX_FILE_BYTES = 2**20


def algorithm_class(name: str) -> Any:
    if name not in ALGORITHMS:
        raise InputError(f"Unknown algorithm {name!r}. Choose from: {', '.join(ALGORITHMS)}.")
    return pkgutil.resolve_name(ALGORITHMS[name])


def preset(algorithm: str, env: str) -> dict[str, Any]:
    presets = tomllib.loads(importlib.resources.files("callboard").joinpath("presets.toml").read_text())
    return dict(presets.get(algorithm, {}).get(env, {}))


def read_file(path: Path, algorithm: str) -> dict[str, Any]:
    """The settings in a TOML file, whose keys may have dashes as the flags do."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, so it is no config file.")
        table = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Can't read the config file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"{path} has a table, [{key}]. Put every setting at the top level.")
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        values[name] = value
    if (named := values.pop("algorithm", algorithm)) != algorithm:
        raise InputError(f"{path} holds settings for {named}, not for {algorithm}.")
    return values
