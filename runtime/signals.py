"""Ctrl-C and SIGTERM end a run in order."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

GRACE_SECONDS = 14  # After a signal, until a checkpoint that is not done is given up.


class Ending:
    """The first signal interrupts the work, at once or, while it is `deferred`, where that does no harm.

    Saving and cleaning up then go on. What is `deferred` is interrupted once more when the grace is over.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._is_deferred = self._is_shielded = self._is_overdue = False
        self.timer = threading.Timer(GRACE_SECONDS, self._expire)

    def shield(self) -> None:
        self._is_shielded = True

    def handle(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal = number
            self.timer.start()
        if self._is_overdue and self._is_deferred:
            self._is_overdue = False
            raise KeyboardInterrupt
        if not self._is_deferred:
            self.check()

    def check(self) -> None:
        if self.signal and not self._is_shielded:
            self.shield()
            raise KeyboardInterrupt  # The one exception that gets through a wait inside Ray.

    def deferred(self) -> contextlib.AbstractContextManager[None]:
        return self._deferring(True)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        with self._deferring(False):
            self.check()
            yield

    @contextlib.contextmanager
    def _deferring(self, is_deferred: bool) -> Iterator[None]:
        before, self._is_deferred = self._is_deferred, is_deferred
        try:
            yield
        finally:
            self._is_deferred = before

    def _expire(self) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, self.signal or 0)


@contextlib.contextmanager
def orderly_ending() -> Iterator[Ending]:
    """On the way out, Ctrl-C becomes KeyboardInterrupt, and SIGTERM becomes SystemExit(143)."""
    ending = Ending()
    try:
        with handled(ending.handle, signal.SIGINT, signal.SIGTERM), contextlib.ExitStack() as stack:
            stack.callback(ending.timer.cancel)
            yield ending
    finally:
        if ending.signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        if ending.signal:
            raise KeyboardInterrupt


@contextlib.contextmanager
def handled(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    """Only the main thread can have handlers."""
    with contextlib.ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
