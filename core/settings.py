"""Declare a setting once, as a dataclass field, and get its parsing and range check with it."""

import dataclasses
import difflib
import functools
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, Union, dataclass_transform, get_args, get_origin, get_type_hints

from callboard.core.errors import InputError


def setting[T](
    default: T, help: str, *, min: float = -math.inf, above: float = -math.inf, max: float = math.inf
) -> T:
    """A field with its help text and range. `min` and `max` are allowed values, and `above` is not."""
    metadata = {"help": help, "min": min, "above": above, "max": max}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that converts and checks its values, and remembers which were given."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    fields, plain_init = declared(cls), cls.__init__

    @functools.wraps(plain_init)
    def checked_init(self: T, **values: Any) -> None:
        refuse_unknown(values, fields)
        values = {name: _convert(fields[name], value) for name, value in values.items()}
        plain_init(self, **values)
        object.__setattr__(self, "_given", values)

    cls.__init__ = checked_init  # type: ignore[method-assign,assignment]
    return cls


def declared(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields of a settings class by name, each with its type resolved and stripped of `| None`."""
    hints = get_type_hints(cls)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        field.type = get_args(hint)[0] if get_origin(hint) is Union else hint
    return {field.name: field for field in dataclasses.fields(cls)}


def is_settings(cls: Any) -> bool:
    """A plain dataclass would keep a flag's text as it is."""
    return hasattr(cls.__init__, "__wrapped__") and dataclasses.is_dataclass(cls)


def given(instance: Any) -> dict[str, Any]:
    """The values that were passed explicitly. They beat a preset even where they equal the default."""
    return dict(instance._given)


def divide(values: Mapping[str, Any], *classes: Any) -> list[Any]:
    """An instance of each settings class, from its share of `values`."""
    groups = [(cls, declared(cls)) for cls in classes]
    refuse_unknown(values, [name for _, fields in groups for name in fields])
    return [cls(**{name: values[name] for name in fields if name in values}) for cls, fields in groups]


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, list(known), n=1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else "The command's --help lists them."
            raise InputError(f"Unknown setting {name!r}. {remedy}")


def _convert(field: dataclasses.Field[Any], value: Any) -> Any:
    kind = field.type
    if value is None and field.default is None:
        return None
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_single(field, get_args(kind)[0], item) for item in items)
    return _single(field, kind, value)


def _single(field: dataclasses.Field[Any], kind: Any, value: Any) -> Any:
    """A field of type Any takes text, or from Python the object that the text would name."""
    if kind in (int, float):
        return _number(field, kind, value)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise InputError(f"{field.name} must be one of {', '.join(get_args(kind))}; got {value!r}.")
    elif kind is bool:
        if not isinstance(value, bool):
            raise InputError(f"{field.name} must be true or false; got {value!r}.")
    elif kind is not Any and not isinstance(value, str | os.PathLike):
        raise InputError(f"{field.name} must be text; got {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _number(field: dataclasses.Field[Any], kind: Any, value: Any) -> Any:
    """Take numbers as people write them: `1e6` and `"1_000_000"` are whole, and `"1/4"` is 0.25."""
    try:
        value = Fraction(value) if isinstance(value, str) and "/" in value else value
        number = float(value) if isinstance(value, str | numbers.Real) else math.nan
    except ValueError, ArithmeticError:
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        wanted = "a whole number" if kind is int else "a finite number"
        raise InputError(f"{field.name} must be {wanted}; got {value!r}.")
    limits = {"min": -math.inf, "above": -math.inf, "max": math.inf, **field.metadata}
    for broken, rule, limit in (
        (number < limits["min"], "at least", limits["min"]),
        (number <= limits["above"], "above", limits["above"]),
        (number > limits["max"], "at most", limits["max"]),
    ):
        if broken:
            raise InputError(f"{field.name} must be {rule} {limit:,}; got {value}.")
    return kind(number)
