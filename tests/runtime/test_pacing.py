import collections
import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from callboard.core.experiment import Task
from callboard.runtime.dealing import deal
from callboard.runtime.pacing import Free, Ticket


def simulate(widths, shards, max_lag, seconds, rng, rounds=30, loss=0.0):
    """Actors with `widths` environments and `seconds` a ticket. Gives each round's lags, and the time."""
    envs, numbers = sum(widths), itertools.count()
    pacing = Free(Task(None, 1, 0, envs, 1, False, 1, 1, False, max_lag=max_lag), shards, 0)
    edges = list(itertools.accumulate([0, *widths]))
    idle, busy, lessons, lags, waiting = list(range(len(widths))), [], [], [], set()
    now = newest = 0
    while len(lags) < rounds:
        while len(lessons) < 2 and (takings := pacing.admit()):
            taken = [(ticket, env) for some in takings for ticket, columns in some for env in columns]
            assert len(set(taken)) == envs and waiting.issuperset(taken)
            waiting.difference_update(taken)
            lags.append([len(lags) - ticket.version for ticket, _ in taken])
            lessons.append(max([now, *lessons]) + rng.choice([0.01, 0.02]) * seconds(-1))
        for actor in list(idle):
            ticket = Ticket(next(numbers), [range(edges[actor], edges[actor + 1])], 0)
            if pacing.issue(ticket, newest, rounds):
                idle.remove(actor)
                busy.append((now + seconds(actor), ticket.number, actor, ticket))
        busy.sort()
        assert busy or lessons, "nobody is working"
        if lessons and (not busy or lessons[0] < busy[0][0]):
            now, newest = lessons.pop(0), newest + 1
        else:
            now, _, actor, ticket = busy.pop(0)
            idle.append(actor)
            if rng.random() < loss:
                pacing.cancel(ticket)
            else:
                pacing.arrive(ticket)
                waiting.update((ticket, env) for env in ticket.envs)
    assert all(ticket.version + max_lag >= len(lags) for ticket, _ in waiting) or loss, (
        "a segment was left behind"
    )
    return lags, now


@settings(max_examples=200)
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=6),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(0, 2**32),
    st.sampled_from([0, 0, 0.2]),
)
def test_free_pacing_always_gets_on_drops_nothing_and_keeps_its_bound(widths, shards, max_lag, seed, loss):
    rng = random.Random(seed)
    speeds = collections.defaultdict(lambda: 10 ** rng.uniform(-1, 2))
    lags, _ = simulate(
        widths,
        min(shards, sum(widths)),
        max_lag,
        lambda actor: speeds[actor] * rng.uniform(0.3, 3),
        rng,
        loss=loss,
    )
    assert loss or max(map(max, lags)) <= max_lag


def test_a_slow_actor_holds_up_the_others_only_at_the_bound():
    def time_for(max_lag):
        return simulate([1] * 8, 1, max_lag, lambda actor: 10 if actor == 0 else 1, random.Random(0), 100)[1]

    assert time_for(16) < 1.05 * 800 / 7.1 and 1.9 * time_for(16) < time_for(2) < 100 * 10 / 2


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 9))
def test_a_deal_is_even_and_moves_no_more_than_it_must(loads, orphans):
    names = itertools.count()
    hands = [[next(names) for _ in range(load)] for load in loads]
    owners = {lane: index for index, hand in enumerate(hands) for lane in hand}
    moves = dict(deal([next(names) for _ in range(orphans)], hands, lambda lane: 0, 1))
    after = [list((owners | moves).values()).count(index) for index in range(len(hands))]
    assert sum(after) == sum(loads) + orphans and max(after) - min(after) <= 1
    assert len(moves) == sum(max(new - old, 0) for old, new in zip(loads, after, strict=True))


def test_only_lanes_with_a_short_replay_move():
    seconds = [50, 0.5, 50, 1, 50, 50, 7, 50]
    assert dict(deal([], [list(range(8)), []], seconds.__getitem__, 1)) == {1: 1, 3: 1}
    assert dict(deal([], [[0, 2, 6, 7], []], seconds.__getitem__, 1)) == {6: 1}
    assert dict(deal([], [[0, 2], []], seconds.__getitem__, 1)) == {}
