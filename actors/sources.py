"""Find the environment that a user named, and say how to build it in any process."""

import ast
import contextlib
import copy
import dataclasses
import difflib
import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from callboard.core import names
from callboard.core.errors import InputError
from callboard.core.settings import setting, settings
from callboard.core.spaces import MASK_KEY

Env = gymnasium.Env[Any, Any]
Vector = VectorEnv[Any, Any, Any]
UNSTORABLE = "(objects that were given from Python)"


@settings
class Environment:
    env: Any = setting(None, "a Gymnasium id, module:Id-v0 or module:factory")
    env_kwargs: tuple[Any, ...] = setting((), "its keyword arguments, as KEY=VALUE or one JSON object")
    wrappers: tuple[Any, ...] = setting(
        (), "wrappers, innermost first, as Name, module:Name or Name(key=value)"
    )
    frame_stack: int | None = setting(
        None, "observations to stack (default: 4 for Atari, else 1)", min=1, max=256
    )
    info_keys: tuple[str, ...] = setting((), "numbers in the environment's info to report as metrics")
    step_timeout: float = setting(
        120.0, "seconds after which a step counts as hung; 0 is never", min=0, max=10**6
    )


@dataclass(frozen=True)
class Source:
    """It holds the registration itself, since workers lack it. `recipe` is what a run stores of it."""

    recipe: dict[str, Any]
    make: Callable[..., Env]  # Takes further keyword arguments for the environment.
    make_vector: Callable[[int], Vector] | None
    vector_only: bool
    info_keys: tuple[str, ...]
    step_timeout: float
    for_filming: dict[str, str]  # What to ask of `make` for frames, if it can be asked.
    registrations: list[EnvSpec] = field(default_factory=list)  # Those that a factory turned out to use.

    @property
    def name(self) -> str:
        return str(self.recipe["env"])

    @contextlib.contextmanager
    def opened(self, native: bool, **kwargs: Any) -> Iterator[Any]:
        """One environment, or a native vector of one."""
        with names.blamed(self.name):
            env = self.make_vector(1) if native and self.make_vector else self.make(**kwargs)
        used = gymnasium.registry.get(getattr(env.unwrapped.spec, "id", ""))
        if used and used.id not in [spec.id for spec in self.registrations]:
            self.registrations.append(_portable(used))
        with contextlib.closing(env):
            yield env


def find(environment: Environment) -> Source:
    kwargs, wrapping = _keywords(environment.env_kwargs), [_wrapper(each) for each in environment.wrappers]
    name, target = _target(environment.env)
    is_atari = isinstance(target, EnvSpec) and str(target.entry_point).startswith("ale_py")
    make_vector = None
    if isinstance(target, EnvSpec) and target.vector_entry_point and not target.additional_wrappers:
        # Atari's vector form would clip the rewards, and reported returns are the game's own.
        options: dict[str, Any] = {"reward_clipping": False} if is_atari else {}
        is_plain = not (kwargs or wrapping) and environment.frame_stack in (None, 4 if is_atari else 1)
        if is_plain or target.entry_point is None:
            make_vector = functools.partial(gymnasium.make_vec, target, **options | kwargs)
    vector_only = isinstance(target, EnvSpec) and target.entry_point is None
    if vector_only and (wrapping or environment.frame_stack):
        raise InputError(f"{name} has only a vector form, which takes no wrappers and no frame stack.")

    recipe: dict[str, Any] = {"env": name, "wrappers": [names.name_of(each) for each in environment.wrappers]}
    try:
        recipe["env_kwargs"] = json.dumps(kwargs)
    except TypeError, ValueError:
        recipe["env_kwargs"] = UNSTORABLE
    if environment.frame_stack:
        recipe["frame_stack"] = environment.frame_stack
    shows_pixels = is_atari and kwargs.get("obs_type") != "ram"
    if shows_pixels:
        wrapping.insert(
            0, functools.partial(wrappers.AtariPreprocessing, frame_skip=kwargs.pop("frameskip", 4))
        )
        kwargs["frameskip"] = 1
    if (frames := environment.frame_stack or (4 if shows_pixels else 1)) > 1:
        wrapping.append(functools.partial(_stacked, frames=frames))
    make = functools.partial(_make, name, target, wrapping, **kwargs)
    filming = (
        {"render_mode": "rgb_array"} if isinstance(target, EnvSpec) or _takes(target, "render_mode") else {}
    )
    return Source(
        recipe, make, make_vector, vector_only, environment.info_keys, environment.step_timeout, filming
    )


def wrapper_parts(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """`Name(1, key=2)` as a `module:Name` and its arguments, which must be literals."""
    name, bracket, arguments = text.partition("(")
    try:
        call: Any = ast.parse(f"f({arguments}" if bracket else "f()", mode="eval").body
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        full_name = name if ":" in name else f"gymnasium.wrappers:{name}"
        return full_name.strip(), [ast.literal_eval(each) for each in call.args], keywords
    except SyntaxError, ValueError, AttributeError, RecursionError, MemoryError:
        raise InputError(
            f"Write the wrapper {text!r} as module:Name(key=value), with plain values."
        ) from None


def _target(env: Any) -> tuple[str, EnvSpec | Callable[..., Env]]:
    """The name by which a later command finds the environment, and its registration or factory."""
    if callable(env):
        return names.name_of(env), env
    if not isinstance(env, str):
        raise InputError(f"env must be a name, or a function that makes an environment; got {env!r}.")
    module, _, name = env.rpartition(":")
    if module:
        imported = names.resolve(f"{module}:")
        if name not in gymnasium.registry and hasattr(imported, name):
            return env, getattr(imported, name)
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        with names.needing("atari", env):
            importlib.import_module("ale_py")
    spec = _spec(name)
    home = names.name_of(spec.entry_point or spec.vector_entry_point).partition(":")[0].partition(".")[0]
    is_found_again = module or home in ("gymnasium", "__main__") or env.startswith("ALE/")
    return env if is_found_again else f"{home}:{env}", _portable(spec)


def _portable(spec: EnvSpec) -> EnvSpec:
    """A worker's `__main__` is not the user's script, so a class from there travels as itself."""
    is_in_script = isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:")
    return dataclasses.replace(spec, entry_point=names.resolve(spec.entry_point)) if is_in_script else spec


def _takes(factory: Callable[..., Env], keyword: str) -> bool:
    try:
        inspect.signature(factory).bind_partial(**{keyword: None})
    except TypeError, ValueError:
        return False
    return True


def _spec(name: str) -> EnvSpec:
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [spec.id for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    nearest = versions[-1:] or difflib.get_close_matches(name, gymnasium.registry, n=1)
    remedy = f"Did you mean {nearest[0]}? " if nearest else ""
    raise InputError(
        f"Unknown environment {name!r}. {remedy}Name your own as module:Id-v0 or module:factory."
    )


def _keywords(items: tuple[Any, ...]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for item in items:
        if isinstance(item, str) and "=" in item and not item.lstrip().startswith("{"):
            key, _, text = item.partition("=")
            keywords[key.replace("-", "_")] = _literal(text)
        elif isinstance(table := _literal(item) if isinstance(item, str) else item, Mapping):
            keywords |= table
        else:
            raise InputError(f"Give env_kwargs as KEY=VALUE, or as one JSON object; got {item!r}.")
    return keywords


def _literal(text: str) -> Any:
    """A value as JSON or Python writes it, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _wrapper(wrapper: Any) -> Callable[[Env], Env]:
    if callable(wrapper):
        return wrapper  # type: ignore[no-any-return]
    name, arguments, keywords = wrapper_parts(str(wrapper))
    wrap = names.resolve(name)
    return lambda env: wrap(env, *arguments, **keywords)


def _make(name: str, target: Any, wrapping: list[Callable[[Env], Env]], /, **kwargs: Any) -> Env:
    if isinstance(target, EnvSpec):
        if str(target.entry_point).startswith("gymnasium.envs.mujoco"):
            _quieten_mujoco()
        env = gymnasium.make(target, **{"disable_env_checker": True} | kwargs)
    else:
        env = target(**kwargs)
    for wrap in wrapping:
        env = wrap(env)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} gave a {names.name_of(type(env))}. It must give one gymnasium.Env.")
    return env


def _stacked(env: Env, frames: int) -> Env:
    """Gymnasium's stack keeps the arrays that it is given, so they are copied. A mask is not stacked."""
    space: Any = env.observation_space
    stack: Any = wrappers.FrameStackObservation(
        wrappers.TransformObservation(env, copy.deepcopy, None), frames
    )
    if not (isinstance(space, gymnasium.spaces.Dict) and MASK_KEY in space.spaces):
        return stack  # type: ignore[no-any-return]
    space = gymnasium.spaces.Dict({**stack.observation_space, MASK_KEY: space[MASK_KEY]})
    return wrappers.TransformObservation(stack, lambda seen: seen | {MASK_KEY: seen[MASK_KEY][-1]}, space)


def _quieten_mujoco() -> None:
    """MuJoCo would repeat each warning for every environment, and log it in the current folder."""
    importlib.import_module("gymnasium.envs.mujoco")  # It says which extra is missing.
    import mujoco

    mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or _warn_once)


@functools.cache
def _warn_once(message: str) -> None:
    print(f"MuJoCo: {message}", file=sys.stderr)
