import functools

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from scripted import Match, Shelf, demonstrations

import callboard
from callboard import RunError, cli
from callboard.core.policy import Policy

MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (36, 40, 3), np.uint8),
    more=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 5])]),
)
LOPSIDED = spaces.Box(np.float32([0, -np.inf, 3]), np.float32([0.5, np.inf, np.inf]))
MIXED.seed(0)
CASES = {
    "ppo, pixels": (
        "ppo",
        functools.partial(Match, LOPSIDED, [[0, 1, 4]] * 2, MIXED, [MIXED.sample() for _ in range(2)]),
    ),
    "reinforce": (
        "reinforce",
        functools.partial(Match, spaces.MultiDiscrete([2, 4], start=[5, 0]), [[5, 3], [6, 1]]),
    ),
    "ddqn, masks": ("ddqn", functools.partial(Shelf, "info")),
    "gan-bc": ("gan-bc", lambda: gymnasium.make("Pendulum-v1")),
}


@pytest.mark.parametrize("case", CASES)
def test_the_exported_file_agrees_with_act(train, here, capsys, case):
    algorithm, make = CASES[case]
    run = train(
        make,
        algorithm,
        learning_rate=0.003,
        **{"dataset": demonstrations(make)} if algorithm == "gan-bc" else {},
    )
    assert cli.main(["export", str(run.folder), "--onnx", "out/policy.onnx"]) == 0
    assert [path.name for path in (here / "out").iterdir()] == ["policy.onnx"] and not capsys.readouterr().err
    assert b".py" not in (here / "out/policy.onnx").read_bytes()[:5000]
    session = onnxruntime.InferenceSession("out/policy.onnx")
    for size in (1, 37):
        space = batch_space(make().observation_space, size)
        space.seed(size)
        seen, mask = space.sample(), None
        feed = {"observation": seen}
        if isinstance(seen, dict):
            feed = {"observation.image": seen["image"], "observation.more.0": seen["more"][0]}
        if algorithm == "ddqn":
            mask = feed["action_mask"] = np.eye(5, dtype=bool)[np.arange(size) % 5] | (np.arange(5) == 4)
        np.testing.assert_allclose(
            session.run(["action"], feed)[0], run.policy.act(seen, mask), atol=1e-4, strict=True
        )


def test_a_file_that_disagrees_is_not_kept(train, here, monkeypatch):
    policy, act = train("Pendulum-v1").policy, Policy.act_on_leaves
    (here / "policy.onnx").write_text("earlier")
    monkeypatch.setattr(Policy, "act_on_leaves", lambda *args: act(*args) + 1e-3)
    with pytest.raises(RunError, match=r"differs by 0.00(1|09)"):
        callboard.export(policy, "policy.onnx")
    assert [path.read_text() for path in here.glob("*.onnx")] == ["earlier"]
