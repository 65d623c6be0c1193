"""The configurations that a sweep tries: a grid, times some random draws."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, get_origin

import numpy as np

from callboard.core.errors import InputError
from callboard.core.settings import refuse_unknown, setting, settings

MAX_TRIALS = 10_000
NOT_SHARED = "seed", "resume", "metrics_port", "metrics_host"  # Settings of a run that a sweep lacks.
LOGARITHMIC = 10  # The ratio of a range's ends from which it is drawn evenly in the logarithm.


@settings
class Search:
    seeds: tuple[int, ...] = setting((0, 1, 2), "seeds of each configuration", min=0, max=10**15)
    grid: tuple[Any, ...] = setting((), "settings to try in all combinations, as NAME=A,B,C")
    random: tuple[Any, ...] = setting((), "settings to draw, as NAME=LOW..HIGH or NAME=A,B,C")
    samples: int = setting(10, "random draws", min=1, max=MAX_TRIALS)
    stop_early: bool = setting(
        False, "stop the poorer half of the trials at 20%, 40% and 80% of their length"
    )


def variants(search: Search, fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`fields` are the settings that may vary. The same search always gives the same draws."""
    grid, random = dict(_axes(search.grid, fields)), dict(_axes(search.random, fields))
    if twice := grid.keys() & random.keys():
        raise InputError(f"{twice.pop()} is in both --grid and --random. Keep one.")
    if ranges := [name for name, values in grid.items() if isinstance(values, slice)]:
        raise InputError(f"A grid takes values, as in {ranges[0]}=A,B,C. Give a range to --random.")
    samples, rng = search.samples if random else 1, np.random.default_rng(0)
    if not 0 < (count := samples * len(search.seeds) * math.prod(map(len, grid.values()))) <= MAX_TRIALS:
        raise InputError(f"A sweep takes 1 to {MAX_TRIALS:,} trials; got {count:,}.")
    draws = [{name: _draw(each, fields[name], rng) for name, each in random.items()} for _ in range(samples)]
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [point | draw for draw in draws for point in points]


def _axes(items: tuple[Any, ...], fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each setting's values as a list, or its range as a slice. From Python, an item is a dict of those."""
    seen = set()
    for item in items:
        if not isinstance(item, Mapping) and "=" not in str(item):
            raise InputError(f"Write a setting to vary as NAME=A,B,C, with no spaces; got {item!r}.")
        for key, values in item.items() if isinstance(item, Mapping) else [item.split("=", 1)]:
            if (name := key.lstrip("-").replace("-", "_")) == "seed" or name in seen:
                raise InputError(
                    "Give the seeds with --seeds." if name == "seed" else f"{name} varies twice."
                )
            refuse_unknown([name], fields)
            seen.add(name)
            yield name, _parsed(values, fields[name]) if isinstance(values, str) else list(values)


def _parsed(text: str, field: Any) -> list[Any] | slice:
    if field.type in (int, float) and ".." in text:
        try:
            low, high = map(float, text.split(".."))
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(f"Write the range of {field.name} as LOW..HIGH; got {text!r}.")
        return slice(low, high)
    words = [word.strip() for word in text.split(",")]
    if field.type is bool:
        return [{"true": True, "false": False}.get(word.lower(), word) for word in words]
    return [word.split() if get_origin(field.type) is tuple else word for word in words]


def _draw(values: list[Any] | slice, field: Any, rng: np.random.Generator) -> Any:
    if not isinstance(values, slice):
        return values[rng.integers(len(values))]
    low, high, share = values.start, values.stop, rng.random()
    value = low * (high / low) ** share if 0 < LOGARITHMIC * low <= high else low + (high - low) * share
    return round(value) if field.type is int else min(max(float(f"{value:.4g}"), low), high)
