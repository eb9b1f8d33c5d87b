import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import TASKS, call_script, collect_log, get_shipped_policy

from uarl.datasets.simulation import rollout
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.recipes import get_score_references, make_recipe
from uarl.datasets.simulation.rollout import collect_episodes, run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.scripts.train_behavior import GOALS

CHEETAH = "ShortHalfCheetah-v4"


def test_the_command_writes_d4rl_keys_and_keeps_a_users_file(tmp_path):
    out = tmp_path / "a.npz"
    settings = dict(env="Hopper-v4", policy="random", episodes=3, mass=[1, 2], out=out)
    settings |= {"dof_damping/foot_joint": 3, "action_delay": 0.004}
    assert call_script("datasets/generate.py", **settings).returncode == 0
    with np.load(out, allow_pickle=False) as file:
        arrays = dict(file)
    physics = json.loads(str(arrays.pop("metadata")))["physics"]
    assert (physics[0]["dof_damping/foot_joint"], physics[0]["action_delay"]) == (3, 0.004)
    masses = [each["mass"] for each in physics]
    assert len(set(masses)) == 3 and all(1 <= mass <= 2 for mass in masses)
    assert (arrays["terminals"] | arrays["timeouts"]).sum() == 3
    np.savez(out, **arrays)
    refused = call_script("datasets/generate.py", **settings)
    assert refused.returncode == 2 and "--overwrite" in refused.stderr


def test_results_do_not_depend_on_thread_count():
    policy, distribution = (
        load_policy("random", get_simulator(CHEETAH)),
        ParameterDistribution({"mass": [1, 2]}),
    )
    one, two = (
        run_episodes(CHEETAH, policy, distribution, 11, [3], thread_count)
        for thread_count in (1, 2)
    )
    assert one.compute_digest() == two.compute_digest() and len(one.get_returns()) == 11


def test_cache_key_includes_every_input(tmp_path, monkeypatch):
    policy, idle = (load_policy(name, get_simulator(CHEETAH)) for name in ("random", "idle"))
    base = dict(
        env_id=CHEETAH,
        policy=policy,
        distribution=ParameterDistribution({}),
        episode_count=1,
        seed=[0],
        directory=tmp_path,
    )
    changes = [
        {},
        {"policy": idle},
        {"distribution": ParameterDistribution({"mass": [2, 2]})},
        {"episode_count": 2},
    ]
    changes += [{"seed": [1]}, {"env_id": "HalfCheetah-v4"}]
    first = [collect_episodes(**base | change).compute_digest() for change in changes]
    monkeypatch.setattr(rollout, "run_episodes", None)
    assert [collect_episodes(**base | change).compute_digest() for change in changes] == first
    assert len(set(first)) == len(changes)


def test_only_a_fall_is_a_terminal_even_on_the_last_step():
    class TerminatingEnv(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

        def reset(self, seed=None, options=None):
            self.time = 0
            return np.zeros(1), {}

        def step(self, action):
            self.time += 1
            return np.full(1, self.time), 0, self.time == 3 and action[0] > 0, False, {}

    gym.register("Faller-v0", TerminatingEnv, max_episode_steps=3)
    data = run_episodes(
        "Faller-v0",
        load_policy("random", get_simulator("Faller-v0")),
        ParameterDistribution({}),
        9,
        [0],
    )
    terminated = data.actions[2::3, 0] > 0
    assert 0 < terminated.sum() < 9
    assert (data.terminals[2::3] == terminated).all() and (data.timeouts[2::3] == ~terminated).all()
    assert (data.next_observations[2::3] == 3).all()


def test_damaged_cache_file_is_generated_again(tmp_path):
    arguments = (
        CHEETAH,
        load_policy("random", get_simulator(CHEETAH)),
        ParameterDistribution({}),
        1,
        [0],
        1,
    )
    expected = collect_episodes(*arguments, tmp_path).compute_digest()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:500])
    assert collect_episodes(*arguments, tmp_path).compute_digest() == expected
    assert collect_episodes(*arguments, path / "not_a_directory").compute_digest() == expected


def test_edit_to_the_code_of_a_task_gives_fresh_data(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    source = """
import gymnasium as gym
from gymnasium.envs.mujoco.swimmer_v5 import SwimmerEnv
class Task(SwimmerEnv):
    def step(self, action):
        return super().step(action)[0], BONUS * (self.data.time > 0.1), False, False, {}
gym.register("Edited-v0", Task, max_episode_steps=5)
"""
    for bonus in (1, 2):
        (tmp_path / "edited.py").write_text(source.replace("BONUS", str(bonus)))
        call_script(
            "datasets/generate.py", env="edited:Edited-v0", policy="random", out=tmp_path / "a.npz"
        )
        assert np.load(tmp_path / "a.npz")["rewards"].max() == bonus


@pytest.mark.parametrize("task", TASKS)
def test_shipped_policies_reach_their_documented_returns(task):
    returns = {}
    for kind in ("expert", "medium"):
        policy = load_policy(kind, get_simulator(task))
        returns[kind] = np.median(
            run_episodes(task, policy, ParameterDistribution({}), 5, [7]).get_returns()
        )
    assert returns["expert"] > 0.95 * GOALS[task.split("-")[0].lower()]
    assert 0.2 < returns["medium"] / returns["expert"] < 0.6


def test_ant_expert_runs_on_v5():
    policy = load_policy("expert", get_simulator("Ant-v5"))
    assert (
        run_episodes("Ant-v5", policy, ParameterDistribution({}), 3, [0]).get_returns().max() > 3000
    )


def test_medium_expert_is_both_recipes():
    medium, expert, both = (
        make_recipe("Hopper-v4", name, 2, 0, 1).get_returns()
        for name in ("medium", "expert", "medium-expert")
    )
    assert [*both] == [*medium, *expert]


def test_dataset_views_keep_episode_ends():
    data = collect_log("Hopper-v4", 3, policy=get_shipped_policy("Hopper-v4"))
    assert [len(rows) for rows in data.truncate_episodes(4).get_episode_rows()] == [4, 4, 4]
    assert set(data.sample_episodes(2).get_returns()) < set(data.get_returns())


@pytest.mark.parametrize("env_id", ["AdroitHandDoor-v1", "Hopper-v4?max_episode_steps=9"])
def test_task_whose_returns_differ_from_d4rls_has_no_references(env_id):
    assert get_score_references(env_id, collect_log("Hopper-v4", 1)) is None
