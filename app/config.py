"""Where settings come from, beside flags and keywords: config files and presets."""

import importlib.resources
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from callboard.core import names
from callboard.core.errors import InputError
from callboard.core.settings import declared, is_settings

ALGORITHMS = {
    "ppo": "callboard.learner.ppo:PPO",
    "reinforce": "callboard.learner.reinforce:REINFORCE",
    "ddqn": "callboard.learner.ddqn:DDQN",
    "gan-bc": "callboard.learner.gan_bc:GANBC",
}
FINE_TUNING = "(fine-tuning)"
MAX_FILE_BYTES = 2**20


def algorithm_class(algorithm: Any, groups: Iterable[Any] = ()) -> Any:
    """The class of an instance, a name or `module:Class`. Its settings must not clash with `groups`."""
    algorithm = algorithm if isinstance(algorithm, str | type) else type(algorithm)
    if isinstance(algorithm, str) and algorithm not in ALGORITHMS and ":" not in algorithm:
        raise InputError(
            f"Unknown algorithm {algorithm!r}. Choose from {', '.join(ALGORITHMS)}, or module:Class."
        )
    cls = names.resolve(ALGORITHMS.get(algorithm, algorithm))
    missing = [
        name
        for name in ("name", "defaults", "metrics", "policy", "buffer", "learner")
        if not hasattr(cls, name)
    ]
    if missing or not is_settings(cls):
        lack = f"It lacks {', '.join(missing)}" if missing else "Decorate it with callboard.kit.settings"
        raise InputError(f"{names.name_of(algorithm)} is no algorithm. {lack}.")
    if clashes := [name for group in groups for name in declared(group) if name in declared(cls)]:
        raise InputError(
            f"{names.name_of(algorithm)} declares {clashes[0]}, which every run has. Put it in `defaults`."
        )
    return cls


def preset(algorithm: str, env: object) -> dict[str, Any]:
    presets = tomllib.loads(importlib.resources.files("callboard").joinpath("presets.toml").read_text())
    return dict(presets.get(algorithm, {}).get(str(env).rpartition(":")[2], {}))


def read_file(path: Path, algorithm: Any) -> dict[str, Any]:
    """The settings in a TOML file, which must not be meant for another algorithm than this class."""
    values = read_table(path)
    if (named := values.pop("algorithm", algorithm.name)) not in (algorithm.name, names.name_of(algorithm)):
        raise InputError(f"{path} holds settings for {named}, not for {algorithm.name}.")
    return values


def read_table(path: Path) -> dict[str, Any]:
    """Keys may have dashes, as the flags do."""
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
        if isinstance(value, dict) and name != "env_kwargs":
            raise InputError(f"{path} has a table, [{key}]. Put every setting at the top level.")
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        values[name] = value
    return values
