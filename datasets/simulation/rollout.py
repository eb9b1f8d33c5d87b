"""Run a policy in randomized simulators, and cache the episodes."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from uarl.datasets.simulation.distribution import (
    ParameterDistribution,
    Scenario,
    ScenarioDistribution,
)
from uarl.datasets.simulation.episode_group import EpisodeGroup
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.simulation.stepping import make_stepper
from uarl.datasets.storage.dataset import Dataset, concatenate_datasets
from uarl.datasets.storage.errors import InputError
from uarl.datasets.storage.files import compute_digest
from uarl.datasets.storage.readers import load_dataset

THREAD_POOLS = ThreadpoolController()


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_cache_directory() -> Path:
    return Path(os.environ.get("UARL_CACHE") or Path.home() / ".cache" / "uarl")


def run_episodes(
    env_id: str,
    policy: Policy,
    distribution: ScenarioDistribution,
    episode_count: int,
    seed: Sequence[int],
    thread_count: int = 1,
    max_steps: int | None = None,
) -> Dataset:
    """Episodes with one sampled scenario each. `thread_count` does not change the result.

    The metadata lists each episode's `physics`, and whether it `succeeded` by the task's info.
    """
    simulator, stepper = get_simulator(env_id), make_stepper(env_id, thread_count)
    horizon = min(max_steps or simulator.horizon, simulator.horizon)
    groups = np.array_split(
        range(episode_count), math.ceil(episode_count / stepper.max_episode_count)
    )
    episodes, label = [], f"simulating {episode_count} episodes"
    with THREAD_POOLS.limit(limits=1, user_api="blas"):  # threads slow down products this small
        for index, members in enumerate(tqdm(groups, label, leave=False, disable=None, delay=1)):
            rng = np.random.default_rng([*seed, index])
            scenarios = [distribution.sample(rng) for _ in members]
            group = EpisodeGroup(simulator, stepper, len(members), horizon)
            episodes += _run_group(group, policy, scenarios, rng)
    metadata = {key: [each.metadata[key] for each in episodes] for key in ("physics", "succeeded")}
    return concatenate_datasets(episodes, env=env_id, seed=list(seed), **metadata)


def _run_group(
    group: EpisodeGroup, policy: Policy, scenarios: list[Scenario], rng: np.random.Generator
) -> list[Dataset]:
    """Run one episode for each scenario, with one policy call a step for all of them."""
    count = len(scenarios)
    running, controller = np.arange(count), policy.start_episodes(count, rng)
    group.reset(running, scenarios, rng.integers(2**31, size=count).tolist(), rng)
    while len(running):
        actions = controller(group.get_observations(running), running)
        running = running[~group.step(running, actions, rng)]
    return [group.get_transitions(index) for index in range(count)]


def collect_episodes(
    env_id: str,
    policy: Policy,
    distribution: ScenarioDistribution,
    episode_count: int,
    seed: Sequence[int],
    thread_count: int = 1,
    directory: Path | None = None,
    max_steps: int | None = None,
) -> Dataset:
    """`run_episodes`, cached in `directory` under a digest of all that determines its result.

    Scenarios from a log are not cached.
    """
    if not isinstance(distribution, ParameterDistribution):
        return run_episodes(
            env_id, policy, distribution, episode_count, seed, thread_count, max_steps
        )
    simulator = get_simulator(env_id)
    task = [simulator.digest, min(max_steps or simulator.horizon, simulator.horizon)]
    versions = [gym.__version__, mujoco.__version__, np.__version__]
    sampling = [vars(distribution), episode_count, list(seed)]
    key = compute_digest(task, versions, policy.compute_digest(), sampling)
    path = (directory or get_cache_directory()) / f"{key}.npz"
    with contextlib.suppress(InputError):  # a missing or damaged file is generated again
        return load_dataset(str(path))
    dataset = run_episodes(
        env_id, policy, distribution, episode_count, seed, thread_count, max_steps
    )
    with contextlib.suppress(OSError):  # the cache may be read-only
        dataset.save(path)
    return dataset
