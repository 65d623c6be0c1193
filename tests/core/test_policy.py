import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import callboard
from callboard import InputError


@pytest.fixture
def run(train):
    return train("Pendulum-v1")


def test_a_stored_policy_is_the_formula_on_its_own_arrays(run):
    w = safetensors.numpy.load_file(run.folder / "policy.safetensors")
    observations = np.random.default_rng(0).normal(size=(5, 3))
    x = np.clip((observations - w["inputs.0.mean"]) * w["inputs.0.scale"], -10, 10)
    for layer in ("trunk.layers.0", "trunk.layers.2"):
        x = np.tanh(x @ w[f"{layer}.weight"].T + w[f"{layer}.bias"])
    torque = 2 * (x @ w["head.weight"].T + w["head.bias"])
    policy = callboard.load(run.folder)
    assert w["inputs.0.mean"].all()
    np.testing.assert_allclose(policy.act(observations), torque, atol=1e-6)
    np.testing.assert_allclose(policy.act(observations[0].tolist()), torque[0], atol=1e-6, strict=False)
    assert policy.act(observations[0]).shape == (1,)
    assert policy.act(observations[0], rng=np.random.default_rng(0)) != policy.act(observations[0])
    assert policy.sha256 == run.summary["weights_sha256"]


def test_transposed_arrays_survive_the_file(run, here):
    run.policy.arrays = {name: np.asfortranarray(array) for name, array in run.policy.arrays.items()}
    (here / "copy").write_bytes(run.policy.to_bytes())
    assert callboard.load("copy").sha256 == run.summary["weights_sha256"]


@pytest.mark.parametrize(
    ("observation", "message"),
    [([1, 2], r"shape \(2,\); the policy takes \(3,\)"), ([1, 2, np.nan], "not finite"), ("up", "no array")],
)
def test_a_wrong_observation_is_named(run, observation, message):
    with pytest.raises(InputError, match=message):
        run.policy.act(observation)


def test_cut_foreign_and_newer_files_are_refused(run, here):
    whole = run.policy.to_bytes()
    for content, message in [
        (whole[:-9], "damaged"),
        (b"", "damaged"),
        (safetensors.numpy.save({"w": np.ones(2)}), "no Callboard policy"),
        (whole.replace(b'format\\": 1', b'format\\": 9'), "format 9.*Upgrade"),
    ]:
        (here / "file").write_bytes(content)
        with pytest.raises(InputError, match=message):
            callboard.load("file")


def test_loading_and_acting_need_no_ray(run):
    code = (
        f"import callboard, sys; callboard.load('{run.folder}').act([0, 0, 0]); print('ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
