"""The manual's commands and snippets run, at a small size and without Ray."""

import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import generate
import numpy as np
import pytest
import torch

import callboard
from callboard import cli, training
from callboard.runtime import tuning

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
BLOCK = re.compile(r"(?ms)^```(sh|python)\n(.*?)^```")
MAZE = (
    "import gymnasium\ndef make(size):\n    return gymnasium.make('MountainCar-v0', max_episode_steps=size)\n"
)


def test_the_generated_pages_are_current():
    for name, text in generate.pages().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.fixture
def small(here, monkeypatch):
    def prepare(algorithm, env=None, original=training.prepare, **settings):
        small = {"steps": 64, "envs": 2, "rollout_steps": 16, "actors": 0, "address": None, "device": "cpu"}
        return original(algorithm, env, **settings | small)

    def in_turn(trials, where, device, stop_early, ended):
        for trial in trials[:2]:
            trial.job()
            ended(trial.name, 0)

    monkeypatch.setattr(training, "prepare", prepare)
    monkeypatch.setattr(tuning, "run", in_turn)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "maze", raising=False)
    (here / "maze.py").write_text(MAZE)
    (here / "mine.toml").write_text("gamma = 0.9")


@pytest.mark.parametrize(
    "page",
    [
        p
        for p in PAGES
        if re.search(r"(?m)^callboard |^```python", p.read_text()) and "tutorial" not in p.name
    ],
    ids=lambda page: page.name,
)
def test_commands_and_snippets_run(small, page):
    text, seen = page.read_text(), np.zeros(4)
    for run, env in (("runs/cartpole", "CartPole-v1"), ("runs/cheetah", "HalfCheetah-v5")):
        if run in text and not re.search(rf"(?m)--out {run}$", text):
            callboard.train("ppo", env, out=run, quiet=True)
    names = {"callboard": callboard, "torch": torch, "wandb": mock.MagicMock(), "mlflow": mock.MagicMock()}
    names |= {"observation": seen, "observations": seen[None], "mask": [1, 0]}
    for language, block in BLOCK.findall(text):
        if language == "python":
            exec(block, names)
        for line in re.findall(r"(?m)(?:^|&& |^exec )callboard (.*)", block):
            words = shlex.split(line, comments=True)
            less = {"record": ["--episodes=1", "--actors=0"], "eval": ["--episodes=1"]}.get(words[0], [])
            assert cli.main([*words, *less]) == 0, line
