import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from callboard import InputError
from callboard.core.spaces import ActionMap, Spaces

LARGEST = np.finfo(np.float32).max


def action_map(space):
    return ActionMap(Spaces.describe(spaces.Discrete(2), space).action)


def test_each_real_dimension_is_stretched_onto_its_own_bounds():
    low, high = np.float32([0, -3, -np.inf, 5, -LARGEST]), np.float32([10, -1, np.inf, np.inf, LARGEST])
    mapped = action_map(spaces.Box(low, high))(np.float32([[-1] * 5, [0.5] * 5, [7] * 5]))
    assert mapped.tolist() == [[0, -3, -1, 5, -1], [7.5, -1.5, 0.5, 5.5, 0.5], [10, -1, 7, 12, 7]]


@given(
    st.floats(-1e6, 1e6, width=32),
    st.floats(1, 1e6, width=32),
    st.floats(allow_nan=False, allow_infinity=False, width=32),
    st.sampled_from([np.float32, np.float64, np.int32]),
)
def test_a_real_action_always_lies_in_its_space(low, span, action, dtype):
    space = spaces.Box(dtype(low), dtype(low + span), (2, 1), dtype)
    assert space.contains(action_map(space)(np.full((1, 2), action, np.float32))[0])


def test_choices_keep_their_start_shape_and_dtype():
    space = spaces.MultiDiscrete([[2, 3]], start=[[-1, 5]], dtype=np.int8)
    mapped = action_map(space)(np.array([[0, 2]]))[0]
    assert mapped.tolist() == [[-1, 7]] and space.contains(mapped)


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (spaces.Dict(note=spaces.Text(5)), spaces.Discrete(2), "observation space holds a Text"),
        (spaces.Discrete(2), spaces.Tuple([spaces.Discrete(2)]), "action space .* is nested"),
        (spaces.Dict(), spaces.Discrete(2), "is empty"),
    ],
)
def test_other_spaces_are_refused_by_name(observation, action, message):
    with pytest.raises(InputError, match=message):
        Spaces.describe(observation, action)
