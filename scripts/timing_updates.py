"""The parts of benchmark.py that time updates."""

import contextlib
import importlib
import io
import itertools
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.machine import set_up_torch
from uarl.datasets.experiment.options import list_algorithms
from uarl.datasets.experiment.run_directory import complete_stored_config
from uarl.datasets.experiment.seeds import train_seeds
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import require
from uarl.scripts.finished_run import import_file
from uarl.scripts.timing import Config, time_call

EQUAL_WORK: dict[str, dict[str, Any]] = {  # `steps` gives a few seconds of each
    "uarl_td3bc": dict(steps=2000, actor_every=2, actor_depth=2, critic_depth=2),
    "uarl_awac": dict(steps=1000, actor_every=1, actor_depth=3, critic_depth=3),
    "uarl_cql": dict(steps=120, actor_every=1, actor_depth=3, critic_depth=3),
    "edac": dict(steps=120, actor_every=1, actor_depth=3, critic_depth=3),
    "sqog": dict(steps=800, actor_every=3, actor_depth=4, critic_depth=4),  # as its authors run it
}
BASELINE_STEPS = dict(bc=3000, iql=800, doge=200, darl=60, mcq=30, pbrl=24, rorl=20)
D3RLPY = """
import sys, time, numpy as np, torch, d3rlpy
name, states, actions, threads = sys.argv[1], *map(int, sys.argv[2:])
torch.set_num_threads(threads)
columns = [np.random.uniform(-1, 1, (50_000, size)).astype("f") for size in (states, actions, 1)]
data = d3rlpy.dataset.MDPDataset(*columns, np.arange(50_000) % 1000 == 999)
kind = {"uarl_td3bc": "TD3PlusBC", "uarl_awac": "AWAC", "uarl_cql": "CQL"}[name]
layers = d3rlpy.models.VectorEncoderFactory([256] * (2 if name == "uarl_td3bc" else 3))
settings = dict(batch_size=256, actor_encoder_factory=layers, critic_encoder_factory=layers)
settings |= {"alpha_learning_rate": 0.0} if name == "uarl_cql" else {}
agent = getattr(d3rlpy.algos, kind + "Config")(**settings).create("cpu:0")
agent.build_with_dataset(data)
for seconds in (1, 5):
    began, count = time.perf_counter(), 0
    while time.perf_counter() < began + seconds:
        agent.update(data.sample_transition_batch(256))
        count += 1
print(count / (time.perf_counter() - began))
"""


def import_script(name: str) -> ModuleType:
    require(
        name in list_algorithms(), f"script {name} is not one of {', '.join(list_algorithms())}"
    )
    return import_file(str(list_algorithms()[name]))


def measure_update_rate(module: ModuleType, settings: dict[str, Any], seed_count: int = 1) -> float:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        if seed_count == 1:
            return module.train(module.Config(**settings, out=out))["updates_per_second"]
        config = module.Config(**settings, out=out, seeds=[*range(seed_count)])
        return sum(each["updates_per_second"] for each in train_seeds(module.train, config))


def count_update_flops(module: ModuleType, settings: dict[str, Any]) -> float:
    """In matrix products. The difference of two runs leaves out what is not an update."""
    counts, period = [], settings.get("actor_every", 2)
    for steps in (period, 2 * period):
        with FlopCounterMode(display=False) as counter:
            changes = dict(steps=steps, compile=False, graph_updates=0)
            measure_update_rate(module, settings | changes)
        counts.append(counter.get_total_flops())
    return (counts[1] - counts[0]) / period


def measure_flop_rate(dtype: torch.dtype) -> float:
    """Of `torch.mm` on the CPU, at the size of a hidden layer."""
    left, right = torch.rand(2, 256, 256, dtype=dtype)
    return 2 * 256**3 / median(time_call(torch.mm, left, right) for _ in range(2000))


def benchmark_updates(config: Config) -> None:
    """A baseline has its default sizes."""
    for name, env, threads in itertools.product(config.scripts, config.envs, config.threads):
        module = import_script(name)
        label = f"updates a second, {name}, {env}, {threads} threads"
        for precision, episodes in itertools.product(config.precisions, config.episodes):
            settings = dict(env=env, threads=threads, precision=precision, episodes=episodes)
            settings |= dict(dataset="expert", eval_episodes=2, eval_every=10**9)
            settings |= dict(compile=config.compile, device=config.device)
            settings |= dict(graph_updates=config.graph_updates)
            work = EQUAL_WORK.get(name) or dict(steps=BASELINE_STEPS[name])
            settings |= work | dict(steps=round(work["steps"] * config.step_scale))
            rate, limit = measure_update_rate(module, settings, config.seed_count), ""
            device, dtype = set_up_torch(module.Config(**settings))
            if device.type == "cpu":
                max_rate = measure_flop_rate(dtype) / count_update_flops(module, settings)
                limit = f" ({rate / max_rate:.0%} of the matrix-product limit)"
            print(f"{label}, {precision}, {episodes} episodes: {rate:.1f}{limit}")
        if config.d3rlpy and name.startswith("uarl"):
            sizes = [get_simulator(env).observation_size, len(get_simulator(env).low), threads]
            command = [config.d3rlpy, "-c", D3RLPY, name, *map(str, sizes)]
            print(f"{label}, d3rlpy: {float(subprocess.check_output(command).split()[-1]):.1f}")


def benchmark_trained(config: Config) -> None:
    """A run's trained weights against fresh ones, since denormal numbers come with training."""
    for directory in config.runs:
        checkpoint = load_checkpoint(Path(directory))
        name, stored = checkpoint.algorithm, complete_stored_config(checkpoint.config)
        require(name in EQUAL_WORK, f"{directory} is not a run of {', '.join(EQUAL_WORK)}")
        module = import_script(name)
        settings = module.Config(**stored | dict(compile=config.compile, device="cpu", threads=1))
        statistics = [checkpoint.agent[f"normalizer.{x}"] for x in ("mean", "std", "low", "high")]
        normalizer, dtype = module.Normalizer(*statistics), set_up_torch(settings)[1]
        trained, fresh = agents = [module.Agent(settings, normalizer, dtype) for _ in range(2)]
        trained.load_state_dict(checkpoint.agent)
        trained.is_online = fresh.is_online = settings.online
        policy = load_policy(Path(directory, "policy.npz"), get_simulator(settings.env))
        data = run_episodes(settings.env, policy, ParameterDistribution({}), 5, [0])
        table = module.Replay([data], normalizer, module.ReturnSettings()).rows
        updates, times = [*map(module.make_updates, agents)], []
        for critics, actor, _ in updates * 100:
            rows = module.sample_rows(table, settings.batch_size)
            times.append(time_call(critics, rows, None) + time_call(actor, rows))
        ratio = median(times[::2]) / median(times[1::2])
        print(f"time of a trained update over a fresh one, {name}: {ratio:.2f}")


def benchmark_overhead(config: Config) -> None:
    """What `repel` adds to an update. Calls alternate, since the machine's speed drifts."""
    data = run_episodes(
        "Ant-v4", load_policy("expert", get_simulator("Ant-v4")), ParameterDistribution({}), 5, [0]
    )
    for name in config.scripts:
        module = importlib.import_module(f"uarl.algorithms.{name}")
        settings = module.Config("Ant-v4", diversity="repel", compile=config.compile)
        statistics = data.observations.mean(0), data.observations.std(0)
        normalizer = module.Normalizer(
            *statistics, get_simulator("Ant-v4").low, get_simulator("Ant-v4").high
        )
        agent = module.Agent(settings, normalizer, set_up_torch(settings)[1])
        critics, actor, _ = module.make_updates(agent)
        table = module.Replay([data], normalizer, module.ReturnSettings()).rows
        times: dict[bool, list[float]] = {False: [], True: []}
        for use_mean_q in [False, True] * 150:
            agent.use_mean_q, rows = use_mean_q, module.sample_rows(table, settings.batch_size)
            repulsive_rows = (
                module.sample_rows(table, settings.repulsive_batch_size) if use_mean_q else None
            )
            elapsed = (
                time_call(critics, rows, repulsive_rows)
                + time_call(actor, rows) / settings.actor_every
            )
            times[use_mean_q].append(elapsed)
        print(f"time that repel adds, {name}: {median(times[True]) / median(times[False]) - 1:.1%}")
