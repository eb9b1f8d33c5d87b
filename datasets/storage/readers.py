"""Read our .npz, D4RL-style HDF5 and .npz, and Minari sets. Nothing is unpickled."""

import importlib.util
import json
import math
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from uarl.datasets.storage.dataset import (
    DATASET_FORMAT,
    KEYS,
    Dataset,
    concatenate_datasets,
    flatten_observation,
)
from uarl.datasets.storage.episode_boundaries import Arrays, split_into_episodes
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.tables import holds_recordings

Header = tuple[tuple[int, ...], Any]  # an array's shape and dtype
ALIASES = {key: key for key in (*KEYS, "dones")} | {  # an earlier name takes precedence
    "obs": "observations",
    "next_obs": "next_observations",
    "reward": "rewards",
    "terminations": "terminals",
    "terminated": "terminals",
    "truncations": "timeouts",
    "truncated": "timeouts",
    "episode_terminals": "timeouts",  # d3rlpy's: every end, whether or not it is a terminal
    "done": "dones",
}


class TaskSpec(Protocol):
    """The properties of a task that a dataset is checked against."""

    env_id: str
    observation_size: int
    low: np.ndarray
    horizon: int


def load_dataset(name: str, task: TaskSpec | None = None) -> Dataset:
    """Load a file, a Minari directory or a Minari id, and check it against any `task`."""
    path = Path(name).expanduser()
    try:
        require(
            not holds_recordings(name),
            "holds recordings, which can be a --target. A dataset to train on needs "
            f"transitions, with the keys {', '.join(KEYS)}",
        )
        if directory := find_minari_directory(name):
            dataset = _read_minari(directory)
            _check_finite(dataset.get_arrays())
        else:
            require(path.exists(), "no such file")
            arrays, metadata = _read_hdf5(path) if h5py.is_hdf5(path) else _read_npz(path)
            if "rewards" not in arrays:
                metadata["rewards_unknown"] = True
            horizon = task.horizon if task else None
            dataset = split_into_episodes(_validate_arrays(arrays), metadata, horizon)
        return _match_task(dataset, task) if task else dataset
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name}: damaged or truncated ({error})") from None


def _check_size(shapes: Iterable[tuple[int, ...]]) -> None:
    size = 4 * sum(map(math.prod, shapes))
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 3  # training holds a copy
    require(
        size <= limit,
        f"too large: {size / 1e9:,.1f} GB; the limit is a third of memory, {limit / 1e9:.1f} GB",
    )


def _read_arrays(headers: dict[str, Header], read_array: Callable[[str], np.ndarray]) -> Arrays:
    """The known arrays among `headers`, by their canonical keys."""
    keys = {ALIASES[key]: key for key in reversed(ALIASES) if key in headers}
    _check_size(headers[key][0] for key in keys.values())
    for key in keys.values():
        require(not headers[key][1].hasobject, f"'{key}' holds pickled objects; save numbers")
    arrays = {name: read_array(key) for name, key in keys.items()}
    row_count = len(np.atleast_1d(arrays.get("actions", [])))
    for key in sorted(headers.keys() - ALIASES.keys()):
        shape, dtype = headers[key]
        if row_count > 1 and shape in ((row_count,), (row_count, 1)) and dtype.kind in "biuf":
            values = read_array(key)
            if values.any() and not values.all() and np.isin(values, (0, 1)).all():
                message = f"'{key}' is an unknown array of flags"
                advice = "rename it to 'terminals' or 'timeouts', or remove it"
                require({"terminals", "dones"} & arrays.keys(), f"{message}: {advice}")
                print(f"warning: {message}, and is not used", file=sys.stderr)
    return arrays


def _read_hdf5(path: Path) -> tuple[Arrays, dict[str, Any]]:
    with h5py.File(path, "r") as file:
        require("episode_0" not in file, f"part of a Minari set: give {path.parent.parent}")
        entries = {key: entry for key, entry in file.items() if isinstance(entry, h5py.Dataset)}
        for key in ALIASES:
            require(key in entries or key not in file, f"'{key}' is a group, not an array")
        headers = {key: (entry.shape, entry.dtype) for key, entry in entries.items()}
        return _read_arrays(headers, lambda key: np.asarray(entries[key])), {}


def _read_npz(path: Path) -> tuple[Arrays, dict[str, Any]]:
    with path.open("rb") as raw:
        prefix = raw.read(24)
    require(prefix, "the file is empty")
    require(not prefix.startswith(b"version https://git-lfs"), "a Git LFS pointer, not the data")
    require(not prefix.lstrip().startswith(b"<"), "an HTML page, not the data")
    require(prefix.startswith(b"PK"), "neither an .npz nor an HDF5 file")
    with np.load(path, allow_pickle=False) as file:
        headers = {}
        for name in file.zip.namelist():
            if name.endswith(".npy"):
                with file.zip.open(name) as entry:
                    version = 1 if np.lib.format.read_magic(entry) == (1, 0) else 2
                    shape, _, dtype = getattr(np.lib.format, f"read_array_header_{version}_0")(
                        entry
                    )
                    headers[name.removesuffix(".npy")] = shape, dtype
        shape, dtype = headers.get("metadata", (None, None))
        has_text = shape == () and dtype.kind == "U"
        metadata = _parse_metadata(str(file["metadata"]) if has_text else "")
        return _read_arrays(headers, file.__getitem__), metadata


def _parse_metadata(text: str) -> dict[str, Any]:
    """Another program's metadata is ignored, except for the task that it names."""
    try:
        metadata = dict(json.loads(text))
    except (ValueError, TypeError):
        return {}
    if type(metadata.get("format")) is not int:
        return {"env": metadata["env"]} if isinstance(metadata.get("env"), str) else {}
    require(metadata["format"] <= DATASET_FORMAT, "needs a newer UARL")
    return metadata


def find_minari_directory(name: str) -> Path | None:
    """The directory with the metadata.json of a Minari id or path. None for any other file."""
    path = Path(name).expanduser()
    if not (path.is_dir() or (not path.exists() and re.search(r"-v\d+$", name))):
        return None
    install_hint = "Minari sets need an extra: pip install '.[minari]' in the checkout"
    require(importlib.util.find_spec("minari"), install_hint)
    from minari.storage import get_dataset_path

    directory = path if path.is_dir() else get_dataset_path() / name
    directory = directory / "data" if (directory / "data").is_dir() else directory
    advice = "no metadata.json here" if path.is_dir() else f"fetch it: minari download {name}"
    require((directory / "metadata.json").is_file(), f"not a local Minari set; {advice}")
    return directory


def _read_minari(directory: Path) -> Dataset:
    import minari

    source_metadata = json.loads((directory / "metadata.json").read_bytes())
    # Without stored spaces Minari would build the environment that the file names.
    require(
        {"observation_space", "action_space"} <= set(source_metadata),
        "metadata.json lists no spaces",
    )
    is_readable = source_metadata.get("data_format") == "hdf5" or importlib.util.find_spec(
        "pyarrow"
    )
    require(is_readable, "it is in Arrow or Parquet format: pip install 'minari[arrow]'")
    source = minari.MinariDataset(directory)
    require(source.action_space.shape, "its actions are not a Box")
    width = (
        2 * len(flatten_observation(source.observation_space.sample()))
        + source.action_space.shape[0]
    )
    _check_size([(source.total_steps, width)])
    episodes = []
    for episode in source.iterate_episodes():
        observations = flatten_observation(episode.observations, (len(episode) + 1,)).astype(
            np.float32
        )
        is_last = np.arange(len(episode)) == len(episode) - 1
        terminals = is_last & episode.terminations.astype(bool)
        actions, rewards = episode.actions.astype(np.float32), episode.rewards.astype(np.float32)
        episodes.append(
            Dataset(
                observations[:-1],
                actions,
                rewards,
                observations[1:],
                terminals,
                is_last & ~terminals,
            )
        )
    require(episodes, "holds no episodes")
    metadata: dict[str, Any] = {"env": source.env_spec.id} if source.env_spec else {}
    evaluation_id = json.loads(source_metadata.get("eval_env_spec") or "{}").get("id")
    if "ref_min_score" in source_metadata and evaluation_id in (None, metadata.get("env")):
        metadata["references"] = [
            source_metadata["ref_min_score"],
            source_metadata["ref_max_score"],
            "Minari",
        ]
    return concatenate_datasets(episodes, **metadata)


def _validate_arrays(arrays: Arrays) -> Arrays:
    """Convert shapes and types. Missing rewards become zeros, and missing flags false."""
    for key in ("observations", "actions"):
        require(key in arrays, f"has no '{key}' array; the keys are {', '.join(KEYS)}")
    row_count = len(np.atleast_1d(arrays["actions"]))
    require(row_count, "holds no transitions")
    for key, array in arrays.items():
        require(array.dtype.kind in "biuf", f"'{key}' holds {array.dtype}, not numbers")
        is_matrix = key in ("observations", "actions", "next_observations")
        has_rows = array.ndim in (1, 2) and len(array) == row_count
        require(
            has_rows and (is_matrix or array.size == row_count),
            f"'{key}' has shape {array.shape}; expected one row for each of {row_count} actions",
        )
        if is_matrix or key == "rewards":
            shape = (row_count, -1) if is_matrix else (row_count,)
            with np.errstate(over="ignore"):  # reported below as an infinity
                arrays[key] = array.astype(np.float32, copy=False).reshape(shape)
        else:
            require(((array == 0) | (array == 1)).all(), f"'{key}' must hold only 0 and 1")
            arrays[key] = array.reshape(row_count).astype(bool)
    _check_finite(arrays)
    shape = arrays["observations"].shape
    is_same_shape = arrays.get("next_observations", arrays["observations"]).shape == shape
    require(is_same_shape, "'next_observations' and 'observations' have different widths")
    if (dones := arrays.pop("dones", None)) is not None and "terminals" not in arrays:
        require("timeouts" in arrays, "'dones' mixes falls with time-outs: add 'timeouts'")
        arrays["terminals"] = dones & ~arrays["timeouts"]
    defaults = {key: np.zeros(row_count, bool) for key in ("terminals", "timeouts")}
    return defaults | {"rewards": np.zeros(row_count, np.float32)} | arrays


def _check_finite(arrays: Arrays) -> None:
    for key, array in arrays.items():
        is_finite = np.isfinite(array)
        if not is_finite.all():
            raise InputError(
                f"'{key}' has a NaN or an infinity in row {np.argwhere(~is_finite)[0, 0]}"
            )


def _match_task(dataset: Dataset, task: TaskSpec) -> Dataset:
    env_id, size = task.env_id, task.observation_size
    recorded_env = str(dataset.metadata.get("env", env_id))
    require(
        recorded_env.split("?")[0].split(":")[-1] == env_id.split("?")[0].split(":")[-1],
        f"recorded on {recorded_env}, but env is {env_id}",
    )
    extra_columns, last_column = (
        dataset.observations[:, size:],
        dataset.observations[:, size - 1 : size],
    )
    if extra_columns.size and last_column.any() and not extra_columns.any():
        trimmed = {key: getattr(dataset, key)[:, :size] for key in KEYS if "observations" in key}
        dataset = replace(dataset, **trimmed)  # old Ant data pads with contact forces, all zero
    sizes = dataset.observations.shape[1], dataset.actions.shape[1]
    require(
        sizes == (size, len(task.low)),
        f"has {sizes[0]} observation and {sizes[1]} action columns; "
        f"{env_id} has {size} and {len(task.low)}",
    )
    return dataset
