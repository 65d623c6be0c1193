import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from callboard.learner.normalisers import Moments
from callboard.learner.returns import gae
from callboard.learner.schedules import scheduled


class Trajectories:
    def __init__(self, seed, steps, envs):
        rng = np.random.default_rng(seed)
        self.rewards, self.finals = rng.normal(size=(2, steps, envs))
        self.values = rng.normal(size=(steps + 1, envs))
        endings = rng.integers(7, size=(steps, envs))
        self.terminated, self.truncated = endings == 0, endings == 1

    def ours(self, gamma, lambda_):
        arrays = self.rewards, self.values, self.finals[self.truncated], self.terminated, self.truncated
        return gae(*map(torch.tensor, arrays), gamma, lambda_).numpy()

    def n_step_advantages(self, t, n, gamma):
        """For windows of 1, 2, ... steps, up to the end of the episode or the segment."""
        estimates = []
        for last in range(t, len(self.rewards)):
            rewards = sum(gamma ** (k - t) * self.rewards[k, n] for k in range(t, last + 1))
            bootstrap = self.finals[last, n] if self.truncated[last, n] else self.values[last + 1, n]
            bootstrap *= 0 if self.terminated[last, n] else gamma ** (last + 1 - t)
            estimates.append(rewards + bootstrap - self.values[t, n])
            if self.terminated[last, n] or self.truncated[last, n]:
                break
        return estimates


trajectories = st.builds(Trajectories, st.integers(0, 2**32), st.integers(1, 20), st.integers(1, 3))


@given(trajectories, st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_weighted_mean_of_n_step_advantages(data, gamma, lambda_):
    one_step, whole, mixed = data.ours(gamma, 0), data.ours(gamma, 1), data.ours(gamma, lambda_)
    for t, n in np.ndindex(data.rewards.shape):
        *shorter, longest = estimates = data.n_step_advantages(t, n, gamma)
        mean = sum((1 - lambda_) * lambda_**k * each for k, each in enumerate(shorter))
        expected = estimates[0], longest, mean + lambda_ ** len(shorter) * longest
        assert (one_step[t, n], whole[t, n], mixed[t, n]) == pytest.approx(expected, abs=1e-9)


def test_gae_on_worked_values():
    """The values 900 belong to the next episode, and must never be bootstrapped from."""
    rewards, values = torch.tensor([[1.0], [2], [3]]), torch.tensor([[10.0], [20], [900], [900]])
    terminated, truncated = torch.tensor([[False], [False], [True]]), torch.tensor([[False], [True], [False]])
    advantages = gae(rewards, values, torch.tensor([40.0]), terminated, truncated, 0.5, 0.5)
    assert advantages.flatten().tolist() == [(1 + 10 - 10) + 0.25 * 2, 2 + 20 - 20, 3 - 900]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_running_moments_are_those_of_all_the_rows(sizes):
    rows, moments = np.random.default_rng(0).normal(1e4, 3, (sum(sizes), 2)), Moments(2, torch.device("cpu"))
    for batch in torch.tensor(rows).split(sizes):
        moments.update(batch)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.deviation, rows.std(0), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [2, 2, 2, 2]), ("linear", [2, 1.01, 0.02, 0.02]), ("exponential", [2, 0.2, 0.02, 0.02])],
)
def test_schedules(schedule, expected):
    assert [scheduled(schedule, 2, 0.01, progress) for progress in (0, 0.5, 1, 3)] == pytest.approx(expected)
