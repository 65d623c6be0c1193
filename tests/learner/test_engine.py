"""A toy adversarial problem: a generator steps, and then a discriminator does, each with its own Adam."""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.testing import assert_close

from callboard import RunError
from callboard.core.networks import has_bfloat16
from callboard.learner import compiler, products
from callboard.learner.engine import Engine, Result
from callboard.learner.pieces import Adam, Flat, gradient

WAYS = [
    pytest.param((False, "cpu"), id="eager"),
    pytest.param((True, "cpu"), id="compiled"),
    pytest.param((True, "cuda"), id="gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def with_onednn(monkeypatch):
    """Its product runs on any processor, and is only slower on some."""
    monkeypatch.setattr(products, "has_avx512", lambda: True)


class Toy:
    """Its products are large enough to reach both of the rewrites in `products`."""

    def __init__(self, compile, device):
        torch.manual_seed(0)
        self.generator = nn.Linear(3, 2).to(device)
        layers = nn.Linear(2, 128), nn.Tanh(), nn.Linear(128, 96), nn.Tanh(), nn.Linear(96, 1)
        self.discriminator = nn.Sequential(*layers).to(device)
        self.generate, self.judge = Flat(self.generator), Flat(self.discriminator)
        self.batches = {
            "real": torch.randn(6, 256, 2, device=device) + 3,
            "noise": torch.randn(6, 256, 3, device=device),
            "stop": torch.zeros(6, 256, dtype=torch.bool, device=device),
        }
        state = Adam.start(self.generate.read()), Adam.start(self.judge.read())
        example = {name: leaf[0] for name, leaf in self.batches.items()}
        task = SimpleNamespace(compile=compile, precision="float32", threads=None, demonstrations=0)
        self.engine = Engine(self.step, state, example, ("rate",), task, planned_updates=0)
        assert self.engine.compilation.compiled == compile, self.engine.compilation

    def step(self, state, batch, now):
        generator, discriminator = state

        def fool(parameters):
            fake = self.generate(parameters, batch["noise"])
            loss = softplus(-self.judge(discriminator.parameters, fake)).mean()
            return loss, (loss, fake.detach())

        def tell(parameters):
            scores = self.judge(parameters, batch["real"])
            loss = softplus(-scores).mean() + softplus(self.judge(parameters, fake)).mean()
            return loss, (loss, scores[:, 0])

        gradients, (fooling, fake) = gradient(fool, generator.parameters)
        generator = generator.step(gradients, now["rate"], betas=(0.5, 0.999), epsilon=1e-5)
        gradients, (telling, scores) = gradient(tell, discriminator.parameters)
        discriminator = discriminator.step(gradients, now["rate"] / 2, epsilon=1e-5)
        metrics = {"fooling": fooling, "telling": telling}
        return Result((generator, discriminator), metrics, {"scores": scores}, batch["stop"][0])

    def plain_torch(self, rates):
        generator, discriminator = copy.deepcopy((self.generator, self.discriminator))
        first = torch.optim.Adam(generator.parameters(), betas=(0.5, 0.999), eps=1e-5)
        second = torch.optim.Adam(discriminator.parameters(), eps=1e-5)
        losses, scores = [], []
        for real, noise, rate in zip(self.batches["real"], self.batches["noise"], rates, strict=False):
            first.param_groups[0]["lr"], second.param_groups[0]["lr"] = rate, rate / 2
            first.zero_grad()
            fake = generator(noise)
            losses.append(softplus(-discriminator(fake)).mean())
            losses[-1].backward()
            first.step()
            second.zero_grad()
            scores.append(discriminator(real)[:, 0])
            (softplus(-scores[-1]).mean() + softplus(discriminator(fake.detach())).mean()).backward()
            second.step()
        return [Flat(generator).read(), Flat(discriminator).read()], torch.stack(losses), torch.stack(scores)

    def run(self, updates, rate):
        return self.engine.run({name: leaf[updates] for name, leaf in self.batches.items()}, {"rate": rate})

    def parameters(self):
        return [adam.parameters for adam in self.engine.state]


@pytest.fixture(params=WAYS)
def toy(request):
    return Toy(*request.param)


def test_two_optimisers_in_turn_agree_with_plain_torch(toy):
    parameters, losses, scores = toy.plain_torch([0.01] * 3 + [0.002] * 3)
    outputs = [toy.run(slice(0, 3), 0.01), toy.run(slice(3, 6), 0.002)]
    progress = toy.engine.finish_round()
    assert_close(toy.parameters(), parameters, atol=2e-5, rtol=0)
    assert_close(torch.cat([each["scores"] for each in outputs]), scores, atol=1e-4, rtol=0)
    assert (progress.updates, progress.metrics["fooling"]) == (
        6,
        pytest.approx(losses.mean().item(), rel=1e-4),
    )


def test_a_stop_holds_for_the_rest_of_the_round_only(toy):
    toy.batches["stop"][2] = True
    toy.run(slice(0, 4), 0.01)
    toy.run(slice(4, 6), 0.01)
    assert toy.engine.finish_round().updates == 2
    assert_close(toy.parameters(), toy.plain_torch([0.01] * 2)[0], atol=2e-5, rtol=0)
    toy.run(slice(3, 6), 0.01)
    assert toy.engine.finish_round().updates == 3


def test_an_update_that_is_not_finite_never_reaches_the_state(toy):
    toy.batches["real"][2, 0, 0] = torch.nan
    toy.run(slice(0, 6), 0.01)
    with pytest.raises(RunError, match=r"Update 3 .* not finite in: telling\."):
        toy.engine.finish_round()
    assert_close(toy.parameters(), toy.plain_torch([0.01] * 2)[0], atol=2e-5, rtol=0)


def test_weights_that_are_not_finite_end_the_round_though_its_metrics_are(toy):
    toy.run(slice(0, 1), torch.inf)
    with pytest.raises(RunError, match="new weights or gradients were not finite"):
        toy.engine.finish_round()


def test_batches_of_another_shape_are_refused(toy):
    toy.batches["real"] = toy.batches["real"][:, :100]
    with pytest.raises(ValueError, match="don't match"):
        toy.run(slice(0, 6), 0.01)


def test_a_second_compilation_comes_from_the_cache_unless_a_constant_differs(monkeypatch):
    def build(constant):
        table = torch.full((20,), constant)
        return compiler.build(lambda inputs: [inputs[0] * table], [torch.ones(20)], torch.float32)

    assert build(2.0)([torch.ones(20)])[0].sum() == 40
    monkeypatch.setattr(torch._inductor, "aot_compile", lambda *args, **options: 1 / 0)
    assert build(2.0)([torch.ones(20)])[0].sum() == 40
    with pytest.raises(compiler.CannotCompile, match="ZeroDivisionError"):
        build(3.0)


def test_functions_that_differ_in_any_way_have_different_keys():
    first, second = torch.zeros(3), torch.ones(3)

    def key(function):
        inputs = [torch.ones(3), torch.ones(3)]
        with compiler._Transcript(inputs) as transcript:
            transcript.note(function(*inputs))
        return transcript.digest.hexdigest()

    functions = [
        lambda a, b: [a - b],
        lambda a, b: [b - a],
        lambda a, b: [a - a],
        lambda a, b: [a - b, a],
        lambda a, b: [a - b, b],
        lambda a, b: [torch.sub(a, b, alpha=2)],
        lambda a, b: [a.copy_(a - b)],
        lambda a, b: [a * 0.1],
        lambda a, b: [a * 0.10000001],
        lambda a, b: [a * first],
        lambda a, b: [a * second],
        lambda a, b: [a * torch.tensor(2.0)],
        lambda a, b: [a * torch.tensor(3.0)],
        lambda a, b: [gradient(lambda x: ((x * b).exp().sum(), None), a)[0]],
    ]
    keys = list(map(key, functions))
    assert len(set(keys)) == len(keys) and keys == list(map(key, functions))


@pytest.mark.parametrize("precision", [torch.float32, *[torch.bfloat16] * has_bfloat16(torch.device("cpu"))])
@pytest.mark.parametrize("shape", [(128, 256, 100), (50, 1, 9), (50, 8, 9), (50, 40, 3), (40, 9, 12)])
def test_each_kernel_for_a_product_gives_the_product(shape, precision):
    (rows, inner, columns), generator = shape, torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, generator=generator) for size in ((rows, inner), (inner, columns)))
    left = left.t().contiguous().t() if columns == 12 else left
    result = products.decompositions(precision)[torch.ops.aten.mm.default](left, right)
    is_rounded = precision == torch.bfloat16 and inner == 256
    assert_close(result.double(), left.double() @ right.double(), rtol=0, atol=0.4 if is_rounded else 1e-4)


def test_without_avx512_a_large_product_stays_torch_s_own(monkeypatch):
    monkeypatch.setattr(products, "has_avx512", lambda: False)
    product = products.decompositions(torch.float32)[torch.ops.aten.mm.default]
    assert product(torch.ones(128, 256), torch.ones(256, 100)) is NotImplemented


def test_adam_s_moments_never_become_subnormal_and_a_nan_stays_one():
    adam, rate = Adam.start(torch.zeros(2)), torch.tensor(1e-3)
    for gradients in (torch.tensor([1.0, torch.nan]), *torch.zeros(1000, 2)):
        adam = adam.step(gradients, rate, betas=(0.9, 0.9))
        for moment in (adam.mean, adam.square):
            assert not 0 < moment[0] < torch.finfo().tiny and moment[1].isnan()


def test_only_a_long_run_is_worth_compiling():
    assert not compiler.pays(updates=4_000, rows=256, parameters=9_000)
    assert compiler.pays(updates=150_000, rows=64, parameters=9_000)
    assert compiler.pays(updates=12_000, rows=128, parameters=70_000)


def test_without_a_compiler_training_goes_on_and_says_so_once(here):
    command = "-m callboard train ppo --env CartPole-v1 --steps 100 --compile --actors 0 --quiet --out r"
    environment = os.environ | {"CXX": "/nonexistent/g++", "XDG_CACHE_HOME": str(here)}
    done = subprocess.run([sys.executable, *command.split()], env=environment, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 0 and line.startswith("Training uncompiled, because there is no C++ compiler")
    assert "compile = false" in (here / "r/config.toml").read_text()
