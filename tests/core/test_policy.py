import json
import resource
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import callboard
from callboard import InputError
from callboard.core import policy_file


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
    (here / "copy").write_bytes(policy_file.to_bytes(run.policy))
    assert callboard.load("copy").sha256 == run.summary["weights_sha256"]


@pytest.mark.parametrize(
    ("observation", "message"),
    [([1, 2], r"shape \(2,\); the policy takes \(3,\)"), ([1, 2, np.nan], "not finite"), ("up", "no array")],
)
def test_a_wrong_observation_is_named(run, observation, message):
    with pytest.raises(InputError, match=message):
        run.policy.act(observation)


def test_cut_foreign_and_newer_files_are_refused(run, here):
    whole = policy_file.to_bytes(run.policy)
    for content, message in [
        (whole[:-9], "damaged"),
        (b"", "damaged"),
        (b"\x80\x04a pickle", "damaged"),
        ((2**62).to_bytes(8, "little") + b"{}", "over 16 MiB"),
        (safetensors.numpy.save({"w": np.ones(2)}), "no Callboard policy"),
        (whole.replace(b'format\\": 1', b'format\\": 9'), "format 9.*Upgrade"),
    ]:
        (here / "file").write_bytes(content)
        with pytest.raises(InputError, match=message):
            callboard.load("file")


@pytest.mark.parametrize(
    ("path", "claim"),
    [
        (["hidden"], [10**6, 10**6]),
        (["hidden"], [64] * 500_000),
        (["noise"], 10**12),
        (["activation"], "os.system"),
        (["spaces", "observation", 0, "shape"], [10**6, 10**6]),
        (["spaces", "observation", 0, "shape"], [40_000_000]),
        (["spaces", "observation", 0, "shape"], "x"),
        (["spaces", "observation", 0, "shape"], [[1], 10**9]),
        (["spaces", "observation", 0, "dtype"], "object"),
        (["spaces", "observation", 0, "kind"], "choice"),
        (
            ["spaces", "action"],
            {"path": [], "kind": "choice", "shape": [], "dtype": "int64", "low": [0], "high": [10**12]},
        ),
        (["spaces", "action", "low"], []),
        (["spaces"], None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_header_s_claims_cost_neither_time_nor_memory(run, here, path, claim):
    with safetensors.safe_open(run.folder / "policy.safetensors", "numpy") as file:
        header = json.loads(file.metadata()["callboard"])
    node = header["spec"]
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = claim
    safetensors.numpy.save_file(run.policy.arrays, here / "file", {"callboard": json.dumps(header)})
    start, before = time.monotonic(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tracemalloc.start()
    with pytest.raises(InputError, match="damaged"):
        callboard.load("file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and time.monotonic() - start < 10
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # KiB, with torch's own.


def test_loading_and_acting_need_neither_ray_nor_gymnasium(run):
    code = f"import callboard, sys; callboard.load('{run.folder}').act([0, 0, 0])\n"
    code += "print({'ray', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
