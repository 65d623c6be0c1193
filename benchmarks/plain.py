"""Each algorithm's update as plain, eager torch with fused Adam, on a batch that is on its device already.

Each function gives the update as a function of no arguments. None of them waits for the device.
"""

import copy
import itertools

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.functional import huber_loss, softplus


def mlp(widths, activation):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def descend(optimiser, loss, limit):
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], limit)
    optimiser.step()


def policy_gradient(shape, actions, is_discrete, rows, is_ppo=True):
    """Two 64×64 networks, or for images a shared Nature CNN."""
    if len(shape) == 3:
        convolutions = [nn.Conv2d(*each) for each in ((shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))]
        layers = [each for layer in convolutions for each in (layer, nn.ReLU())]
        cnn = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())
        networks = nn.ModuleList([nn.Linear(512, actions), nn.Linear(512, 1), cnn])
        seen = torch.randint(256, (rows, *shape), dtype=torch.uint8)
    else:
        networks = nn.ModuleList(mlp([*shape, 64, 64, outputs], nn.Tanh) for outputs in (actions, 1))
        cnn, seen = None, torch.randn(rows, *shape)
    networks.log_std = nn.Parameter(torch.zeros(actions))
    optimiser = torch.optim.Adam(networks.parameters(), 1e-5, fused=True)
    taken = torch.randint(actions, (rows,)) if is_discrete else torch.randn(rows, actions)
    old, advantages, returns = torch.randn(3, rows)

    def update():
        features = seen if cnn is None else cnn(seen / 255)
        if is_discrete:
            policy = Categorical(logits=networks[0](features), validate_args=False)
            log_probs = policy.log_prob(taken)
        else:
            policy = Normal(networks[0](features), networks.log_std.exp(), validate_args=False)
            log_probs = policy.log_prob(taken).sum(1)
        if is_ppo:
            ratio, standard = (log_probs - old).exp(), (advantages - advantages.mean()) / advantages.std()
            gain = torch.minimum(ratio * standard, ratio.clamp(0.8, 1.2) * standard)
        else:
            gain = log_probs * advantages
        error = (networks[1](features)[:, 0] - returns).square().mean()
        descend(optimiser, 0.25 * error - gain.mean() - 0.01 * policy.entropy().mean(), 0.5)

    return update


def double_dqn(observations, actions, rows):
    online = mlp([observations, 256, 256, actions], nn.ReLU)
    target, optimiser = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-5, fused=True)
    (seen, following), (rewards, discounts) = torch.randn(2, rows, observations), torch.rand(2, rows, 1)
    taken = torch.randint(actions, (rows, 1))

    def update():
        with torch.no_grad():
            best = online(following).argmax(1, keepdim=True)
            targets = rewards + discounts * target(following).gather(1, best)
        descend(optimiser, huber_loss(online(seen).gather(1, taken), targets), 10)

    return update


def gan(observations, actions, rows):
    generator, discriminator = (
        mlp([observations + actions, 256, 256, 256, outputs], lambda: nn.LeakyReLU(0.1))
        for outputs in (actions, 1)
    )
    own, follower = list(generator.parameters()), [each.detach().clone() for each in generator.parameters()]
    first, second = (
        torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999), fused=True)
        for each in (generator, discriminator)
    )
    real, noisy = torch.rand(2, rows, observations + actions)

    def update():
        fake = torch.cat([real[:, :observations], generator(noisy).tanh()], 1)
        first.zero_grad()
        softplus(-discriminator(fake)).mean().backward(inputs=own)
        first.step()
        second.zero_grad()
        (softplus(-discriminator(real)).mean() + softplus(discriminator(fake.detach())).mean()).backward()
        second.step()
        with torch.no_grad():
            torch._foreach_lerp_(follower, own, 0.005)

    return update
