import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from callboard.core import wire
from callboard.core.errors import RunError
from callboard.core.messages import STEP_FIELDS, Segment, Weights

dtypes = (
    npst.boolean_dtypes() | npst.integer_dtypes() | npst.unsigned_integer_dtypes() | npst.floating_dtypes()
)
plain = npst.arrays(dtypes, npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
arrays = plain | plain.map(np.transpose) | plain.filter(np.ndim).map(lambda array: array[::-2])
segments = st.builds(
    Segment,
    version=st.integers(0, 2**70),
    envs=st.lists(st.integers(0, 2**20), max_size=3),
    **dict.fromkeys(["follows", *STEP_FIELDS], arrays),
    **dict.fromkeys(["observations", "final_observations"], st.lists(arrays, max_size=2)),
)
states = st.recursive(
    st.none() | st.floats() | st.floats(width=32).map(np.float32) | st.integers() | st.binary() | arrays,
    lambda parts: st.lists(parts) | st.tuples(parts, parts) | st.dictionaries(st.integers(0, 9), parts),
    max_leaves=6,
)


def bits(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return type(value)(map(bits, value)) if isinstance(value, list | tuple) else repr(value)


@given(states)
def test_a_state_keeps_its_tuples_scalars_and_keys(state):
    assert bits(wire.unpack(wire.pack(state))) == bits(state)


@given(segments)
def test_any_segment_comes_back_bit_for_bit(segment):
    frame = wire.encode(segment)
    assert frame.dtype == np.uint8
    assert bits(vars(wire.decode(frame, Segment))) == bits(vars(segment))


@given(segments, st.floats(0, 1, exclude_max=True))
def test_a_cut_frame_is_refused(segment, share):
    frame = wire.encode(segment)
    with pytest.raises(RunError, match="no whole Segment"):
        wire.decode(frame[: int(share * len(frame))], Segment)


def test_a_frame_with_a_tail_or_of_another_kind_is_refused():
    frame = wire.encode(Weights(np.int64(3), {"w": np.ones(2)}))
    assert wire.decode(frame, Weights).version == 3
    with pytest.raises(RunError):
        wire.decode(np.append(frame, np.uint8(0)), Weights)
    with pytest.raises(RunError):
        wire.decode(frame, Segment)


def test_object_arrays_never_travel():
    with pytest.raises(TypeError):
        wire.encode(Weights(0, {"w": np.array([print])}))


def test_a_frame_may_pass_the_100_mib_of_a_streaming_unpacker():
    weights = Weights(0, {"w": np.ones(101 * 2**20, np.uint8)})
    assert wire.decode(wire.encode(weights), Weights).arrays["w"].sum() == 101 * 2**20
