"""Active MRI acquisition with Double DQN, after Pineda et al. (2020).

    python examples/mri.py    # trains, prints the comparison and draws it in mri.png

A scanner measures an image one k-space column at a time, and time allows only a few. Each phantom has ribs
whose spacing follows the width of its body, so the columns that matter depend on what has been seen so far.
"""

import argparse

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
from gymnasium import spaces

import callboard

SIDE = 64
COLUMNS = SIDE // 2 + 1  # The image is real, so a column also gives its mirror image.
GIVEN, BUDGET = 3, 8  # The lowest frequencies come free. The agent picks the rest.
Y, X = np.ogrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]


def phantom(rng):
    def ellipse(x, y, width, height):
        return np.clip(6 * (1 - ((X - x) / width) ** 2 - ((Y - y) / height) ** 2), 0, 1)

    width, height = rng.uniform(0.4, 0.95), rng.uniform(0.6, 0.95)
    image = 0.5 + 0.25 * np.cos(10 * np.pi * X / width + rng.uniform(0, 2 * np.pi))
    for _ in range(3):
        organ = ellipse(*rng.uniform(-0.4, 0.4, 2) * (width, height), *rng.uniform(0.1, 0.3, 2))
        image = image + rng.uniform(-0.2, 0.2) * organ
    return image * ellipse(0, 0, width, height)


class Scanner(gymnasium.Env):
    """The reward is the gain in the reconstruction's PSNR, in dB. Each column can be measured once."""

    observation_space = spaces.Dict(
        energy=spaces.Box(0, 20, (COLUMNS,)), action_mask=spaces.MultiBinary(COLUMNS)
    )
    action_space = spaces.Discrete(COLUMNS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = phantom(self.np_random)
        self.k_space, self.measured = np.fft.rfft2(self.image), np.arange(COLUMNS) < GIVEN
        self.energy = np.log1p(np.linalg.norm(self.k_space, axis=0)).astype(np.float32)
        self.psnr = self.quality()
        return self.observation(), {}

    def step(self, action):
        if self.measured[action]:
            raise ValueError(f"Column {action} has been measured already.")
        self.measured[action], before = True, self.psnr
        self.psnr = self.quality()
        return self.observation(), self.psnr - before, bool(self.measured.sum() == GIVEN + BUDGET), False, {}

    def observation(self):
        return {"energy": self.energy * self.measured, "action_mask": (~self.measured).astype(np.int8)}

    def reconstruction(self):
        return np.fft.irfft2(self.k_space * self.measured)

    def quality(self):
        return -10 * np.log10(np.mean((self.reconstruction() - self.image) ** 2))


def scan(choose, seed):
    """The PSNR after each column, and the scanner as it ends."""
    scanner = Scanner()
    observation, _ = scanner.reset(seed=seed)
    curve = [scanner.psnr]
    for _ in range(BUDGET):
        observation = scanner.step(choose(observation))[0]
        curve.append(scanner.psnr)
    return curve, scanner


def compare(policy, images=200):
    """Each way of choosing, with its scans of the same fresh images."""
    rng = np.random.default_rng(0)
    usual_energy = np.mean(
        [scan(lambda seen: seen["action_mask"].argmax(), seed)[1].energy for seed in range(200)], 0
    )
    ways = {
        "Double DQN": policy.act,
        "highest mean energy first": lambda seen: (usual_energy * seen["action_mask"]).argmax(),
        "lowest frequency first": lambda seen: seen["action_mask"].argmax(),
        "random": lambda seen: rng.choice(seen["action_mask"].nonzero()[0]),
    }
    return {name: [scan(choose, 1_000 + image) for image in range(images)] for name, choose in ways.items()}


def draw(scans, file):
    layout = [["curves", "curves", *(f"{name} {row}" for name in ("phantom", *scans))] for row in range(2)]
    figure, axes = plt.subplot_mosaic(layout, figsize=(15, 4.6), layout="constrained")
    for name, results in scans.items():
        axes["curves"].plot(np.mean([curve for curve, _ in results], 0), label=name)
        for row, (curve, scanner) in enumerate(results[:2]):
            for key, image, title in (
                (name, scanner.reconstruction(), f"{name}\n{curve[-1]:.1f} dB"),
                ("phantom", scanner.image, "phantom"),
            ):
                axes[f"{key} {row}"].imshow(image, cmap="gray", vmin=0, vmax=1)
                axes[f"{key} {row}"].set_title(title, size=10)
                axes[f"{key} {row}"].axis("off")
    axes["curves"].set(xlabel="columns chosen", ylabel="mean PSNR (dB)")
    axes["curves"].legend()
    figure.savefig(file)


def main(**settings):
    # As in the paper, γ = 0: the column that gains most now is a good choice.
    ddqn = callboard.DDQN(gamma=0, hidden=(128, 128), learning_rate=2e-3, max_grad_value=1)
    scans = compare(callboard.train(ddqn, Scanner, **settings).policy)
    scores = {name: np.mean([curve[-1] for curve, _ in results]) for name, results in scans.items()}
    for name, score in scores.items():
        print(f"{score:.2f} dB  {name}")
    draw(scans, "mri.png")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=40_000)
    main(**vars(parser.parse_args()))
