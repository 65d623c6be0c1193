"""A run's actors as they come and go, and which of them steps which lane."""

import contextlib
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from callboard.actors import moving
from callboard.actors.actor import Arrival, Collected
from callboard.core.errors import LaneFault, Lost, RunError
from callboard.core.messages import LaneState
from callboard.runtime import dealing, watchdog
from callboard.runtime.actor_process import ActorProcess
from callboard.runtime.hosts import Process, Reply, Seat
from callboard.runtime.pacing import Pacing, Ticket
from callboard.runtime.stage import REPEATS, Stage

MOST_REQUESTED = 256  # Actors that wait for a node at one time.
QUICK_SECONDS = 1.0  # An actor whose tickets take less gets the next one ahead of time.


@dataclass(eq=False)
class Lane:
    envs: range
    round: int  # Of the next segment to ask for.
    state: LaneState | None  # After the newest segment that has arrived.
    owner: Member | None = None
    is_hosted: bool = False  # Whether its owner has been told to build it.
    is_broken: bool = False
    away: int = 0  # Tickets that have not arrived.
    attempts: int = 0  # Actors that have had it since its last segment.


@dataclass(eq=False)
class Member:
    process: Process
    lanes: dict[int, Lane] = field(default_factory=dict)  # By first environment.
    tickets: deque[tuple[Ticket, list[Lane]]] = field(default_factory=deque)
    seconds: float = math.inf  # That its last ticket took.
    rebuilds: int = 0  # Under way.
    is_gone: bool = False


class Crew:
    """Any lane can be rebuilt from its last state. That serves a loss, a join and a resume alike."""

    def __init__(
        self, stage: Stage, shards: list[Process], pacing: Pacing, round: int, states: dict[int, LaneState]
    ) -> None:
        self.stage, self.host, self.task, self.pacing = stage, stage.seats.host, stage.plan.task, pacing
        self.seat = Seat("an actor", cpus=1, on=stage.where.actors_on, gives_way=True, is_optional=True)
        self.briefing = [
            self.host.share(each) for each in (shards, stage.plan.algorithm, stage.plan.source, self.task)
        ]
        own = [] if self.task.demonstrations else self.task.lanes()
        self.orphans = [Lane(envs, round, states.get(envs.start)) for envs in own]
        self.lanes, self.expected = len(own), stage.seats.actors if own else 0
        self.members: dict[Member, None] = {}  # The one that has waited longest for a ticket comes first.
        self.requested: set[Member] = set()
        self.numbers = itertools.count()
        self.extra_tiles = itertools.count(-(-self.task.envs // self.task.tile))
        self.cancelled: list[int] = []
        self.step_seconds, self.must_deal, self.failed_starts = 0.0, False, 0
        self.changed, self.has_complained = time.monotonic(), False
        self._request()

    def supply(self, versions: dict[int, Any], rounds: int) -> None:
        """Deal lanes, and hand out what tickets the pacing allows."""
        if self.lanes and not self.members:
            self._await_actors()
        # At the start, moves are spared by waiting for all actors that there was room for.
        are_all_here = len(self.members) >= self.expected
        is_patience_over = time.monotonic() - self.changed > watchdog.PATIENCE_SECONDS
        if self.must_deal and self.members and (are_all_here or is_patience_over):
            self._deal()
        newest = max(versions)
        for member in list(self.members):
            self._host(member)
            while (order := self._next_ticket(member)) and self.pacing.issue(order[0], newest, rounds):
                ticket, lanes = order
                for lane in lanes:
                    lane.round, lane.away = lane.round + 1, lane.away + 1
                member.tickets.append(order)
                self.members[member] = self.members.pop(member)
                arguments = ticket.number, ticket.lanes, ticket.portions, versions[ticket.version]
                self._ask(member, self._arrive, "collect", *arguments)

    def close(self, patiently: bool) -> None:
        """Close the environments."""
        self.host.end([member.process for member in self.requested])
        calls = [(member.process, member.process.call("close")) for member in self.members]
        for process, call in calls:
            with contextlib.suppress(Lost if patiently else Exception):  # The first fault is reported.
                process.result(call) if patiently else process.has_ended(call)
        self.host.end([process for process, _ in calls], gently=True)

    def _request(self) -> None:
        wanted = self.stage.seats.most_actors - len(self.members) if self.lanes else 0
        while len(self.requested) < min(wanted, max(MOST_REQUESTED, self.expected)):
            self.requested.add(member := Member(self.host.start(ActorProcess, self.seat)))
            self._ask(member, self._join, "start", *self.briefing)

    def _ask(self, member: Member, then: Callable[[Member, Any], None], method: str, *args: Any) -> None:
        hear = functools.partial(self._hear, member, then)
        self.host.expect(member.process, member.process.call(method, *args), hear)

    def _hear(self, member: Member, then: Callable[[Member, Any], None], reply: Reply) -> None:
        if member.is_gone:
            return
        try:
            with self.stage.ending.allowed():  # Without Ray, this is where the environments are stepped.
                value = reply()
        except LaneFault as fault:
            self._restart(member, fault)
        except Lost as loss:
            if loss.process != member.process.number:
                raise
            self._lose(member, loss)
        else:
            then(member, value)

    def _join(self, member: Member, fingerprint: str) -> None:
        self.requested.remove(member)
        self.members[member], self.must_deal, self.failed_starts = None, True, 0
        self.changed, self.has_complained = time.monotonic(), False
        self.stage.health.actors = len(self.members)
        self.stage.joined(fingerprint, is_late=not self.expected)
        self._request()

    def _await_actors(self) -> None:
        waited, limit = time.monotonic() - self.changed, self.stage.where.wait_seconds
        if not self.has_complained and waited > watchdog.patience(limit):
            seated = self.host.signs()
            if not any(member.process.number in seated for member in self.requested):
                self.has_complained = True
                self.stage.display.warn(f"There is no actor. {watchdog.waiting(self.seat, limit)}")
        if waited > limit and self.has_complained:
            raise watchdog.no_seat(self.seat, limit)

    def _deal(self) -> None:
        members = list(self.members)
        hands = [[member.lanes[start] for start in sorted(member.lanes)] for member in members]
        slowest = max((member.seconds for member in members if member.seconds < math.inf), default=0)
        orphans, self.orphans = sorted(self.orphans, key=lambda lane: lane.envs.start), []
        self.must_deal, self.expected = False, 0
        for lane, index in dealing.deal(orphans, hands, self._replay_seconds, slowest):
            if lane.owner:
                del lane.owner.lanes[lane.envs.start]
                if lane.is_hosted:
                    self._ask(lane.owner, lambda *_: None, "release", [lane.envs.start])
            self._give(lane, members[index])
        surplus = len(members) - sum(len(member.lanes) for member in members)
        for member in [member for member in members if not member.lanes][: max(surplus, 0)]:
            start = next(self.extra_tiles) * self.task.tile  # Only free pacing has more actors than lanes.
            self._give(Lane(range(start, start + len(self.task.lanes()[0])), 0, None), member)

    def _give(self, lane: Lane, member: Member) -> None:
        lane.owner, lane.is_hosted, member.lanes[lane.envs.start] = member, False, lane

    def _replay_seconds(self, lane: Lane) -> float:
        state = lane.state
        if state is None or self.task.native or not moving.needs_replay(state):
            return 0
        length = state["episode_lengths"][0]
        seconds, is_forgotten = length * self.step_seconds, length and not state["actions"]
        return math.inf if is_forgotten or seconds > self.stage.recovery.rebuild_seconds / 2 else seconds

    def _host(self, member: Member) -> None:
        """A lane that is on the move is built once its last segment has arrived."""
        if lanes := [lane for lane in member.lanes.values() if not (lane.is_hosted or lane.away)]:

            def attempted(*_: Any) -> None:
                for lane in lanes:
                    lane.attempts += 1

            def hosted(member: Member, obstacles: list[str]) -> None:
                member.rebuilds -= 1
                self.stage.rebuilt([lane.state for lane in lanes], obstacles)

            arrivals = [Arrival(lane.envs, lane.state, lane.is_broken) for lane in lanes]
            self._ask(member, attempted, "release", [])  # An actor that is dead already is no attempt.
            self._ask(member, hosted, "host", arrivals, self.stage.recovery.rebuild_seconds)
            member.rebuilds += 1
            for lane in lanes:
                lane.is_hosted = True

    def _next_ticket(self, member: Member) -> tuple[Ticket, list[Lane]] | None:
        """In lockstep, lanes that are behind go first, until they have caught up with the others."""
        is_free = bool(self.task.max_lag)
        if len(member.tickets) >= (1 if is_free or member.seconds > QUICK_SECONDS else 2):
            return None
        lanes = [member.lanes[start] for start in sorted(member.lanes) if member.lanes[start].is_hosted]
        if not lanes:
            return None
        round = min(lane.round for lane in lanes)
        lanes = [lane for lane in lanes if is_free or lane.round == round]
        return Ticket(next(self.numbers), [lane.envs for lane in lanes], round), lanes

    def _arrive(self, member: Member, collected: Collected) -> None:
        ticket, lanes = member.tickets.popleft()
        for lane in lanes:
            state = ticket.states[lane.envs.start] = collected.states[lane.envs.start]
            if state["has_earlier_actions"] and lane.state:
                state["actions"] = lane.state["actions"] + state["actions"]
            lane.state, lane.away, lane.attempts, lane.is_broken = state, lane.away - 1, 0, False
        ticket.collected, ticket.steps, member.seconds = collected, collected.steps, collected.seconds
        self.step_seconds = collected.seconds / max(sum(collected.steps.values()), 1)
        self.pacing.arrive(ticket)

    def reconsider(self) -> None:
        """Once a round. Lanes whose episodes were too long to move may have begun new ones."""
        loads = [len(member.lanes) for member in self.members]
        is_moving = any(member.rebuilds for member in self.members)
        self.must_deal |= bool(loads) and max(loads) - min(loads) > 1 and not is_moving

    def _lose(self, member: Member, loss: Lost) -> None:
        was_seated = member in self.members or member.process.number in self.host.signs()
        self.host.end([member.process])
        self.stage.health.restarts["actors"] += was_seated
        if not was_seated:  # Ray keeps offering a dead node for up to a minute.
            self.requested.remove(member)
        elif member in self.requested:
            self.requested.remove(member)
            self.failed_starts += 1
            if self.failed_starts > REPEATS * (len(self.requested) + 1):
                raise RunError(f"Actors keep failing as they start. Lost {loss}.")
            self.stage.display.warn(f"Lost {loss}. It had no lanes yet.")
        else:
            segments = sum(len(lanes) for _, lanes in member.tickets)
            lanes = self._disband(member)
            self.stage.health.actors = len(self.members)
            if stuck := [lane for lane in lanes if lane.attempts > REPEATS]:
                cause = f"Lost {loss}. That is {REPEATS + 1} actors in a row at round {stuck[0].round}"
                self.stage.break_lanes(
                    LaneFault(
                        f"{cause}, so {self.stage.plan.subject} seems to crash or hang its process. "
                        "If it is only slow, raise --silence-seconds and --step-timeout."
                    )
                )
                for lane in stuck:
                    lane.is_broken, lane.attempts = True, 0
            self.stage.display.warn(
                f"Lost {loss}. Rebuilding its {len(lanes)} lane{'s' * (len(lanes) != 1)}, "
                f"and redoing {segments} segment{'s' * (segments != 1)}."
            )
        self._request()

    def _restart(self, member: Member, fault: LaneFault) -> None:
        """The actor has closed all of its lanes, and goes on as a new member."""
        self.stage.break_lanes(fault)
        for lane in self._disband(member):
            lane.is_broken, lane.attempts = lane.is_broken or lane.envs.start == fault.lane, 0
        self.members[Member(member.process)] = None

    def _disband(self, member: Member) -> list[Lane]:
        """Gives the lanes that it had, or was still stepping."""
        del self.members[member]
        member.is_gone, self.must_deal, self.changed = True, True, time.monotonic()
        affected = dict.fromkeys(member.lanes.values())
        for ticket, lanes in member.tickets:
            self.pacing.cancel(ticket)
            self.cancelled.append(ticket.number)
            for lane in lanes:
                lane.round, lane.away, affected[lane] = lane.round - 1, lane.away - 1, None
        for lane in member.lanes.values():
            lane.owner, lane.is_hosted = None, False
        self.orphans += [lane for lane in member.lanes.values() if lane.envs.start < self.task.envs]
        return list(affected)
