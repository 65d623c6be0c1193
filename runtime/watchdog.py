"""Notice a process that has frozen, whose node is cut off, or that no node has room for.

Ray takes a minute to give a node up, and never notices a frozen process. So each of ours has a thread that
counts up in the cluster's key-value store. One that stops is killed, and from there on is an ordinary death.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from callboard.actors.faults import Stall
from callboard.core.errors import Lost, RunError
from callboard.runtime.hosts import Seat, Sign

BEATS = 6  # At least, within the time for which a process may be silent.
PATIENCE_SECONDS = 10  # Before a wait is worth a line.
NAMESPACE = b"callboard"


def _store() -> Any:
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return internal_kv_get_gcs_client()


def beat(key: bytes, silence_seconds: float) -> None:
    """Runs in each worker."""
    import ray

    def count() -> None:
        for number in itertools.count():
            _store().internal_kv_put(
                key, json.dumps([number, address, *stall.look()]).encode(), True, NAMESPACE
            )
            time.sleep(min(silence_seconds / BEATS, 2))

    address, stall = ray.util.get_node_ip_address(), Stall()
    threading.Thread(target=count, name="heartbeat", daemon=True).start()


def _sign(beat: bytes) -> Sign:
    return Sign(*json.loads(beat)[1:])


@dataclass
class Watched:
    seat: Seat
    key: bytes
    kill: Callable[[], None]
    last_beat: bytes | None = None
    silence: float = 0.0  # Counted in looks, so that a driver that was suspended blames nobody.
    verdict: RunError | None = None


class Watchdog:
    def __init__(self, silence_seconds: float, wait_seconds: float, warn: Callable[[str], None]) -> None:
        self.silence_seconds, self.wait_seconds, self.warn = silence_seconds, wait_seconds, warn
        self.watched: dict[int, Watched] = {}
        self._interval, self._is_over = min(silence_seconds / BEATS, 1), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def node_of(self, number: int) -> str:
        """As the end of a sentence."""
        watched = self.watched[number]
        last = watched.last_beat or _store().internal_kv_get(watched.key, NAMESPACE)
        return f" on {_sign(last).node}" if last else ""

    def signs(self) -> dict[int, Sign]:
        return {
            number: _sign(last) for number, each in self.watched.copy().items() if (last := each.last_beat)
        }

    def forget(self, number: int) -> None:
        if watched := self.watched.pop(number, None):
            _store().internal_kv_del(watched.key, False, NAMESPACE)

    def close(self) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_over.wait(self._interval):
            watched = self.watched.copy()
            beats = _store().internal_kv_multi_get([each.key for each in watched.values()], NAMESPACE)
            for number, each in watched.items():
                last, each.last_beat = each.last_beat, beats.get(each.key)
                each.silence = each.silence + self._interval if each.last_beat == last else 0
                if not each.verdict and (verdict := self._verdict(number, each)):
                    each.verdict = verdict
                    each.kill()

    def _verdict(self, number: int, each: Watched) -> RunError | None:
        if each.last_beat:
            node = _sign(each.last_beat).node
            cause = f"{each.seat.role} on {node}, which was silent for {self.silence_seconds:g} s"
            return Lost(cause, number) if each.silence >= self.silence_seconds else None
        if each.seat.is_optional:
            return None
        if 0 <= each.silence - patience(self.wait_seconds) < self._interval:
            self.warn(waiting(each.seat, self.wait_seconds))
        return no_seat(each.seat, self.wait_seconds) if each.silence >= self.wait_seconds else None


def patience(wait_seconds: float) -> float:
    return min(PATIENCE_SECONDS, wait_seconds / 2)


def waiting(seat: Seat, seconds: float) -> str:
    return f"Waiting up to {seconds:g} s for {seat}."


def no_seat(seat: Seat, seconds: float) -> RunError:
    return RunError(f"Waited {seconds:g} s in vain for {seat}. Add one, or raise --wait-seconds.")
