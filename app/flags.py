"""Flags from settings classes."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from callboard.core.errors import InputError
from callboard.core.settings import declared


class Parser(argparse.ArgumentParser):
    """Gives only the flags that were typed, as text, and raises InputError instead of printing its usage."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            command, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )

    def add_settings(
        self, cls: Any, title: str = "", /, leaving_out: Sequence[str] = (), **defaults: Any
    ) -> None:
        group = self.add_argument_group(title or cls.__name__.lower())
        for name, field in declared(cls).items():
            if name in leaving_out:
                continue
            options: dict[str, Any] = {"metavar": "N" if field.type in (int, float) else name.upper()}
            default = defaults.get(name, field.default)
            if field.type is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif get_origin(field.type) is Literal:
                options = {"metavar": "|".join(get_args(field.type))}
            elif isinstance(default, tuple):
                metavar = "N" if get_args(field.type)[0] is int else "X"
                options = {"metavar": metavar, "nargs": "*", "action": "extend"}
                default = " ".join(map(str, default))
            help = field.metadata.get("help", "") + (
                "" if default in (None, "") else f" (default: {default})"
            )
            group.add_argument(f"--{name.replace('_', '-')}", help=help.replace("%", "%%"), **options)

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            nearest = difflib.get_close_matches(flag, self._option_string_actions, n=1)
            if nearest:
                raise InputError(f"Unknown setting {flag}. Did you mean {nearest[0]}?")
            self.error(f"unknown setting {flag}")
        return vars(values)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")
