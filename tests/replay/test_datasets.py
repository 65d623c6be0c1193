import json
import warnings

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from callboard import InputError
from callboard.core.spaces import Spaces
from callboard.replay import loading
from callboard.replay.datasets import open_dataset

OBSERVATION, ACTION = spaces.Box(-99, 99, (3,)), spaces.Box(np.float32([0, -4]), np.float32([10, -2]))
SPACES = Spaces.describe(OBSERVATION, ACTION)
OBSERVATIONS = np.arange(30, dtype=np.float32).reshape(10, 3)
UNITS = np.linspace([-1, 1], [1, -1], 10)
ACTIONS = np.float32(UNITS * [5, 1] + [5, -3])
ENDS = np.isin(np.arange(10), [3, 9])
CLEAN = {
    "observations": OBSERVATIONS,
    "actions": ACTIONS,
    "rewards": np.ones(10),
    "terminals": ENDS,
    "timeouts": ENDS < 0,
}


def write_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)


def write_npz(path, columns, save=np.savez):
    with path.open("wb") as file:
        save(file, **columns)


WRITERS = [write_hdf5, write_npz, lambda path, columns: write_npz(path, columns, np.savez_compressed)]


@pytest.fixture(params=WRITERS, ids=["hdf5", "npz", "compressed"])
def write(request, here, monkeypatch):
    monkeypatch.setattr(loading, "BLOCK_BYTES", 64)

    def write(name="data.h5", **changes):
        request.param(
            here / name, {key: value for key, value in (CLEAN | changes).items() if value is not None}
        )
        return name

    return write


def load(dataset, described=SPACES):
    loaded = loading.load(open_dataset(dataset), described, 10**9)
    columns = zip(*([*block.observations, block.actions] for block in loaded.blocks), strict=True)
    return [np.concatenate(column) for column in columns], loaded.spaces


def assert_clean(dataset, described=SPACES):
    (observations, actions), _ = load(dataset, described)
    np.testing.assert_array_equal(observations, OBSERVATIONS, strict=True)
    np.testing.assert_allclose(actions, UNITS, atol=1e-6)


def changed(array, row, value):
    array = array.astype(float)
    array[row] = value
    return array


VARIETIES = {
    "clean": {},
    "float64": {"observations": np.float64(OBSERVATIONS), "actions": np.float64(ACTIONS)},
    "big-endian columns": {"observations": np.asfortranarray(OBSERVATIONS.astype(">f8"))},
    "flags as float columns": {"terminals": np.float32(ENDS)[:, None], "rewards": np.ones((10, 1))},
    "bare": {"rewards": None, "terminals": None, "timeouts": None},
    "extra keys": {
        "infos/qpos": np.full(3, np.nan),
        "next_observations": OBSERVATIONS,
        "note": np.bytes_("hi"),
    },
    "one more observation": {"observations": np.insert(OBSERVATIONS, 10, -1, 0)},
    "one more in each episode": {"observations": np.insert(OBSERVATIONS, [4, 10], -1, 0)},
    "a little outside the bounds": {"actions": changed(ACTIONS, 0, [-0.1, -1.99])},
}


@pytest.mark.parametrize("variety", VARIETIES)
def test_ordinary_variety_gives_the_clean_result(write, variety):
    assert_clean(write(**VARIETIES[variety]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, r" has no key actions. It has observations"),
        ({"observations": OBSERVATIONS[:7]}, r": observations has 7 rows, and actions has 10"),
        ({"terminals": ENDS[:9]}, r": terminals has shape \(9,\), and actions has 10 rows"),
        ({"observations": changed(OBSERVATIONS, [7, 9], np.nan)}, r": observations is not finite in row 7"),
        ({"observations": changed(OBSERVATIONS, 2, 1e300)}, r": observations is not finite in row 2"),
        ({"rewards": changed(np.ones(10), 9, np.inf)}, r": rewards is not finite in row 9"),
        (
            {"observations": OBSERVATIONS[:, :2]},
            r": observations has rows of shape \(2,\), and its space has \(3,\)",
        ),
        ({"actions": changed(ACTIONS, 6, [5, 0])}, r": actions lies outside its space.* in row 6: 0.0"),
        ({"actions": np.array([b"up"] * 10)}, r": actions must be rows of numbers"),
        ({key: value[:0] for key, value in CLEAN.items()}, r" has no rows"),
    ],
)
def test_bad_data_is_named_with_its_file_key_and_row(write, changes, message):
    with pytest.raises(InputError, match=rf"data.h5{message}"):
        load(write(**changes))


def test_empty_cut_and_foreign_files_are_refused(write, here):
    whole = (here / write()).read_bytes()
    for content, message in [
        (b"", "is empty"),
        (whole[:-200], "is damaged or cut"),
        (b"a,b\n1,2", "is neither"),
    ]:
        (here / "data.h5").write_bytes(content)
        with pytest.raises(InputError, match=f"data.h5 {message}"):
            load("data.h5")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_a_pickle_in_an_npz_is_never_loaded(here):
    np.savez("data.npz", **CLEAN, infos=np.array([Trap()]))
    assert_clean("data.npz")
    np.savez("data.npz", **CLEAN | {"actions": np.array([Trap()] * 10)})
    with pytest.raises(InputError, match="actions must be rows of numbers"):
        load("data.npz")


def test_a_size_that_cannot_fit_is_refused_before_it_is_read(here):
    with h5py.File("data.h5", "w") as file:
        for key, width in (("observations", 3), ("actions", 2), ("rewards", 1)):
            file.create_dataset(key, (10**12, width), "f4", chunks=True)
    with pytest.raises(InputError, match=r"needs at least 18,626.5 GiB"):
        load("data.h5")


def test_a_folder_s_files_are_read_in_order_and_its_clutter_is_not(write, here):
    (here / "set").mkdir()
    write("set/b.npz", **{key: value[4:] for key, value in CLEAN.items()})
    write("set/a.hdf5", **{key: value[:4] for key, value in CLEAN.items()})
    for name in ("._a.hdf5", "README.md", "metadata.json"):
        (here / "set" / name).write_text("{}")
    assert_clean("set")


def test_without_spaces_the_data_gives_them(write):
    assert_clean(write(), None)
    assert load(write(), None)[1] == SPACES
    changes = {"observations": None, "observations/b": np.arange(10), "observations/a/0": OBSERVATIONS}
    (real, choice, actions), found = load(write(**changes, actions=np.arange(10) % 3 - 1), None)
    assert (
        str(found) == "observation['a'][0] real (3,), observation['b'] choice () from 0 to 9; "
        "action choice () from -1 to 1"
    )
    assert (real.shape, choice[9], actions[:3, 0].tolist()) == ((10, 3), 9, [0, 1, 2])


def test_discrete_actions_may_be_whole_floats_and_no_others(write):
    described = Spaces.describe(OBSERVATION, spaces.Discrete(10, start=1))
    assert load(write(actions=np.arange(1.0, 11)[:, None]), described)[0][1][:, 0].tolist() == list(range(10))
    with pytest.raises(InputError, match=r"actions is not of its space's type, int64, in row 0: 1.5"):
        load(write(actions=np.arange(1.5, 11)), described)


def test_episodes_from_python_may_be_a_generator_and_list_their_steps():
    described = Spaces.describe(spaces.Dict(a=spaces.Tuple([OBSERVATION])), ACTION)
    episodes = (
        {"observations": [{"a": (row,)} for row in OBSERVATIONS[rows]], "actions": list(ACTIONS[rows])}
        for rows in (slice(4), slice(4, 10))
    )
    assert_clean(episodes, described)
    with pytest.raises(InputError, match="episode 1 has no key actions"):
        load([CLEAN, {"observations": OBSERVATIONS}])
    with pytest.raises(InputError, match="has no episodes"):
        load([])


@pytest.fixture
def minari_folder(here, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(here / "root"))
    buffers = [
        EpisodeBuffer(
            observations={"a": (np.insert(OBSERVATIONS[rows], len(ENDS[rows]), -1, 0),)},
            actions=ACTIONS[rows],
            rewards=np.ones(10)[rows],
            terminations=ENDS[rows],
            truncations=ENDS[rows] < 0,
        )
        for rows in (slice(4), slice(4, 10))
    ]
    with warnings.catch_warnings(action="ignore"):
        nested = spaces.Dict(a=spaces.Tuple([OBSERVATION]))
        minari.create_dataset_from_buffers(
            "space/set-v0", buffers, observation_space=nested, action_space=ACTION
        )
    return here / "root/space/set-v0"


def test_minari_s_own_dataset_is_read_by_id_by_folder_and_as_an_object(minari_folder):
    places = ["space/set-v0", *(str(minari_folder / part) for part in ("", "data", "data/main_data.hdf5"))]
    for dataset in [*places, minari.load_dataset("space/set-v0")]:
        assert_clean(dataset, None)
    file = minari_folder / "data/main_data.hdf5"
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(InputError, match="damaged or cut"):
        load("space/set-v0", None)


def test_the_environment_that_a_minari_dataset_names_is_never_built(minari_folder):
    file = minari_folder / "data/metadata.json"
    metadata = json.loads(file.read_text()) | {
        "env_spec": gymnasium.envs.registration.EnvSpec("X-v0", "os:abort").to_json()
    }
    file.write_text(json.dumps(metadata | {"ref_min_score": -5, "ref_max_score": 15}))
    assert_clean("space/set-v0", None)
    assert open_dataset("space/set-v0").reference_scores == (-5, 15)
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="has no action_space"):
        load("space/set-v0", None)
