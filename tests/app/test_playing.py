import gymnasium
import imageio.v2
import minari
import numpy as np
import pytest
from gymnasium import spaces
from scripted import Steady

import callboard
from callboard import InputError, RunError, cli


class Noise(gymnasium.Env):
    """Images that JPEG would ruin."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8), more=spaces.Tuple([spaces.Discrete(9, start=2)])
    )
    action_space = spaces.Box(3, 5, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        return self.show(), float(action[0]), self.np_random.random() < 0.2, self.np_random.random() < 0.2, {}

    def show(self):
        return {
            "image": self.np_random.integers(256, size=(36, 36, 3), dtype=np.uint8),
            "more": (self.np_random.integers(2, 11),),
        }


def test_minari_reads_back_exactly_what_was_played(train, here, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(here / "root"))
    policy = train(Noise, steps=8, rollout_steps=2).policy
    score = callboard.record(policy, Noise, out="root/mine/noise-v0", episodes=23, actors=0)
    assert score == callboard.evaluate(policy, Noise, episodes=23)
    dataset, env = minari.load_dataset("mine/noise-v0"), Noise()
    assert (len(dataset), dataset.spec.dataset_id, dataset.observation_space) == (
        23,
        "mine/noise-v0",
        env.observation_space,
    )
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(23)), strict=True):
        seen = [env.reset(seed=metadata["seed"])[0]]
        for t, action in enumerate(episode.actions):
            np.testing.assert_allclose(action, policy.act(seen[-1]), atol=1e-5)
            observation, reward, terminated, truncated, _ = env.step(action)
            stored = episode.rewards[t], episode.terminations[t], episode.truncations[t]
            assert stored == (reward, terminated, truncated and not terminated)
            seen.append(observation)
        assert terminated or truncated
        np.testing.assert_array_equal(episode.observations["image"], [each["image"] for each in seen])
        assert episode.observations["more"][0].tolist() == [each["more"][0] for each in seen]


def test_a_recording_names_its_environment_feeds_cloning_and_never_overwrites(train, capsys):
    command = ["record", str(train().folder), "--episodes", "2", "--out", "set", "--actors", "0"]
    assert cli.main(command) == 0
    dataset = minari.MinariDataset("set/data")
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    assert train(None, "gan-bc", dataset="set").summary["updates"] == 5
    assert cli.main(command) == 2 and "never overwrites" in capsys.readouterr().err


def test_a_recording_that_is_cut_off_leaves_nothing(train, here):
    policy, made = train(Steady).policy, []

    def make():
        made.append(gymnasium.wrappers.TimeLimit(Steady("raise" if len(made) > 30 else None, 2), 5))
        return made[-1]

    with pytest.raises(RunError, match="the simulator broke"):
        callboard.record(policy, make, out="sets/set", episodes=60, actors=0)
    assert not list((here / "sets").iterdir())


def test_a_video_holds_every_frame_of_the_first_episode(train, here):
    folder = train(native=False).folder
    assert cli.main(["eval", str(folder), "--episodes", "1", "--video", "films/a b.mp4"]) == 0
    with imageio.v2.get_reader("films/a b.mp4") as reader:
        frames = list(reader.iter_data())
    assert len(frames) == 1 + callboard.evaluate(folder, episodes=1).mean_length
    assert frames[0].shape == (400, 600, 3) and (frames[0] != frames[-1]).any()
    with pytest.raises(InputError, match="render_mode"):
        callboard.evaluate(train(Steady).policy, Steady, video="b.mp4")
    assert sorted(path.name for path in here.rglob("*.mp4")) == ["a b.mp4"]
