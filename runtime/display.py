"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import math
import sys
from collections.abc import Mapping
from typing import NoReturn

from tqdm import tqdm

PLAIN_LINE_SECONDS = 5


class Display:
    def __init__(self, length: int, unit: str, quiet: bool) -> None:
        self.length, self.unit, self.quiet = length, unit, quiet
        self.bar: tqdm[NoReturn] | None = None
        self.last_line = -math.inf

    def say(self, message: str) -> None:
        if not self.quiet:
            self.warn(message)

    @staticmethod
    def warn(message: str) -> None:
        tqdm.write(message, sys.stderr)

    def show(self, line: Mapping[str, float]) -> None:
        if self.quiet:
            return
        status = f"{line[f'{self.unit}_per_second']:,.0f} {self.unit}/s"
        for name, key in (("evaluation", "eval_return"), ("return", "episode_return")):
            if key in line:
                status = f"{name} {line[key]:,.1f}, {status}"
        if sys.stderr.isatty():
            if self.bar is None:
                layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
                self.bar = tqdm(total=self.length, unit_scale=True, bar_format=layout, dynamic_ncols=True)
            self.bar.n = min(line[self.unit], self.length)
            self.bar.set_postfix_str(status)
        elif line["seconds"] - self.last_line >= PLAIN_LINE_SECONDS or line[self.unit] >= self.length:
            self.last_line = line["seconds"]
            self.say(
                f"{line['seconds']:,.0f} s: {line[self.unit]:,} of {self.length:,} {self.unit}, {status}"
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
