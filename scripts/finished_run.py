"""Open a finished run from its directory alone, for the scripts that use one."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from uarl.datasets.experiment.actor import compute_critic_fingerprint, matches_actor
from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.evaluation import get_training_record
from uarl.datasets.experiment.options import list_algorithms
from uarl.datasets.experiment.policy_files import (
    describe_policy_file,
    find_final_policy,
    find_policy_file,
)
from uarl.datasets.experiment.progress import StageResult
from uarl.datasets.experiment.run_directory import complete_stored_config
from uarl.datasets.gate.checks import TrainingRecord
from uarl.datasets.gate.verdict import PolicyFile
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import InputError, require
from uarl.scripts.sync_copies import ALGORITHMS


@dataclass(frozen=True)
class FinishedRun:
    directory: Path
    algorithm: ModuleType
    config: Any
    deployed: Any  # the algorithm's DeployedAgent
    policy: Policy  # read from `policy_file`
    policy_file: PolicyFile
    stage: StageResult  # the last one
    training: TrainingRecord
    behavior: Policy | None
    nominal_return: float


def import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("uarl_fork", path)
    if not (Path(path).is_file() and spec and spec.loader):
        raise InputError(f"script {path}: no such Python file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def open_run(run: str | Path, script: str | None = None, **overrides: Any) -> FinishedRun:
    """`script` is the fork that trained it, if any. A checkpoint never chooses code to run."""
    directory = Path(run).expanduser()
    checkpoint = load_checkpoint(directory)
    stages = checkpoint.progress.stages
    require((directory / "result.json").exists(), f"run {directory} has not finished: resume it")
    require(stages, f"run {directory} stopped before training, so it has no policy")
    advice = "if a fork trained it, name that file with --script"
    require(script or checkpoint.algorithm in list_algorithms(), f"run {directory}: {advice}")
    package = "uarl.algorithms" + ".baselines" * (checkpoint.algorithm not in ALGORITHMS)
    module_name = f"{package}.{checkpoint.algorithm}"
    algorithm = import_file(script) if script else importlib.import_module(module_name)

    unknown = ", ".join(checkpoint.config.keys() - {each.name for each in fields(algorithm.Config)})
    require(not unknown, f"run {directory} has the unknown config field {unknown}: {advice}")
    config = algorithm.Config(
        **complete_stored_config(checkpoint.config) | {"threads": None} | overrides
    )
    mismatch = f"the networks of run {directory} do not match the script's: {advice}"
    torch.set_num_threads(1)
    try:
        buffers = [checkpoint.agent[f"normalizer.{key}"] for key in ("mean", "std", "low", "high")]
        agent = algorithm.Agent(config, algorithm.Normalizer(*buffers), torch.float32)
        agent.load_state_dict(checkpoint.agent)
    except (RuntimeError, KeyError):
        raise InputError(mismatch) from None
    is_finite = all(weight.isfinite().all() for weight in agent.parameters())
    require(is_finite, f"run {directory} has NaN or infinite weights")
    deployed = algorithm.DeployedAgent(agent)
    fingerprint = compute_critic_fingerprint(deployed)
    require(np.allclose(fingerprint, stages[-1].fingerprint, rtol=0.02, atol=1e-6), mismatch)

    simulator, path = (
        get_simulator(config.env),
        find_final_policy(directory) or directory / "policy.npz",
    )
    policy = load_policy(path, simulator)
    message = (
        f"{path} and the actor in checkpoint.pt give different actions: one is damaged or, {advice}"
    )
    require(matches_actor(policy, deployed), message)
    behavior_path = find_policy_file(directory, "behavior") or directory / "behavior.npz"
    return FinishedRun(
        directory=directory,
        algorithm=algorithm,
        config=config,
        deployed=deployed,
        policy=policy,
        policy_file=describe_policy_file(path, path),
        stage=stages[-1],
        training=get_training_record(deployed, stages[-1]),
        behavior=load_policy(behavior_path, simulator) if checkpoint.has_behavior else None,
        nominal_return=checkpoint.baseline["return"],
    )
