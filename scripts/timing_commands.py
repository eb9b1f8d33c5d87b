"""The parts of benchmark.py that time whole commands, start-up included, and file loading."""

import importlib
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.recordings import get_coordinate_names, load_recordings
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import concatenate_datasets
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.readers import load_dataset
from uarl.scripts.random_systems import (
    add_sensor_noise,
    get_logging_policy,
    make_system,
    record_log,
    sample_change,
)
from uarl.scripts.sync_copies import ALGORITHM_DIRECTORY
from uarl.scripts.timing import Config, time_call


def time_command(label: str, module: str, **flags: Any) -> None:
    command = [sys.executable, "-m", f"uarl.{module}", *(f"--{k}={v}" for k, v in flags.items())]
    start_time, process = time.perf_counter(), subprocess.run(command, capture_output=True)
    elapsed, name = time.perf_counter() - start_time, module.rpartition(".")[2]
    require(process.returncode in (0, 3), f"{name}.py failed: {process.stderr.decode()[-300:]}")
    print(f"seconds for {name}.py, {label}: {elapsed:.1f} (exit status {process.returncode})")


def benchmark_fit(config: Config) -> None:
    """`describe.py` and `verify.py` on a true system with three changes."""
    for env, noise, scale in itertools.product(config.envs, (0, 0.003), config.scales):
        rng, kinds = np.random.default_rng(0), ("body_mass", "actuator_gainprm", "dof_damping")
        changes = [change for kind in kinds if (change := sample_change(env, kind, rng, 0.3))]
        system = add_sensor_noise(make_system(env, changes), noise)
        log = record_log(system, get_logging_policy(env), 10 * scale, 0)
        label = f"{env}, {len(log)} rows, sensor noise {noise:.1%}"
        with tempfile.TemporaryDirectory() as directory:
            log.save(path := Path(directory, "log.npz"))
            time_command(label, "scripts.describe", env=env, dataset=path)
            time_command(label, "scripts.verify", env=env, target=path, policy="expert")


def benchmark_commands(config: Config) -> None:
    """A scale multiplies the episodes, and a run's weights and rows of metrics."""
    for env, scale in itertools.product(config.envs, config.scales):
        label, episodes = f"{env}, scale {scale}", 20 * scale
        with tempfile.TemporaryDirectory() as directory:
            data, run = Path(directory, "data.npz"), Path(directory, "run")
            seed = time.time_ns() % 2**32  # so that the episodes are not in the cache
            time_command(
                label, "datasets.generate", env=env, episodes=episodes, seed=seed, out=data
            )
            budget = dict(steps=20 * scale, log_every=1, width=round(256 * scale**0.5))
            time_command(label, "algorithms.uarl_td3bc", env=env, dataset=data, out=run, **budget)
            time_command(label, "scripts.evaluate", env=env, policy="expert", episodes=episodes)
            time_command(label, "scripts.report", run=run)
            time_command(label, "scripts.summarize", runs=directory)
            for suffix in ["pt2", *["onnx"] * bool(importlib.util.find_spec("onnxscript"))]:
                time_command(f"{label}, {suffix}", "scripts.export", run=run, out=f"{run}.{suffix}")


def benchmark_loading(config: Config) -> None:
    for env, scale in itertools.product(config.envs, config.scales):
        simulator, row_count = get_simulator(env), 10**6 * scale
        sample = run_episodes(
            env, load_policy("expert", simulator), ParameterDistribution({}), 2, [0]
        )
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "data.npz")
            concatenate_datasets([sample] * (row_count // len(sample))).save(path)
            elapsed = time_call(load_dataset, str(path))
            print(f"seconds to load {row_count:,} rows of .npz, {env}: {elapsed:.2f}")

            model, path = simulator.core.model, Path(directory, "log.csv")
            headers = [
                f"{x}_{name}" for x in ("qpos", "ctrl") for name in get_coordinate_names(model, x)
            ]
            times = np.arange(row_count // 10) / 500
            values = np.sin(times[:, None] + np.arange(len(headers))) / 100
            values[:, : model.nq] += model.qpos0
            header = ",".join(["time", *headers])
            np.savetxt(
                path, np.column_stack([times, values]), "%.6f", ",", header=header, comments=""
            )
            elapsed = time_call(load_recordings, str(path), {}, model)
            print(f"seconds to load {len(times):,} rows of CSV, {env}: {elapsed:.2f}")


def benchmark_startup(config: Config) -> None:
    for flag in ("--help", "--stepz=1"):
        command = [sys.executable, ALGORITHM_DIRECTORY / "uarl_cql.py", flag]
        elapsed = min(time_call(subprocess.run, command, capture_output=True) for _ in range(3))
        print(f"seconds for {flag}: {elapsed:.2f}")


def benchmark_loop(config: Config) -> None:
    """A whole run of `task`, from empty data and compiler caches."""
    for name in config.scripts:
        with tempfile.TemporaryDirectory() as directory:
            caches = {
                "UARL_CACHE": f"{directory}/data",
                "TORCHINDUCTOR_CACHE_DIR": f"{directory}/code",
            }
            command = [
                sys.executable,
                str(ALGORITHM_DIRECTORY / f"{name}.py"),
                f"--config={config.task}",
            ]
            command += [f"--out={directory}/run"]
            elapsed = time_call(subprocess.check_output, command, env=os.environ | caches)
        print(f"seconds for {config.task}, {name}: {elapsed:.0f}")


def benchmark_memory(config: Config) -> None:
    """ant_mass.yaml on the paper's 999 episodes a dataset, in one process, with few updates."""
    for name in config.scripts:
        with tempfile.TemporaryDirectory() as out:
            command = [
                sys.executable,
                str(ALGORITHM_DIRECTORY / f"{name}.py"),
                "--config=ant_mass.yaml",
            ]
            command += ["--episodes=999", "--steps=1000", "--finetune_steps=500", "--threads=1"]
            command += [
                "--online=false",
                "--extra_stages=0",
                f"--compile={config.compile}",
                f"--out={out}",
            ]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
        require(status == 0, f"{name} failed")
        print(f"peak GB at paper scale, {name}: {usage.ru_maxrss * 1024 / 1e9:.2f}")
