import io
import json
import sys
import zipfile

import gymnasium as gym
import h5py
import numpy as np
import pytest
from helpers import collect_log, import_algorithm, record_true_log, train_script
from hypothesis import given
from hypothesis import strategies as st

from uarl.datasets.simulation.log_replay import load_log
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import KEYS, Dataset, concatenate_datasets
from uarl.datasets.storage.errors import InputError
from uarl.datasets.storage.readers import load_dataset
from uarl.scripts.true_system import TrueSystem

OBSERVATIONS = np.array([[0.0], [1], [2], [100], [101], [102]])
BASE = dict(
    observations=OBSERVATIONS, actions=np.zeros((6, 1)), rewards=np.arange(6), terminals=[0] * 6
)


def save(path, **arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return str(path)


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize("nexts", [{}, {"next_observations": OBSERVATIONS + 1}])
@pytest.mark.parametrize("flag", [None, "timeouts", "episode_terminals", "truncations"])
def test_no_bootstrap_crosses_an_episode_end(tmp_path, suffix, nexts, flag):
    ends = {flag: [0, 0, 1, 0, 0, 1]} if flag else {}
    data = load_dataset(save(tmp_path / f"d{suffix}", **BASE, **nexts, **ends))
    assert [*data.get_returns()] == [3, 12] and not data.terminals.any()
    module = import_algorithm("uarl_awac")
    normalizer = module.Normalizer(*np.float32([[0], [1], [-1], [1]]))
    batch = normalizer.unpack(module.Replay([data], normalizer, module.ReturnSettings()).rows)
    assert len(batch.state) == (6 if nexts else 4)
    assert (batch.next_state == batch.state + 1).all() and batch.not_done.all()


@pytest.mark.parametrize("task", ["HalfCheetah-v4", "Ant-v4", "Swimmer-v4", "Hopper-v4"])
@pytest.mark.parametrize("dropped", [["timeouts"], ["timeouts", "next_observations"]])
def test_unflagged_time_limits_are_found_in_real_episodes(tmp_path, task, dropped):
    data = collect_log(task, 6)
    arrays = {key: array for key, array in data.get_arrays().items() if key not in dropped}
    loaded = load_dataset(save(tmp_path / "d.hdf5", **arrays))
    np.testing.assert_array_equal(loaded.timeouts, data.timeouts)
    np.testing.assert_array_equal(loaded.terminals, data.terminals)


@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    column=st.booleans(),
    kind=st.sampled_from([bool, float, np.int8]),
)
def test_shapes_and_types_do_not_matter(tmp_path_factory, lengths, column, kind):
    rows, shape = sum(lengths), (-1, 1) if column else (-1,)
    ends = np.isin(np.arange(rows), np.cumsum(lengths) - 1).astype(kind).reshape(shape)
    observations = np.arange(rows).reshape(shape)
    path = tmp_path_factory.mktemp("shapes") / "d.npz"
    data = load_dataset(
        save(
            path,
            observations=observations,
            actions=observations,
            rewards=1 + 0 * observations,
            terminals=ends,
        )
    )
    assert [*data.get_returns()] == lengths
    assert data.rewards.shape == data.terminals.shape == (rows,) and data.actions.shape == (rows, 1)


def test_old_ant_padding_is_dropped(tmp_path):
    data = collect_log("Ant-v4", 1)
    padded = {
        k: np.pad(v, ((0, 0), (0, 84))) if "obs" in k else v for k, v in data.get_arrays().items()
    }
    loaded = load_dataset(save(tmp_path / "d.hdf5", **padded), get_simulator("Ant-v4"))
    assert loaded.compute_digest() == data.compute_digest()


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"rewards": [0, 0, np.nan, 0, 0, 0]}, "'rewards' has a NaN or an infinity in row 2"),
        (
            {"observations": OBSERVATIONS * 1e300},
            "'observations' has a NaN or an infinity in row 1",
        ),
        ({"rewards": np.zeros(5)}, r"'rewards' has shape \(5,\)"),
        ({"actions": None}, "no 'actions'"),
        ({"terminals": None, "fell": [0, 0, 1, 0, 0, 1]}, "'fell' is an unknown array of flags"),
        ({"terminals": [0, 2, 0, 0, 0, 0]}, "only 0 and 1"),
        ({"terminals": None, "dones": [0, 0, 1, 0, 0, 1]}, "mixes falls with time-outs"),
        ({"actions": np.array([{}] * 6)}, "pickled"),
        ({"metadata": json.dumps({"format": 99})}, "newer UARL"),
        ({"metadata": json.dumps({"env": "Walker2d-v4"})}, "Walker2d-v4, but env is Walker2d-v5"),
        ({}, "has 1 observation and 1 action columns; Walker2d-v5 has 17 and 6"),
    ],
)
def test_bad_contents_are_named(tmp_path, change, cause):
    arrays = {key: value for key, value in (BASE | change).items() if value is not None}
    with pytest.raises(InputError, match=f"d.npz: .*{cause}"):
        load_dataset(save(tmp_path / "d.npz", **arrays), get_simulator("Walker2d-v5"))


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "truncated"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_broken_downloads_are_named(tmp_path, suffix, content, cause):
    path = tmp_path / f"d{suffix}"
    save(path, **BASE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if content is None else content)
    with pytest.raises(InputError, match=f"d{suffix}: .*{cause}"):
        load_dataset(str(path))


def test_a_file_too_large_for_memory_is_refused_from_its_header(tmp_path):
    shape, header = (10**12, 10), io.BytesIO()
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file.create_dataset("observations", shape, "f4", chunks=(10, 10))
    np.lib.format.write_array_header_1_0(
        header, dict(descr="<f4", fortran_order=False, shape=shape)
    )
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("observations.npy", header.getvalue())
    for name in ("d.hdf5", "d.npz"):
        with pytest.raises(InputError, match="too large: 40,000.0 GB"):
            load_dataset(str(tmp_path / name))


@pytest.mark.filterwarnings("ignore")
def test_minari_sets_load_by_id_or_directory_with_dict_observations(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    sizes = {"observation": 4, "desired_goal": 2, "achieved_goal": 2}
    episodes = [
        EpisodeBuffer(
            id=index,
            observations={k: np.full((3, n), len(k), float) for k, n in sizes.items()},
            actions=np.zeros((2, 2), "f"),
            rewards=[index, 0],
            terminations=[False, index == 0],
            truncations=[False, index > 0],
        )
        for index in range(12)
    ]
    space = gym.spaces.Dict([(k, gym.spaces.Box(-99, 99, (n,), float)) for k, n in sizes.items()])
    spaces = dict(observation_space=space, action_space=gym.spaces.Box(-1, 1, (2,)))
    minari.create_dataset_from_buffers("maze/tiny-v0", episodes, **spaces)
    for name in ("maze/tiny-v0", str(tmp_path / "maze/tiny-v0")):
        data = load_dataset(name, get_simulator("PointMaze_UMaze-v3"))
        assert [*data.get_returns()] == [*range(12)] and data.terminals.sum() == 1
        assert [*data.observations[0]] == [13, 13, 12, 12, 11, 11, 11, 11]
    with pytest.raises(InputError, match="minari download maze/other-v0"):
        load_dataset("maze/other-v0")


def test_gymnasium_flag_names_are_read(tmp_path):
    flags = dict(terminated=[0, 0, 1, 0, 0, 0], truncated=[0, 0, 1, 0, 0, 1])
    data = load_dataset(
        save(tmp_path / "d.npz", observations=OBSERVATIONS, actions=OBSERVATIONS, **flags)
    )
    assert ([*np.flatnonzero(data.terminals)], [*np.flatnonzero(data.timeouts)]) == ([2], [5])
    assert data.metadata["rewards_unknown"]


@pytest.mark.parametrize(
    "text", ["{not json", "[1, 2]", '{"references": "Smith 2020", "format": "npz"}']
)
def test_foreign_metadata_is_ignored(tmp_path, text):
    data = load_dataset(save(tmp_path / "d.npz", **BASE, metadata=text))
    assert [*data.get_returns()] == [3, 12] and "references" not in data.metadata


def test_padded_ant_data_is_refused_for_the_task_with_contact_forces(tmp_path):
    arrays = collect_log("Ant-v4", 1).get_arrays()
    padded = {k: np.pad(v, ((0, 0), (0, 84))) if "obs" in k else v for k, v in arrays.items()}
    with pytest.raises(InputError, match="has 111 observation"):
        load_dataset(save(tmp_path / "d.npz", **padded), get_simulator("Ant-v5"))


@pytest.mark.parametrize("has_rewards", [True, False])
@pytest.mark.parametrize("env_count", [1, 3])
def test_vector_environment_buffer_gives_plain_episodes(tmp_path, env_count, has_rewards):
    envs, rows = gym.make_vec("Hopper-v5", env_count, "sync"), []
    observations, rng = envs.reset(seed=0)[0], np.random.default_rng(0)
    for actions in rng.uniform(-1, 1, (150, env_count, 3)):
        next_observations, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append(
            (observations, actions, rewards * has_rewards, next_observations, terminated, truncated)
        )
        observations = next_observations
    arrays = {key: np.concatenate(column) for key, column in zip(KEYS, zip(*rows))}
    data = load_dataset(save(tmp_path / "d.npz", **arrays))
    assert data.terminals.sum() == arrays["terminals"].sum() > 3
    for episode in data.get_episode_rows():
        assert np.abs(data.observations[episode[0], 1:]).max() <= 0.005  # the reset noise
        np.testing.assert_array_equal(
            data.observations[episode[1:]], data.next_observations[episode[:-1]]
        )


def test_interleaved_rows_without_next_observations_are_refused(tmp_path):
    arrays = {k: getattr(collect_log("HalfCheetah-v4", 8), k) for k in KEYS[:3]}
    assert load_dataset(save(tmp_path / "d.npz", **arrays)).episode_count == 8
    walks = np.random.default_rng(0).normal(size=(100, 4, 2)).cumsum(0).reshape(400, 2)
    with pytest.raises(InputError, match="interleave 4 environments"):
        load_dataset(save(tmp_path / "d.npz", observations=walks, actions=walks))


def test_the_task_decides_which_flagged_ends_are_terminals(tmp_path):
    data = concatenate_datasets(
        [
            collect_log("Hopper-v4", 2),
            record_true_log(TrueSystem("ShortHopper-v4"), 2, "random", seed=3),
        ]
    )
    arrays = data.get_arrays() | {"terminals": data.terminals | data.timeouts}
    del arrays["timeouts"]
    loaded = load_log(save(tmp_path / "d.npz", **arrays), get_simulator("Hopper-v4"))
    assert loaded.compute_digest() == data.compute_digest() and loaded.terminals.sum() == 2


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    suffix=st.sampled_from([".npz", ".hdf5"]),
    flags=st.sampled_from(
        [
            ("terminals", "timeouts"),
            ("terminated", "truncated"),
            ("terminations", "truncations"),
            ("dones", "timeouts"),
            ("terminals", "episode_terminals"),
            ("terminals", None),
        ]
    ),
    has_short_names=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
    flag_dtype=st.sampled_from(["bool", "uint8", "float32"]),
    seed=st.integers(0, 999),
)
def test_every_layout_reads_back_the_same(
    tmp_path_factory, lengths, suffix, flags, has_short_names, dtype, flag_dtype, seed
):
    rng, episodes = np.random.default_rng(seed), []
    for length in [20, *lengths]:
        states = np.float32(rng.normal(0, 50, 3) + rng.normal(size=(length + 1, 3)).cumsum(0))
        actions, rewards = np.float32(rng.normal(size=(2, length)))
        is_last = np.arange(length) == length - 1
        terminals = is_last & (rng.random() < 0.5)
        arrays = states[:-1], actions[:, None], rewards, states[1:], terminals, is_last & ~terminals
        episodes.append(Dataset(*arrays))
    expected = concatenate_datasets(episodes)
    names = ("obs", "actions", "rewards", "next_obs") if has_short_names else KEYS[:4]
    arrays = {name: getattr(expected, key).astype(dtype) for name, key in zip(names, KEYS)}
    for name, values in zip(flags, (expected.terminals, expected.timeouts)):
        if name in ("dones", "episode_terminals"):
            values = expected.terminals | expected.timeouts
        arrays |= {name: values.astype(flag_dtype)} if name else {}
    actual = load_dataset(save(tmp_path_factory.mktemp("layout") / f"data{suffix}", **arrays))
    assert actual.compute_digest() == expected.compute_digest()


@pytest.mark.filterwarnings("ignore")
def test_minari_set_gives_the_task_its_recorded_options(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((8, 3), "f"),
        actions=np.zeros((7, 1), "f"),
        rewards=[0] * 7,
        terminations=[False] * 7,
        truncations=[False] * 6 + [True],
    )
    env = gym.make("Pendulum-v1", g=2.0, max_episode_steps=7)
    minari.create_dataset_from_buffers("pendulum/light-v0", [episode], env=env)
    settings = dict(dataset="pendulum/light-v0", steps=2, width=4, eval_episodes=2)
    result = train_script("bc", tmp_path / "run", env="Pendulum-v1", **settings)
    simulator = get_simulator(result["env"])
    assert (simulator.core.g, simulator.horizon) == (2, 7) and result["return"] > -7 * 16.3

    path = tmp_path / "pendulum/light-v0/data/metadata.json"
    path.write_text(path.read_text().replace('"hdf5"', '"arrow"'))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"minari\[arrow\]"):
        load_dataset("pendulum/light-v0")
