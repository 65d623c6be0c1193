"""Ctrl-C and SIGTERM end a run in order."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Ending:
    """The first signal interrupts the work. After it, or after `shield`, saving and cleaning up go on."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._shielded = False

    def shield(self) -> None:
        self._shielded = True

    def handle(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        if not self._shielded:
            self.shield()
            raise KeyboardInterrupt  # The one exception that gets through a wait inside Ray.


@contextlib.contextmanager
def orderly_ending() -> Iterator[Ending]:
    """On the way out, Ctrl-C becomes KeyboardInterrupt, and SIGTERM becomes SystemExit(143)."""
    ending = Ending()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, ending.handle) for number in numbers}
    try:
        yield ending
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if ending.signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        if ending.signal:
            raise KeyboardInterrupt
