from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv
from helpers import TASKS

from uarl.datasets.simulation import rollout
from uarl.datasets.simulation.delay import delay_controls
from uarl.datasets.simulation.distribution import ParameterDistribution, Scenario
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.simulation.state_map import get_state_map
from uarl.datasets.simulation.stepping import BatchStepper, GymnasiumStepper, make_stepper

RANGES = {"mass": [0.5, 2], "friction": [0.5, 2], "action_delay": [0, 0.01]}


def assert_matches_env_step(monkeypatch, env_id, policy_name, distribution, max_steps=150):
    policy = load_policy(policy_name, get_simulator(env_id))
    actual = rollout.run_episodes(env_id, policy, distribution, 3, [4], 2, max_steps)
    with monkeypatch.context() as patch:
        patch.setattr(rollout, "make_stepper", lambda env_id, _: GymnasiumStepper(env_id))
        expected = rollout.run_episodes(env_id, policy, distribution, 3, [4], 1, max_steps)
    for key, array in expected.get_arrays().items():
        np.testing.assert_allclose(getattr(actual, key), array, atol=1e-5 * (key == "rewards"))
    return actual


@pytest.mark.parametrize("policy", ["expert", "random"])
@pytest.mark.parametrize(
    "task", [*TASKS, "Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Swimmer-v5"]
)
def test_batch_gives_the_episodes_of_env_step(monkeypatch, task, policy):
    assert isinstance(make_stepper(task, 1), BatchStepper)
    episodes = assert_matches_env_step(monkeypatch, task, policy, ParameterDistribution(RANGES))
    if policy == "random":
        assert episodes.terminals.any() == task.startswith(("Ant", "Hopper", "Walker2d"))


def make_patched_hopper():
    env = HopperEnv()
    env.control_cost = lambda action: 1.0
    return env


@pytest.mark.parametrize(
    "name, options",
    [
        (
            "Clipped",
            dict(
                additional_wrappers=(
                    gym.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=0.5),
                )
            ),
        ),
        ("Weighted", dict(kwargs={"forward_reward_weight": 9})),
        (
            "Factory",
            dict(entry_point=lambda: HopperEnv(healthy_z_range=(1.24, 2), ctrl_cost_weight=1)),
        ),
        ("Endless", dict(entry_point=lambda: HopperEnv(terminate_when_unhealthy=False))),
        ("Patched", dict(entry_point=make_patched_hopper)),
    ],
)
def test_modified_task_keeps_its_own_rules(monkeypatch, name, options):
    gym.register(f"{name}-v0", **{"entry_point": HopperEnv} | options, max_episode_steps=50)
    assert_matches_env_step(monkeypatch, f"{name}-v0", "random", ParameterDistribution({}))


def test_scenario_perturbations_apply_on_both_steppers(monkeypatch):
    offsets, dropouts = np.zeros((40, len(get_state_map("Hopper-v4").columns))), np.arange(40) > 30
    offsets[20, 5] = 0.3
    scenarios = [
        Scenario({}),
        Scenario({}, physics_changes={10: {"mass": 1.2, "action_delay": 0.003}}),
        Scenario({}, state_offsets=offsets),
        Scenario({}, dropouts=dropouts),
    ]
    baseline, *others = (
        assert_matches_env_step(
            monkeypatch,
            "Hopper-v4",
            "expert",
            SimpleNamespace(sample=lambda _, each=each: each),
            40,
        )
        for each in scenarios
    )
    differences = [(each.next_observations != baseline.next_observations).any(1) for each in others]
    assert [int(each.argmax()) for each in differences] == [10, 20, 31]


def test_fractional_delay_averages_two_controls():
    timeline = np.array([[0.0, 0, 1, 1, 3, 3]])[..., None].repeat(3, axis=0)
    delayed = delay_controls(timeline, np.array([0, 1.25, 3]), 2)[..., 0]
    np.testing.assert_allclose(delayed, [[3, 3], [1, 2.5], [0, 1]])
