"""Generated spaces, from the environment through the wire and an update to a stored policy."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted import rounds

import callboard
from callboard.core import policy_file, wire
from callboard.core.inputs import Pixels
from callboard.core.messages import Segment
from callboard.core.spaces import Spaces

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
whole = st.sampled_from([np.int8, np.int32, np.int64])
discrete = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-9, 9), dtype=whole)
multi_discrete = shapes.filter(len).flatmap(
    lambda shape: st.builds(
        lambda seed, dtype: spaces.MultiDiscrete(
            np.random.default_rng(seed).integers(1, 5, shape),
            dtype,
            start=np.random.default_rng(seed).integers(-9, 9, shape),
        ),
        st.integers(0, 99),
        whole,
    )
)
binary = st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(len))
reals = st.builds(
    spaces.Box,
    st.sampled_from([-np.inf, -7.25, 0.1]),
    st.sampled_from([np.inf, 0.3, 900.0]),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64]),
)
integers = st.builds(
    spaces.Box,
    st.just(0),
    st.just(99),
    shapes,
    whole | st.sampled_from([np.uint8, np.uint16, np.uint32, np.uint64]),
)
flags = st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(np.bool_))
images = st.sampled_from([(36, 36), (2, 36, 37), (37, 36, 3), (2, 36, 36, 3)]).map(
    lambda shape: spaces.Box(0, 255, shape, np.uint8)
)
action_spaces = discrete | multi_discrete | binary | reals | integers
observation_spaces = st.recursive(
    action_spaces | flags | images,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b c", "ü/", "~array"]), parts, min_size=1, max_size=3).map(
            spaces.Dict
        )
    ),
    max_leaves=4,
)


class Sampling(gymnasium.Env):
    def __init__(self, observation_space, action_space, shown):
        self.observation_space, self.action_space, self.shown = observation_space, action_space, shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(999)))
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.show(), 1.0, False, self.np_random.random() < 0.3, {}

    def show(self):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(observation_spaces, action_spaces, st.sampled_from(["ppo", "reinforce", "ddqn"]))
def test_any_space_survives_the_wire_trains_and_is_stored(train, observation_space, action_space, algorithm):
    shown = []
    make = functools.partial(Sampling, observation_space, action_space, shown)
    _, segment, _ = rounds(make, callboard.PPO(rollout_steps=1, initial_std=5), 0, envs=1)
    received = wire.decode(wire.encode(segment), Segment)
    features = Spaces.describe(observation_space, action_space).features
    for leaf, array in zip(features, received.observations, strict=True):
        np.testing.assert_array_equal(array[-1, 0], np.asarray(leaf.pick(shown[-1])), strict=True)

    algorithm = "ppo" if isinstance(action_space, spaces.Box) and algorithm == "ddqn" else algorithm
    run = train(
        make, algorithm, steps=34, envs=1, hidden=[4], **{"minibatch_size": 16} if algorithm != "ddqn" else {}
    )
    loaded = callboard.load(run.folder)
    batch = gymnasium.vector.utils.concatenate(
        observation_space, shown[-3:], gymnasium.vector.utils.create_empty_array(observation_space, 3)
    )
    np.testing.assert_array_equal(loaded.act(batch), run.policy.act(batch), strict=True)
    assert loaded.spec == run.policy.spec and len(loaded.act(batch)) == 3
    assert action_space.contains(loaded.act(shown[-1], rng=np.random.default_rng(0)))
    assert policy_file.to_bytes(loaded) == policy_file.to_bytes(run.policy)


def test_each_layout_of_an_image_becomes_the_same_channels():
    planes = torch.arange(6 * 36 * 40).to(torch.uint8).view(1, 6, 36, 40)
    stack = planes.view(1, 2, 3, 36, 40)
    for image in (planes, planes.permute(0, 2, 3, 1), stack, stack.permute(0, 1, 3, 4, 2)):
        [leaf] = Spaces.describe(spaces.Box(0, 255, image.shape[1:], np.uint8), spaces.Discrete(2)).features
        assert torch.equal(Pixels(leaf)(image), planes)


class Awkward(gymnasium.Env):
    """Offset actions, and a nested float64 observation far from zero, always in the same array."""

    observation_space = spaces.Dict(
        inner=spaces.Dict(level=spaces.Box(-np.inf, np.inf, (1,), np.float64)),
        pair=spaces.Tuple([spaces.Discrete(2, start=4)]),
    )
    action_space = spaces.Discrete(3, start=-7)

    def __init__(self):
        self.level = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.steps = float(action + 507 == self.level[0]), self.steps + 1
        return self.show(), reward, self.steps == 5, False, {}

    def show(self):
        self.level[0] = 500 + self.np_random.integers(3)
        return {"inner": {"level": self.level}, "pair": (4,)}


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 12_000), ("reinforce", 60_000), ("ddqn", 3_000)])
def test_default_settings_learn_an_awkward_task(here, algorithm, steps):
    run = callboard.train(algorithm, Awkward, steps=steps, actors=0, device="cpu", quiet=True)
    assert callboard.evaluate(run.policy, Awkward).mean_return == 5
