import copy
import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted import Match, demonstrations, source_and_task
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from torch.testing import assert_close

import callboard
from callboard import GANBC, InputError
from callboard.core.messages import Demonstrations
from callboard.learner import cuda
from callboard.learner.pieces import Flat

LOW, HIGH = np.float32(np.arange(12) - 3), np.float32(2 * np.arange(12) - 2)
WIDE = functools.partial(Match, spaces.Box(LOW, HIGH), [0.8 * LOW + 0.2 * HIGH, 0.3 * LOW + 0.7 * HIGH])
NESTED = spaces.Dict(far=spaces.Box(0, 2000, (1,), np.float64), more=spaces.Tuple([spaces.MultiBinary(2)]))
CUES = [{"far": np.array([1000.0 + cue]), "more": (np.int8([0, 1]),)} for cue in (0, 1)]
CHOICES = functools.partial(Match, spaces.MultiDiscrete([2, 4], start=[5, 0]), [[5, 3], [6, 1]], NESTED, CUES)


def expert(env):
    return list(demonstrations(env, lambda match: match.answers[match.cue], episodes=40))


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 9), nn.LeakyReLU(0.1), nn.Linear(9, outputs))


@pytest.mark.parametrize(
    ("compile", "device"),
    [
        (False, "cpu"),
        pytest.param(True, "cpu", marks=pytest.mark.slow),
        pytest.param(True, "cuda", marks=pytest.mark.gpu),
    ],
)
@cuda.repeatable("float32")  # As in a run. TF32 products would move the weights by 0.004.
def test_whole_updates_agree_with_plain_torch_in_twelve_dimensions(compile, device):
    gan = GANBC(batch_size=8, hidden=(9,), learning_rate=0.01, tau=0.2)
    learner = gan.learner(source_and_task(WIDE, gan, dataset=expert(WIDE), compile=compile)[1], device)
    assert learner.compilation.compiled == compile, learner.compilation
    generator, discriminator = mlp(2 + 10, 12).append(nn.Tanh()), mlp(2 + 12, 1)
    Flat(generator).write(learner.engine.state.generator.parameters)
    Flat(discriminator).write(learner.engine.state.discriminator.parameters)
    follower, rng, losses = Flat(generator).read(), np.random.default_rng(0), []
    optimisers = [
        torch.optim.Adam(each.parameters(), 0.01, (0.5, 0.999)) for each in (generator, discriminator)
    ]
    cues, actions = rng.integers(2, size=40), np.float32(rng.uniform(-1, 1, (40, 12)))
    noises = torch.tensor(copy.deepcopy(learner.random).standard_normal((5, 8, 10))).float()
    for state, real, noise in zip(
        torch.eye(2)[cues].split(8), torch.tensor(actions).split(8), noises, strict=True
    ):
        fake = generator(torch.cat([state, noise], 1))
        fooling = softplus(-discriminator(torch.cat([state, fake], 1))).mean()
        optimisers[0].zero_grad()
        fooling.backward()
        optimisers[0].step()
        on_real, on_fake = (
            binary_cross_entropy_with_logits(
                discriminator(torch.cat([state, shown], 1)), torch.full((8, 1), label)
            )
            for shown, label in ((real, 1.0), (fake.detach(), 0.0))
        )
        optimisers[1].zero_grad()  # What the generator's loss left there must not move the discriminator.
        (on_real + on_fake).backward()
        optimisers[1].step()
        follower = 0.8 * follower + 0.2 * Flat(generator).read()
        losses.append([each.item() for each in (fooling, on_real, on_fake, on_real + on_fake)] + [0.01])

    progress, state = learner.update(Demonstrations(0, [cues], actions)), learner.engine.state
    assert progress.metrics == pytest.approx(
        dict(zip(GANBC.metrics, np.mean(losses, 0), strict=True)), abs=1e-5
    )
    ours = [
        each.cpu()
        for each in (state.generator.parameters, state.discriminator.parameters, learner.generate.read())
    ]
    assert_close(ours, [Flat(generator).read(), Flat(discriminator).read(), follower], atol=5e-5, rtol=0)


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize(("env", "mark"), [(WIDE, -4), (CHOICES, 0)], ids=["lopsided", "nested choices"])
def test_it_clones(train, env, mark, supervised):
    settings = {"updates": 600, "learning_rate": 1e-3, "tau": 0.02, "supervised": supervised}
    run = train(env, "gan-bc", dataset=expert(env), **settings)
    assert (
        callboard.evaluate(run.policy, env).mean_return >= mark
    )  # The middle of the bounds scores about −20.
    assert all(
        env().action_space.contains(run.policy.act(cue, rng=np.random.default_rng(0))) for cue in env().cues
    )


def test_it_trains_from_the_data_alone_and_then_plays_in_the_environment(train):
    run = train(None, "gan-bc", dataset=demonstrations("Pendulum-v1"), updates=7)
    assert (run.summary["updates"], run.summary["last_evaluation"]) == (7, None)
    with pytest.raises(InputError, match="Name an environment, with --env"):
        callboard.evaluate(run.folder)
    assert callboard.evaluate(run.folder, "Pendulum-v1", episodes=1).mean_length == 200


def test_the_last_and_the_best_evaluation_keep_their_own_names_and_policies(train, here):
    callboard.record(train("Pendulum-v1").policy, out="set", episodes=2, actors=0)
    metadata = json.loads((here / "set/data/metadata.json").read_text())
    (here / "set/data/metadata.json").write_text(
        json.dumps(metadata | {"ref_min_score": -2000, "ref_max_score": 0})
    )
    runs = [
        train("Pendulum-v1", "gan-bc", dataset="set", updates=350, learning_rate=0.1, tau=1, seed=s)
        for s in range(3)
    ]
    assert any(run.summary["best_evaluation"]["updates"] < 350 for run in runs)
    for seed, run in enumerate(runs):
        last, best = run.summary["last_evaluation"], run.summary["best_evaluation"]
        for file, score in (("policy", last), ("best", best)):
            again = callboard.evaluate(run.folder / f"{file}.safetensors", episodes=3, seed=seed)
            assert again.mean_return == score["mean_return"] <= best["mean_return"]
        assert (last["updates"], last["normalised_score"]) == (
            350,
            pytest.approx(100 + last["mean_return"] / 20),
        )


def test_a_dataset_and_steps_are_refused_where_they_mean_nothing(train):
    with pytest.raises(InputError, match="takes no --dataset"):
        train(WIDE, dataset=expert(WIDE))
    with pytest.raises(InputError, match="with --updates"):
        train(WIDE, "gan-bc", dataset=expert(WIDE), steps=5)
