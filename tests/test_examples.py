import re
import shlex
import subprocess
import sys
from pathlib import Path

import mri
import obstacle
import pytest

import callboard
from callboard import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_mri_policy_beats_every_fixed_way_of_choosing(here):
    scores = mri.main(steps=12_000, actors=0, device="cpu", quiet=True)
    assert scores.pop("Double DQN") > max(scores.values()) + 1
    assert (here / "mri.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_gan_keeps_both_ways_round_the_obstacle_and_plain_cloning_hits_it(here):
    shares = obstacle.main(updates=2_000, actors=0, device="cpu", quiet=True)
    assert min(shares["GAN-BC"]["left"], shares["GAN-BC"]["right"]) > 0.15 > shares["GAN-BC"]["hit"]
    assert shares["plain cloning"]["hit"] > 0.5
    assert (here / "obstacle.png").stat().st_size > 10_000


def test_a2c_learns_on_public_names_alone(here, capsys):
    source = (ROOT / "examples/a2c.py").read_text()
    assert len(source.splitlines()) < 100 and re.findall(
        "(?m)^.*import callboard|^from callboard.*", source
    ) == ["from callboard import kit"]
    flags = "--env CartPole-v1 --steps 60_000 --learning-rate 3e-3 --eval-every 20_000 --actors 0 --out run"
    assert cli.main(["train", "a2c:A2C", *flags.split()]) == 0
    assert callboard.evaluate("run/best.safetensors").mean_return > 100
    assert (
        '"entropy"' in (here / "run/metrics.jsonl").read_text()
        and "Best evaluation" in capsys.readouterr().out
    )


def test_the_tutorial_s_commands_run_at_a_small_size(here):
    (here / "examples").symlink_to(ROOT / "examples")
    small = {"gan-bc": "--updates 20 --eval-episodes 1", "ppo": "--steps 64 --envs 1", "eval": "--episodes 1"}
    commands = re.findall(
        r"(?m)^(?:callboard|python) [^#\n]*", (ROOT / "docs/cloning-tutorial.md").read_text()
    )
    assert len(commands) >= 6
    for program, *words in map(shlex.split, commands):
        if program == "python":
            subprocess.run([sys.executable, *words, "--episodes", "2"], check=True)
        elif words[0] == "eval":
            assert cli.main([*words, *small["eval"].split()]) == 0
        else:
            assert cli.main([*words, *small.get(words[1], "--episodes 1").split(), "--actors", "0"]) == 0
    assert callboard.load("runs/tuned").spec.squash
