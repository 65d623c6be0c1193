import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.replay.sum_tree import SumTree


@given(st.integers(1, 700), st.integers(0, 2**32))
def test_it_agrees_with_a_running_sum(slots, seed):
    rng, tree, naive = np.random.default_rng(seed), SumTree(slots), np.zeros(slots)
    for _ in range(5):
        places, weights = rng.integers(slots, size=30), rng.integers(0, 4, 30).astype(float)
        tree.set(places, weights)
        for place, weight in zip(places, weights, strict=True):
            naive[place] = weight
        targets = np.arange(0, naive.sum(), 0.5)
        assert tree.total == naive.sum()
        assert tree.find(targets).tolist() == naive.cumsum().searchsorted(targets, "right").tolist()


def test_no_empty_slot_is_found_after_a_million_updates():
    rng, tree = np.random.default_rng(0), SumTree(5_000)
    for _ in range(1_000):
        tree.set(rng.integers(5_000, size=1_000), 10.0 ** rng.uniform(-12, 12, 1_000))
    tree.set(np.arange(5_000), np.where(np.arange(5_000) % 997 == 3, 1e-9, 0))
    assert tree.total == pytest.approx(6e-9, rel=1e-12)
    targets = np.append(rng.random(100_000) * tree.total, [0, tree.total, 2 * tree.total])
    assert set(tree.find(targets).tolist()) == set(range(3, 5_000, 997))
