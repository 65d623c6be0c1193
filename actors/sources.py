"""Find the environment that a user named."""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from callboard.core.errors import InputError

Env = gymnasium.Env[Any, Any]
Vector = VectorEnv[Any, Any, Any]
EXTRAS = ("atari", "box2d", "mujoco")


@dataclass(frozen=True)
class Source:
    """How to build an environment in any process. It holds the registration itself, since workers lack it."""

    name: str
    make: Callable[[], Env]
    make_vector: Callable[[int], Vector] | None = None
    vector_only: bool = False

    @contextlib.contextmanager
    def opened(self, native: bool) -> Iterator[Any]:
        """One environment, or a native vector of one. Whatever it raises is bad input."""
        with _blame(self.name):
            env = self.make_vector(1) if native and self.make_vector else self.make()
            if not isinstance(env, VectorEnv if native else gymnasium.Env):
                raise InputError(f"{self.name} gave a {type(env).__name__}. It must give one gymnasium.Env.")
            with contextlib.closing(env):
                yield env


def find(env: str | Callable[[], Env]) -> Source:
    """Resolve a Gymnasium id, `module:Id-v0`, `module:factory` or a callable."""
    if callable(env):
        named = env if hasattr(env, "__qualname__") else type(env)
        return Source(f"{named.__module__}:{named.__qualname__}", env)
    if not isinstance(env, str):
        raise InputError(f"env must be a name, or a function that makes an environment; got {env!r}.")
    module, _, name = env.rpartition(":")
    if module:
        _search_current_folder()
        with _blame(env):
            imported = importlib.import_module(module)
        if name not in gymnasium.registry and hasattr(imported, name):
            return Source(env, pkgutil.resolve_name(env))
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        with _blame(env, extra="atari"):
            importlib.import_module("ale_py")
    return _registered(env, _spec(name))


def refuse_foreign_code(env: str, beside: Path | None = None) -> None:
    """A name read from a file may import a module of the current folder, and no other.

    A policy file's neighbours came with it, so for a name from there, the folder `beside` is out as well.
    """
    if ":" not in env:
        return
    _search_current_folder()
    top = env.partition(":")[0].partition(".")[0]
    found = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    places = (
        [Path(place) for place in found.submodule_search_locations or [found.origin or "/"]] if found else []
    )
    if not places or any(
        place.parent != Path.cwd() or (beside and beside.resolve() in (place, place.parent))
        for place in places
    ):
        raise InputError(
            f"The stored environment {env!r} is not a module of your own in the current folder. "
            "To run its code, name it with --env."
        )


def _search_current_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # Last, so that a stray file can't shadow a library.


def _spec(name: str) -> EnvSpec:
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [spec.id for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    nearest = versions[-1:] or difflib.get_close_matches(name, gymnasium.registry, n=1)
    remedy = (
        f"Did you mean {nearest[0]}?"
        if nearest
        else "Name its module too, as module:Id-v0 or module:factory."
    )
    raise InputError(f"Unknown environment {name!r}. {remedy}")


def _registered(name: str, spec: EnvSpec) -> Source:
    make = functools.partial(_make, spec)
    if spec.vector_entry_point is None or spec.additional_wrappers:
        return Source(name, make)
    # Atari's vector form would clip the rewards, and reported returns are the game's own.
    is_atari = str(spec.vector_entry_point).startswith("ale_py")
    options: dict[str, Any] = {"reward_clipping": False} if is_atari else {}
    return Source(
        name, make, functools.partial(gymnasium.make_vec, spec, **options), spec.entry_point is None
    )


def _make(spec: EnvSpec) -> Env:
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        importlib.import_module("gymnasium.envs.mujoco")  # It says which extra is missing.
        import mujoco

        # MuJoCo would repeat each warning for every environment, and log it in the current folder.
        mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or _warn_once)
    return gymnasium.make(spec, disable_env_checker=True)


@functools.cache
def _warn_once(message: str) -> None:
    print(f"MuJoCo: {message}", file=sys.stderr)


@contextlib.contextmanager
def _blame(name: str, extra: str = "") -> Iterator[None]:
    """Turn whatever the user's environment raises into one line that says where."""
    try:
        yield
    except InputError:
        raise
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        extra = extra or next((each for each in EXTRAS if f"gymnasium[{each}]" in str(error)), "")
        if extra:
            raise InputError(
                f"{name} needs the {extra} extra. In Callboard's folder, run: pip install '.[{extra}]'"
            ) from error
        raise InputError(f"{name} can't be imported: {error}. Check the name, or install it.") from error
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(f"{name} failed at {frame.filename}:{frame.lineno}: {error!r}") from error
