"""Name an environment's exception or hang, with where it happened and the user's own traceback."""

import contextlib
import faulthandler
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from callboard.core.errors import InputError, RunError, users_traceback

LOOKS = 4  # At a step, within its time limit.
# Python can't interrupt a hang in compiled code. A worker sets this, to print its stack and exit instead.
may_exit = False
_position: Callable[[], str] | None = None  # While an environment has the turn.


class Stall:
    """Lets another thread see for how long this process has been in one step of an environment."""

    def __init__(self) -> None:
        self.where, self.since = "", 0.0

    def look(self) -> tuple[float, str]:
        """The seconds are counted from the first look that found it there."""
        where, now = position() if (position := _position) else "", time.monotonic()
        if where != self.where or not where:
            self.where, self.since = where, now
        return now - self.since, where


class Hang(BaseException):
    """No Exception, so that the environment's own handlers let it pass."""


class Breach(Exception):
    """The environment broke Gymnasium's contract. The message completes "It gave ..."."""


@contextlib.contextmanager
def named(name: str, timeout: float, where: Callable[[], str]) -> Iterator[None]:
    """`where` says which environment is at which step. While that stays the same, it is not progressing."""
    global _position
    before, _position = _position, where
    try:
        with _watched(timeout, where):
            yield
    except InputError, RunError:
        raise
    except Breach as error:
        raise RunError(f"{name} gave {error}, {where()}.") from None
    except Hang as error:
        stack = users_traceback(error).rpartition("\n")[0]
        raise RunError(
            f"{name} hung for {timeout:g} s {where()}. If it is only slow, raise --step-timeout.\n{stack}"
        ) from None
    except Exception as error:
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            raise RunError(
                f"{name} gave the four values of Gym's old step, {where()}. "
                "Return observation, reward, terminated, truncated and info."
            ) from None
        raise RunError(f"{name} failed {where()}:\n{users_traceback(error)}") from None
    finally:
        _position = before


@contextlib.contextmanager
def _watched(timeout: float, where: Callable[[], str]) -> Iterator[None]:
    """Only the main thread can be interrupted. An alarm of the caller's is put back afterwards."""
    if not timeout or threading.current_thread() is not threading.main_thread():
        yield
        return
    last, same = "", 0

    def look(*_: Any) -> None:
        nonlocal last, same
        now = where()
        last, same = now, same + 1 if now == last else 0
        if same >= LOOKS:
            raise Hang
        if may_exit:
            faulthandler.dump_traceback_later(2 * timeout, exit=True)

    handler = signal.signal(signal.SIGALRM, look)
    alarm = signal.setitimer(signal.ITIMER_REAL, *[timeout / LOOKS] * 2)
    try:
        if may_exit:
            faulthandler.dump_traceback_later(2 * timeout, exit=True)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, *alarm)
        if may_exit:
            faulthandler.cancel_dump_traceback_later()
