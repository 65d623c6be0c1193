import copy
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scripted import source_and_task

from callboard.core import wire
from callboard.core.experiment import Task, shares
from callboard.core.messages import Priorities, Segment
from callboard.core.spaces import Spaces
from callboard.core.specs import ReplaySpec
from callboard.replay import sizes
from callboard.replay.shard import ReplayShard
from callboard.runtime.feed import merge


class World:
    """Random steps of `envs` environments, fed to a replay service and also kept in plain lists.

    An action names its step. Observations are stacks of `shape[0]` frames, which start padded in any of
    the usual ways, and with `jumps` now and then jump, or are cut off between two rounds.
    """

    def __init__(self, seed=0, envs=3, shape=(3, 2), axis=0, ending=0.2, jumps=True, **spec):
        self.rng, self.envs, self.shape, self.axis = np.random.default_rng(seed), envs, shape, axis
        self.ending, self.jumps = ending, jumps
        described = Spaces.describe(
            spaces.Box(0, 255, self.shown(np.zeros(shape)).shape, np.uint8), spaces.Discrete(9)
        )
        self.task = Task(described, 1, seed, envs, 0, False, envs, 1, False, (axis,))
        defaults = {
            "steps": 4,
            "capacity": 24,
            "warmup": 0,
            "batch_size": 4,
            "updates_per_step": 1,
            "gamma": 0.5,
        }
        self.spec = ReplaySpec(**defaults | spec)
        self.shards = [ReplayShard(self.spec, self.task, index) for index in range(self.spec.shards)]
        self.now, self.rows = [self.start() for _ in range(envs)], []

    def shown(self, stack):
        return np.moveaxis(stack, 0, self.axis or 0)

    def start(self):
        stack, padding = self.rng.integers(1, 256, self.shape, np.uint8), self.rng.integers(2 + self.jumps)
        if padding < 2:
            stack[:-1] = stack[-1] * padding
        return stack

    def step(self, n):
        before, end = self.now[n], self.rng.choice(3, p=[1 - self.ending, self.ending / 2, self.ending / 2])
        after = np.concatenate([before[1:], self.start()[-1:]])
        after = self.start() if self.jumps and self.rng.random() < 0.1 else after
        was_over = self.rows and self.rows[-1][n]["end"]
        valid = not (was_over and self.jumps and self.rng.random() < 0.5)
        self.now[n] = self.start() if end and valid else after
        reward = float(self.rng.integers(-9, 9))
        return {"before": before, "after": after, "end": end * valid, "valid": valid, "reward": reward}

    def play(self, priorities=()):
        """One round, and all that the service hands out in it."""
        first, follows = len(self.rows), self.rng.random(self.envs) >= 0.2 * self.jumps
        for n in np.flatnonzero(~follows) if self.rows else ():
            self.now[n], self.rows[-1][n]["end"] = self.start(), self.rows[-1][n]["end"] or 2
        for _ in range(self.spec.steps):
            self.rows.append([self.step(n) for n in range(self.envs)])
        rows = self.rows[first:]
        rewards, ends, valid = (
            np.array([[cell[key] for cell in row] for row in rows]) for key in ("reward", "end", "valid")
        )
        seen = [*([cell["before"] for cell in row] for row in rows), self.now]
        observations = np.array([[self.shown(stack) for stack in row] for row in seen])
        finals = [self.shown(cell["after"]) for row in rows for cell in row if cell["end"] == 2]
        finals = np.array(finals, np.uint8).reshape(-1, *observations.shape[2:])
        names = (first * self.envs + np.arange(rewards.size)).reshape(*rewards.shape, 1)
        columns = names, rewards, rewards, ends == 1, ends == 2, valid
        segment = Segment(0, list(range(self.envs)), follows, [observations], *columns, [finals])
        parts = [segment.of(envs) for envs in shares(range(self.envs), len(self.shards))]
        censuses = [shard.settle(part, priorities) for shard, part in zip(self.shards, parts, strict=True)]
        replies, is_last = [], False
        while not is_last:
            parts, [is_last, *_] = zip(*(shard.take(censuses) for shard in self.shards), strict=True)
            replies.append(merge(parts))
        return replies


@given(
    st.integers(0, 2**32),
    st.sampled_from([((3, 2), 0), ((4, 2), 1), ((2, 2), None)]),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(12, 40),
)
def test_each_sample_is_the_slow_formula_s_window(seed, layout, n_step, shards, steps, capacity):
    world = World(seed, 3, *layout, n_step=n_step, shards=shards, steps=steps, capacity=capacity)
    for _ in range(40 // steps):
        [batch] = world.play()
        for index, [name] in enumerate(batch.actions):
            t, n = divmod(name, 3)
            assert world.rows[t][n]["valid"] and t >= len(world.rows) - -(-capacity // 3)
            window = []
            for row in world.rows[t : t + n_step]:
                window.append(row[n])
                if row[n]["end"]:
                    break
            assert batch.rewards[index] == sum(0.5**k * cell["reward"] for k, cell in enumerate(window))
            assert (batch.observations[0][index] == world.shown(window[0]["before"])).all()
            if window[-1]["end"] == 1:
                assert batch.discounts[index] == 0
            else:
                assert batch.discounts[index] == 0.5 ** len(window)
                assert (batch.next_observations[0][index] == world.shown(window[-1]["after"])).all()


@given(
    st.integers(0, 2**32),
    st.sampled_from([((3, 2), 0), ((2, 2), None)]),
    st.sampled_from([0, 0.6]),
    st.integers(1, 30),
    st.lists(st.integers(0, 5), min_size=1, max_size=6),
)
def test_the_pieces_of_any_series_of_checkpoints_restore_the_shard(seed, layout, exponent, piece, gaps):
    world = World(seed, 3, *layout, n_step=3, steps=2, capacity=21, priority_exponent=exponent)
    [shard], pieces, since, priorities = world.shards, [], 0, []
    shard.piece = piece
    for gap in gaps:
        for _ in range(gap):
            [batch] = world.play(priorities)
            priorities = (
                [Priorities(batch.ids, 1 + world.rng.random(len(batch.ids)))] if len(batch.ids) else []
            )
        pieces = [each for each in pieces if each[1] > shard.held().start]
        new = [(wire.pack(each.content), each.until) for each in shard.save(since)]
        assert sum(until > 0 for _, until in new) <= -(-min(gap * 6 + 3, 21) // piece)
        pieces, since = pieces + new, shard.held().stop
    twin = copy.deepcopy(world)
    twin.shards = [ReplayShard(world.spec, world.task, 0)]
    for frame, _ in pieces:
        twin.shards[0].restore(wire.unpack(frame))
    for _ in range(5):
        assert (
            wire.encode(twin.play(priorities)[0]).tobytes()
            == wire.encode(world.play(priorities)[0]).tobytes()
        )


@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize("exponent", [0, 0.5])
def test_frequencies_match_the_probabilities_across_uneven_shards(shards, exponent):
    world = World(
        envs=4, jumps=False, shards=shards, capacity=32, batch_size=5_000, priority_exponent=exponent
    )
    first = world.play()[0]
    names, indices = np.unique(first.actions, return_index=True)
    values = (1 + names % 4) ** 4.0  # By environment, so that the shards' masses are far apart.
    replies = world.play([Priorities(first.ids[indices], values)])
    weights = np.append(values, [values.max()] * 16) ** exponent  # A new one has the highest so far.
    expected, drawn = weights / weights.sum(), np.concatenate([each.actions[:, 0] for each in replies])
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), expected, atol=0.003)
    np.testing.assert_allclose(replies[0].probabilities, expected[replies[0].actions[:, 0]])


def test_a_late_priority_does_not_land_on_the_slot_s_new_owner():
    world = World(jumps=False, capacity=24, batch_size=50, priority_exponent=1)
    [old], _, _ = world.play(), world.play(), world.play()
    [batch] = world.play([Priorities(old.ids, np.full(len(old.ids), 1e-9))])
    assert (batch.probabilities == 1 / 24).all() and len(set(batch.actions[:, 0])) == 24


@pytest.mark.parametrize(("numerator", "denominator"), [(1, 10), (1, 3), (29, 100), (7, 2)])
def test_updates_per_step_is_exact_after_the_warm_up_in_replies_of_bounded_size(
    monkeypatch, numerator, denominator
):
    monkeypatch.setattr(sizes, "REPLY_BYTES", 4_000)
    world, batches = World(shards=2, warmup=20, updates_per_step=numerator / denominator), 0
    for _ in range(60):
        replies = world.play()
        steps = sum(cell["valid"] for row in world.rows for cell in row)
        batches += sum(len(reply.ids) for reply in replies) / 4
        assert (replies[0].steps, batches) == (steps, max(steps - 20, 0) * numerator // denominator)
        assert max(len(reply.ids) for reply in replies) <= 40


def test_without_a_discount_no_next_observation_travels():
    assert World(gamma=0).play()[0].next_observations == []


def test_a_stack_of_four_frames_costs_one_frame_as_estimated():
    World().play()  # Numba's own memory is not the buffer's.
    tracemalloc.start()
    world = World(envs=2, shape=(4, 84, 84), ending=0.02, jumps=False, steps=50, capacity=1_000, warmup=10**6)
    for _ in range(25):
        world.play()
    world.rows.clear()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 7_056_000 < sizes.shard_bytes(world.spec, world.task) < used < 7_500_000


def stacked(transform):
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)
    space = spaces.Box(-np.inf, np.inf, transform(env.observation_space.low).shape)
    return gymnasium.wrappers.TransformObservation(env, transform, space)


@pytest.mark.parametrize(
    ("env", "axis"),
    [
        (lambda: stacked(np.asarray), 0),
        (lambda: stacked(np.transpose), 1),
        (lambda: stacked(lambda frames: frames[[1, 0, 2]]), None),
        (lambda: stacked(np.zeros_like), None),
        ("ALE/Pong-v5", 0),
    ],
)
def test_a_stack_is_recognised_by_what_the_environment_shows(env, axis):
    assert source_and_task(env)[1].stack_axes == (axis,)
