import functools

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Shelf, Steady, source_and_task

from callboard import PPO
from callboard.actors.actor import Actor, Arrival
from callboard.core import wire
from callboard.core.messages import Weights
from callboard.core.specs import RolloutSpec
from callboard.replay.rollout import join


class Company:
    """Two actors, and the lanes' states as a driver would keep them."""

    def __init__(self, env, whole=False):
        source, self.task, self.weights = prepared(env)
        spec = RolloutSpec(1000 if whole else 9, whole)
        self.actors = [Actor(source, self.task, PPO().policy(self.task), spec) for _ in range(2)]
        self.places, self.states, self.obstacles = {}, {}, []

    def play(self, places, seconds=60):
        """One round, with lane i on actor `places[i]`."""
        segments, episodes = [], []
        for index, actor in enumerate(self.actors):
            lanes = [lane for lane, place in zip(self.task.lanes(), places, strict=False) if place == index]
            actor.release([start for start in actor.homes if start not in [lane.start for lane in lanes]])
            new = [
                Arrival(lane, self.states.get(lane.start)) for lane in lanes if lane.start not in actor.homes
            ]
            self.obstacles += actor.host(new, seconds)
            some, collected = actor.collect(lanes, self.weights)
            segments, episodes = segments + some, episodes + collected.episodes
            for start, state in wire.unpack(wire.pack(collected.states)).items():
                if state["has_earlier_actions"]:
                    state["actions"] = self.states[start]["actions"] + state["actions"]
                self.states[start] = state
        return join(segments), sorted(episodes)


@functools.cache
def prepared(env):
    source, task = source_and_task(env, envs=5, tile=4)
    weights = Weights(0, PPO().learner(task, "cpu").weights())
    weights.arrays["head.weight"] *= 30
    return source, task, weights


def stacked():
    return gymnasium.wrappers.FrameStackObservation(gymnasium.make("Restorable-v0"), 2)


@pytest.mark.parametrize(
    ("env", "whole"),
    [
        ("CartPole-v1", False),
        ("Taxi-v4", False),
        ("Hopper-v5", False),
        ("LunarLanderContinuous-v3", False),
        ("Restorable-v0", False),
        (stacked, False),
        (functools.partial(Shelf, "method"), True),
    ],
)
@settings(max_examples=4)
@given(st.lists(st.lists(st.integers(0, 1), min_size=5, max_size=5), min_size=14, max_size=14), st.randoms())
def test_lanes_that_move_at_random_collect_what_they_would_have_at_home(env, whole, moves, random):
    calm, restless = Company(env, whole), Company(env, whole)
    for places in moves:
        random.shuffle(places)
        (expected, ended), (segment, episodes) = calm.play([0] * 5), restless.play(places)
        for name in ("actions", "log_probs", "rewards", "terminated", "truncated"):
            np.testing.assert_array_equal(*(getattr(each, name)[each.valid] for each in (segment, expected)))
        np.testing.assert_equal(segment.final_observations, expected.final_observations)
        assert episodes == ended and segment.follows.all()
    assert not restless.obstacles


@pytest.mark.parametrize(
    ("env", "seconds", "obstacle"),
    [
        ("Drifting-v0", 60, "led elsewhere"),
        ("CountingNextStep-v0", 60, "native vector form has no get_state"),
        (Steady, 0, "would take over --rebuild-seconds 0"),
    ],
)
def test_a_lane_that_cannot_be_rebuilt_starts_afresh_and_says_why(env, seconds, obstacle):
    company = Company(env)
    for _ in range(3):
        company.play([0] * 5)
    segment, _ = company.play([1, 0, 0, 0, 0], seconds)
    [reason] = company.obstacles
    assert obstacle in reason
    assert segment.follows.tolist() == [env >= len(company.task.lanes()[0]) for env in range(5)]
    assert company.play([1, 0, 0, 0, 0])[0].follows.all()


def test_every_environment_is_closed_once_however_it_moved(tmp_path):
    company = Company(functools.partial(Steady, log=tmp_path / "log"))
    for places in ([0, 0, 0, 1, 1], [1, 0, 1, 0, 1], [1] * 5):
        company.play(places)
    for actor in company.actors:
        actor.close()
    marks = (tmp_path / "log").read_text()
    assert marks.count("+") == marks.count("-") >= 10
