"""Load the policy that a `--policy` value names, and check it against the task."""

import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from uarl.datasets.simulation.policy import MLPPolicy, Policy, read_mlp_policy
from uarl.datasets.simulation.policy_function import FUNCTION_PATTERN, load_function_policy
from uarl.datasets.simulation.policy_graph import load_graph_policy
from uarl.datasets.simulation.policy_sb3 import read_sb3_policy
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.storage.errors import InputError, require

POLICY_DIRECTORY = Path(__file__).parents[1] / "policies"
FORMATS = "an .npz policy, a Stable-Baselines3 zip, an .onnx or .pt2 file, or module:function"


def get_task_name(env_id: str) -> str:
    return re.sub(r"-v\d+(\?.*)?$", "", env_id).lower()


def get_policy_path(name: str | Path, env_id: str) -> Path:
    if name not in ("expert", "medium", "medium-falling"):
        return Path(name).expanduser()
    path = POLICY_DIRECTORY / f"{get_task_name(env_id)}_{str(name).replace('-', '_')}.npz"
    advice = "give a path (scripts/train_behavior.py trains one) or `random`"
    require(path.is_file(), f"none is shipped for {env_id}; {advice}")
    return path


def make_uniform_policy(simulator: Simulator) -> MLPPolicy:
    size, low, high = simulator.observation_size, simulator.low, simulator.high
    low, high = np.where(np.isfinite(low), low, -1), np.where(np.isfinite(high), high, 1)
    return MLPPolicy([], np.zeros(size, np.float32), np.ones(size, np.float32), low, high)


def load_policy(name: str | Path, simulator: Simulator) -> Policy:
    """`expert`, `medium`, `random`, `idle` (the middle of the action range), or one of FORMATS."""
    uniform = make_uniform_policy(simulator)
    if name == "random":
        return uniform
    if name == "idle":
        weight = np.zeros((len(uniform.mean), len(uniform.low)), np.float32)
        return replace(uniform, layers=[(weight, 0 * uniform.low)])
    try:
        path = get_policy_path(name, simulator.env_id)
        if not path.is_file() and re.fullmatch(FUNCTION_PATTERN, str(name)):
            return load_function_policy(str(name), simulator)
        require(path.is_file(), "no such file, and not expert, medium, random or module:function")
        entries = []
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                entries = archive.namelist()
        if "policy.pth" in entries:
            return _adapt_to_task(read_sb3_policy(path, uniform), simulator)
        if "metadata.npy" in entries:
            return _adapt_to_task(read_mlp_policy(path), simulator)
        is_exported = any(entry.endswith("archive_format") for entry in entries)
        require(is_exported or (path.suffix.lower() == ".onnx" and not entries), f"not {FORMATS}")
        return load_graph_policy(path, is_exported, simulator)
    except InputError as error:
        raise InputError(f"policy {name}: {error}") from None
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        KeyError,
        ValueError,
        RuntimeError,
    ) as error:
        raise InputError(f"policy {name}: damaged, or not {FORMATS} ({str(error)[:100]})") from None


def _adapt_to_task(policy: MLPPolicy, simulator: Simulator) -> MLPPolicy:
    """Ant's versions differ only in contact-force columns, which are absent or zero before v5."""
    if not policy.layers:
        return policy
    (weight, bias), size = policy.layers[0], simulator.observation_size
    if get_task_name(simulator.env_id) == "ant" and (len(weight), size) in {(27, 105), (111, 27)}:
        weight = np.pad(weight[:27], ((0, size - 27), (0, 0)))
        mean = np.pad(policy.mean[:27], (0, size - 27))
        std = np.pad(policy.std[:27], (0, size - 27), constant_values=1)
        policy = replace(policy, layers=[(weight, bias), *policy.layers[1:]], mean=mean, std=std)
    action_size = len(simulator.low)
    require(
        len(weight) == size and len(policy.layers[-1][1]) in (action_size, 2 * action_size),
        f"it takes {len(weight)} observations and does not fit {simulator.env_id} "
        f"({size} observations, {action_size} actions)",
    )
    is_finite = all(np.isfinite(array).all() for array in policy.get_arrays().values())
    require(is_finite, "it has NaN or infinite weights")
    return policy
