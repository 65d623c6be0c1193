"""Which of the names that a file holds Callboard will import and call without being told to.

A module of the user's own in the current folder may give a factory, wrapper, encoder or algorithm.
An installed package that builds on Gymnasium may give a registered environment or a wrapper class.
"""

import importlib.metadata
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from callboard.actors import sources
from callboard.core import names, policy_file
from callboard.core.errors import InputError


def refuse_foreign_code(stored: Mapping[str, Any], beside: Path | None = None) -> None:
    """A policy file's neighbours came with it, so no module may come from the folder `beside` it."""
    if stored.get("env_kwargs") == sources.UNSTORABLE:
        raise InputError(
            "The environment's arguments were Python objects. Give them again, with --env-kwargs."
        )
    if str(stored.get("env_kwargs")).startswith(policy_file.WITHHELD):
        raise InputError(
            "The environment's arguments are in the run's config.toml alone. Give them again, with "
            "--env-kwargs."
        )
    for key in filter(stored.__contains__, ("env", "wrappers", "encoder", "algorithm")):
        for name in stored[key] if key == "wrappers" and isinstance(stored[key], list) else [stored[key]]:
            if not (isinstance(name, str) and _is_trusted(key, name, beside)):
                raise InputError(
                    f"The stored {key} {str(name)[:200]!r} is neither in a module of your own in the current "
                    f"folder nor part of a Gymnasium package. To run its code, name it with --{key}."
                )


def _is_trusted(key: str, name: str, beside: Path | None) -> bool:
    if key == "wrappers":
        name = sources.wrapper_parts(name)[0]
    module, colon, attribute = name.partition(":")
    if not colon:
        return True  # It can only be looked up in Gymnasium's registry.
    parts = module.split(".")
    if ":" in attribute or not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return False
    places = _places(parts[0])
    if not places or any(beside and _came_with(place, beside.resolve()) for place in places):
        return False
    is_own = _is_own(parts[0])
    if not (is_own or (key in ("env", "wrappers") and _builds_on_gymnasium(parts[0], places))):
        return False
    found = getattr(names.resolve(f"{module}:"), attribute, None)
    if key == "env" and attribute in gymnasium.registry:
        return True
    if key == "wrappers" and inspect.isclass(found) and issubclass(found, gymnasium.Wrapper):
        return True
    return is_own and callable(found) and _is_own(str(getattr(found, "__module__", "")).partition(".")[0])


def _places(top: str) -> list[Path]:
    """The file or folders of a top-level module, found without running it."""
    found = None if top in sys.stdlib_module_names else names.find_module(top)
    places = found.submodule_search_locations or [found.origin or "/"] if found else []
    return [Path(place).absolute() for place in places]


def _is_own(top: str) -> bool:
    places = _places(top)
    return bool(places) and all(place.parent == Path.cwd() for place in places)


def _came_with(place: Path, folder: Path) -> bool:
    """Whether the module lies in the folder, or is a package that holds it, as `runs/` would be."""
    return place.resolve().parent == folder or folder.is_relative_to(place.resolve())


def _builds_on_gymnasium(top: str, places: list[Path]) -> bool:
    first = places[0] / "__init__.py" if places[0].is_dir() else places[0]
    if first.suffix == ".py" and first.is_file() and b"gymnasium" in first.read_bytes():
        return True
    packages = importlib.metadata.packages_distributions().get(top, [])
    return any(
        "gymnasium" in need.lower() for each in packages for need in importlib.metadata.requires(each) or []
    )
