"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import math
import sys
from collections.abc import Mapping
from typing import NoReturn

from tqdm import tqdm

PLAIN_LINE_SECONDS = 5


class Display:
    def __init__(self, steps: int, quiet: bool) -> None:
        self.steps, self.quiet = steps, quiet
        self.bar: tqdm[NoReturn] | None = None
        self.last_line = -math.inf

    def say(self, message: str) -> None:
        if not self.quiet:
            self.warn(message)

    def warn(self, message: str) -> None:
        tqdm.write(message, sys.stderr)

    def show(self, line: Mapping[str, float]) -> None:
        if self.quiet:
            return
        status = f"{line['steps_per_second']:,.0f} steps/s"
        if "episode_return" in line:
            status = f"return {line['episode_return']:,.1f}, {status}"
        if sys.stderr.isatty():
            if self.bar is None:
                layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
                self.bar = tqdm(total=self.steps, unit_scale=True, bar_format=layout, dynamic_ncols=True)
            self.bar.n = min(line["steps"], self.steps)
            self.bar.set_postfix_str(status)
        elif line["seconds"] - self.last_line >= PLAIN_LINE_SECONDS or line["steps"] >= self.steps:
            self.last_line = line["seconds"]
            self.say(f"{line['seconds']:,.0f} s: {line['steps']:,} of {self.steps:,} steps, {status}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
