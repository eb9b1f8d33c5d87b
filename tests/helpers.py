import importlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.seeds import train_seeds
from uarl.datasets.simulation.distribution import ParameterDistribution, parse_range
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.scripts.random_systems import QUADRUPED, record_log
from uarl.scripts.sync_copies import ALGORITHMS

ROOT = Path(__file__).parents[1]
TASKS = ["Ant-v4", "HalfCheetah-v4", "Hopper-v4", "Swimmer-v4", "Walker2d-v4"]
BASELINES = ("bc", "iql", "doge", "mcq", "pbrl", "rorl", "darl")
TINY_BUDGET = dict(
    steps=6,
    finetune_steps=4,
    online_steps=4,
    episodes=2,
    eval_episodes=2,
    extra_stages=0,
    threads=1,
)
TINY_BUDGET |= dict(
    simulation_count=2,
    samples_per_update=32,
    width=16,
    batch_size=16,
    repulsive_batch_size=8,
    device="cpu",
)
__all__ = ["ALGORITHMS"]


class Reach(gym.Env):
    """Move a point to 100. Observations are far from zero, and actions are not centred on it."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1.0, 5.0, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-2, 2)
        return np.array([100 + self.x, 0], np.float32), {}

    def step(self, action):
        self.x = float(np.clip(self.x + (action[0] - 2) / 3, -3, 3))
        return np.array([100 + self.x, 0], np.float32), -abs(self.x), False, False, {}


class RandomizedReach(Reach):
    _reset_noise_scale = 1.0  # a parameter, so that the loop runs


class PositiveReach(Reach):
    def step(self, action):
        observation, reward, *others = super().step(action)
        return observation, reward + 3, *others


if "Reach-v0" not in gym.registry:
    gym.register("Reach-v0", Reach, max_episode_steps=10)
    gym.register("PositiveReach-v0", PositiveReach, max_episode_steps=10)
    gym.register("RandomizedReach-v0", RandomizedReach, max_episode_steps=10)
    for task in TASKS:  # the real tasks with short episodes; "helpers:ShortAnt-v4" in a subprocess
        gym.register(f"Short{task}", gym.spec(task).entry_point, max_episode_steps=60)
    pendulum = gym.spec("InvertedPendulum-v4").entry_point
    gym.register("ShortInvertedPendulum-v4", pendulum, max_episode_steps=40)
    gym.register("MediumHopper-v4", gym.spec("Hopper-v4").entry_point, max_episode_steps=300)


def mark_slow(values, *slow_values):
    """Test parameters, of which `slow_values` run only in `make test-all`."""
    import pytest  # subprocesses import this module for its tasks

    return [pytest.param(x, marks=pytest.mark.slow) if x in slow_values else x for x in values]


def import_algorithm(name):
    return importlib.import_module(f"uarl.algorithms.{'baselines.' * (name in BASELINES)}{name}")


def get_shipped_policy(task, kind="expert"):
    name = task.split("-")[0].removeprefix("Short").removeprefix("Medium").lower()
    return str(ROOT / "datasets/policies" / f"{name}_{kind}.npz")


def collect_log(task, episodes=5, seed=0, policy=None, **physics):
    """Short episodes of the shipped expert."""
    env = f"Short{task}"
    distribution = ParameterDistribution(
        {name: parse_range(value, name) for name, value in physics.items()}
    )
    return run_episodes(
        env,
        load_policy(policy or get_shipped_policy(task), get_simulator(env)),
        distribution,
        episodes,
        [seed],
    )


def record_true_log(system, episode_count, controller="expert", seed=0, deterministic=False):
    if controller in ("expert", "medium"):
        is_shipped = system.env_id != QUADRUPED
        controller = get_shipped_policy(system.env_id, controller) if is_shipped else "random"
    policy = load_policy(controller, get_simulator(system.env_id))
    return record_log(
        system, policy.make_deterministic() if deterministic else policy, episode_count, seed
    )


def add_log_noise(log, fraction):
    """Two independent readings of each instant."""
    shape = (2, *log.observations.shape)
    noise = np.float32(
        fraction * log.observations.std(0) * np.random.default_rng(0).normal(size=shape)
    )
    return replace(
        log,
        observations=log.observations + noise[0],
        next_observations=log.next_observations + noise[1],
    )


def make_halfcheetah_config(**overrides):
    task = dict(env="helpers:ShortHalfCheetah-v4", policy=get_shipped_policy("HalfCheetah-v4"))
    return TINY_BUDGET | task | dict(ladder={"mass": [1, 1.1]}) | overrides


def train_script(name, out, **settings):
    module = import_algorithm(name)
    return module.train(module.Config(**settings, out=str(out)))


def load_weights(directory):
    return load_checkpoint(Path(directory)).agent


def has_same_weights(first, second):
    first, second = load_weights(first), load_weights(second)
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


def is_same_run(first, second):
    metrics = [(directory / "metrics.jsonl").read_text() for directory in (first, second)]
    return has_same_weights(first, second) and metrics[0] == metrics[1]


def train_script_seeds(name, out, **settings):
    module = import_algorithm(name)
    return train_seeds(module.train, module.Config(**settings, out=str(out)))


def make_reach_config(**overrides):
    """Three stages on a task that takes no time to simulate."""
    task = dict(env="helpers:RandomizedReach-v0", policy="random", ladder={"noise": [1, 2, 3]})
    budget = dict(steps=21, finetune_steps=20, online_steps=40, log_every=13, samples_per_update=6)
    return TINY_BUDGET | task | budget | overrides


def make_command(script, **settings):
    return [sys.executable, str(ROOT / script), *(f"--{k}={v}" for k, v in settings.items())]


def call_script(script, **settings):
    return subprocess.run(make_command(script, **settings), capture_output=True, text=True)
