"""Code that the user names as `module:attribute`."""

import contextlib
import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from callboard.core.errors import InputError, RunError, users_traceback

EXTRAS = ("atari", "box2d", "mujoco")


def resolve(name: Any) -> Any:
    """What `name` stands for. Anything but text stands for itself."""
    if not isinstance(name, str):
        return name
    if ":" not in name:
        raise InputError(f"{name!r} must have the form module:name.")
    top = name.partition(":")[0].partition(".")[0]
    # Only when it is needed, and last. Libraries try to import many things, and a stray file could answer.
    if (
        top.isidentifier()
        and top not in sys.modules
        and not importlib.util.find_spec(top)
        and find_module(top)
    ):
        sys.path.append(str(Path.cwd()))
    with blamed(name):
        module = pkgutil.resolve_name(name.partition(":")[0] + ":")
        try:
            return pkgutil.resolve_name(name)
        except AttributeError, ValueError:
            raise InputError(f"The module {module.__name__} has no {name.partition(':')[2]!r}.") from None


def name_of(thing: Any) -> str:
    """The name that a run stores for a function, a class or an instance of one."""
    if isinstance(thing, str):
        return thing
    if isinstance(thing, functools.partial):
        arguments = [*map(repr, thing.args), *(f"{key}={value!r}" for key, value in thing.keywords.items())]
        return f"{name_of(thing.func)}({', '.join(arguments)})"
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}:{named.__qualname__}"


def find_module(top: str) -> ModuleSpec | None:
    """An installed module, or else one in the current folder, without running it."""
    importlib.invalidate_caches()
    with contextlib.suppress(ValueError, ImportError):
        return importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    return None


@contextlib.contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of libraries that only an extra installs."""
    try:
        yield
    except ImportError as error:
        raise missing_extra(extra, purpose) from error


def missing_extra(extra: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs the {extra} extra. In Callboard's folder, run: pip install '.[{extra}]'"
    )


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    """Whatever the user's code raises while it is imported or built is bad input."""
    try:
        yield
    except InputError, RunError:
        raise
    except Exception as error:
        if extra := next((each for each in EXTRAS if f"gymnasium[{each}]" in str(error)), None):
            raise missing_extra(extra, name) from error
        if isinstance(error, ImportError):
            raise InputError(f"{name} can't be imported: {error}. Check the name, or install it.") from error
        raise InputError(f"{name} can't be built:\n{users_traceback(error)}") from None
