import numpy as np
import torch
from gymnasium import spaces
from torch.testing import assert_close

from callboard.core.distributions import Categorical, EpsilonGreedy, Gaussian
from callboard.core.inputs import Inputs
from callboard.core.networks import Dueling, Tanh
from callboard.core.spaces import Spaces
from callboard.core.specs import PolicySpec


def test_tanh_is_tanh_with_its_gradient():
    x = torch.tensor([-200.0, -3, -1e-3, 0, 0.5, 9, 200], requires_grad=True)
    assert_close(Tanh()(x), x.tanh())
    assert_close(torch.autograd.grad(Tanh()(x).sum(), x), torch.autograd.grad(x.tanh().sum(), x))


def test_uneven_choices_agree_with_torch_and_have_finite_gradients():
    outputs = torch.randn(7, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, actions = Categorical([2, 4]), torch.tensor([[1, 3]] * 7)
    first, second = (
        torch.distributions.Categorical(logits=part) for part in (outputs[:, :2], outputs[:, 4:])
    )
    entropy = first.entropy() + second.entropy()
    assert_close(
        ours.log_prob(outputs, actions), first.log_prob(actions[:, 0]) + second.log_prob(actions[:, 1])
    )
    assert_close(ours.entropy(outputs), entropy)
    assert_close(*(torch.autograd.grad(each.sum(), outputs) for each in (ours.entropy(outputs), entropy)))


def test_choices_are_sampled_at_their_probabilities_and_padding_never():
    ours, outputs = Categorical([2, 3]), torch.tensor([0.2, 0.8, 50, 0.5, 0.1, 0.4]).log().expand(40_000, 6)
    noise = torch.from_numpy(ours.noise(np.random.default_rng(0), 1, np.zeros(40_000))[0])
    first, second = ours.sample(outputs, noise).T
    assert_close(first.bincount() / 40_000, torch.tensor([0.2, 0.8]), atol=0.01, rtol=0)
    assert_close(second.bincount() / 40_000, torch.tensor([0.5, 0.1, 0.4]), atol=0.01, rtol=0)
    assert ours.mode(outputs[:1]).tolist() == [[1, 0]]


def test_a_mask_on_uneven_choices_leaves_the_entropy_of_the_rest_with_a_finite_gradient():
    ours, outputs = Categorical([2, 3]), torch.tensor([[1.0, 2, 9, 3, 4, 5]], requires_grad=True)
    masked = ours.masked(outputs, torch.tensor([[True, False, True, True, False]]))
    entropy = torch.distributions.Categorical(logits=outputs[:, 3:5]).entropy()
    assert ours.mode(masked).tolist() == [[0, 1]]
    assert_close(ours.entropy(masked), entropy)
    assert_close(*(torch.autograd.grad(each.sum(), outputs) for each in (ours.entropy(masked), entropy)))


def test_each_environment_explores_by_its_own_coin_on_its_rung_and_only_among_valid_actions():
    ours = EpsilonGreedy([4])
    ours.epsilon.fill_(0.6)
    ours.ladder.fill_(2)
    values = ours.masked(torch.tensor([1e6, -5, 7, -1e6]), torch.tensor([False, True, True, True]))
    noise = torch.from_numpy(ours.noise(np.random.default_rng(0), 40_000, np.array([0, 0.5, 1]))).float()
    actions = ours.sample(values, noise)[..., 0]
    for taken, epsilon in zip(actions.T, (0.6, 0.36, 0.216), strict=True):
        expected = torch.tensor([0, epsilon / 3, 1 - 2 * epsilon / 3, epsilon / 3])
        assert_close(taken.bincount() / 40_000, expected, atol=0.01, rtol=0)
    assert 0 not in actions and abs(np.corrcoef(actions.T != 2)[0, 1]) < 0.02


@torch.no_grad()
def test_a_dueling_head_adds_centred_advantages_to_the_value():
    head = Dueling(1, 3)
    head.weight.zero_()
    head.bias.copy_(torch.tensor([10.0, 1, 2, 6]))
    assert head(torch.ones(1, 1)).tolist() == [[8, 9, 13]]


@torch.no_grad()
def test_the_gaussian_agrees_with_torch():
    ours, means, deviations = Gaussian(2), torch.tensor([[1.0, -2]]).expand(40_000, 2), torch.tensor([0.5, 2])
    ours.log_std.copy_(deviations.log())
    actions = ours.sample(
        means, torch.from_numpy(ours.noise(np.random.default_rng(0), 1, np.zeros(40_000))[0]).float()
    )
    theirs = torch.distributions.Normal(means, deviations)
    assert_close(ours.log_prob(means, actions), theirs.log_prob(actions).sum(-1))
    assert_close(ours.entropy(means), theirs.entropy().sum(-1))
    assert_close(torch.std_mean(actions, 0), (deviations, means[0]), atol=0.03, rtol=0)


def test_each_kind_of_leaf_becomes_its_input():
    image = spaces.Box(0, 255, (40, 36, 3), np.uint8)
    space = spaces.Tuple([spaces.Box(-99, 99, (2, 1)), spaces.MultiDiscrete([2, 3], start=[5, -1]), image])
    inputs = Inputs(PolicySpec(Spaces.describe(space, spaces.Discrete(2)), (), "tanh", normalise=True))
    inputs[0].mean.fill_(1)
    inputs[0].scale.fill_(0.5)
    pixels = torch.arange(40 * 36 * 3).to(torch.uint8).view(1, 40, 36, 3)
    real, choice, channels_first = inputs([torch.tensor([[[3.0], [90]]]), torch.tensor([[6, -1]]), pixels])
    assert real.tolist() == [[1, 10]]
    assert choice.tolist() == [[0, 1, 1, 0, 0]]
    assert_close(channels_first, pixels.permute(0, 3, 1, 2))
