"""Verdicts from hardware recordings, checked against a true system in plain MuJoCo."""

import mujoco
import numpy as np
import pytest
from hardware_logs import format_csv
from helpers import TINY_BUDGET, train_script

from uarl.datasets.identification.recorded_scenarios import estimate_disturbances
from uarl.datasets.identification.target_log import find_recordings, load_target_log
from uarl.datasets.identification.windows import WindowPredictor
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.scripts import verify

MODEL = """<mujoco><option timestep="0.002" integrator="implicitfast"/><worldbody><body name="pole">
<joint name="pivot" axis="0 1 0" damping="0.02"/>
<geom type="capsule" fromto="0 0 0 0 0 0.4" size="0.02" mass="1" contype="0"/></body></worldbody>
<actuator><motor name="pivot" joint="pivot" ctrlrange="-2 2"/></actuator></mujoco>"""
TASK = """from pathlib import Path
import gymnasium as gym, numpy as np
from gymnasium.envs.mujoco import MujocoEnv

class Pole(MujocoEnv):  # its observation is not its state, and its action is half the control
    def __init__(self):
        space = gym.spaces.Box(-np.inf, np.inf, (3,))
        super().__init__(str(Path(__file__).with_name("pole.xml")), 10, space)
        self.action_space = gym.spaces.Box(-1, 1, (1,))
    def observe(self):
        return np.r_[np.cos(self.data.qpos), np.sin(self.data.qpos), self.data.qvel / 10]
    def reset_model(self):
        self.set_state(*self.np_random.uniform(-0.1, 0.1, (2, 1)))
        return self.observe()
    def step(self, action):
        self.do_simulation(2 * action, 10)
        angle = self.data.qpos[0]
        return self.observe(), np.cos(angle) - 0.1 * action[0] ** 2, abs(angle) > 0.6, False, {}

if "RecordedPole-v0" not in gym.registry:  # each policy below runs this file again
    gym.register("RecordedPole-v0", Pole, max_episode_steps=100)
gentle = lambda x: np.clip(-2.5 * x[1] - 2.5 * x[2], -1, 1)
weak = lambda x: np.clip(-2.5 * x[1] - 2.5 * x[2], -0.15, 0.15)
stiff = lambda x: np.clip(-25 * x[1] - 5 * x[2], -1, 1)
"""
CONTROLLERS = {"gentle": (5, 0.5, 2), "weak": (5, 0.5, 0.3), "stiff": (50, 1, 2)}  # kp, kd, limit
COLUMNS = {"time": "t", "qpos": ["q"], "qvel": ["v"], "ctrl": ["u"]}


@pytest.fixture(scope="module")
def task_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pole")
    (directory / "pole.xml").write_text(MODEL)
    (directory / "task.py").write_text(TASK)
    return directory / "task.py"


def run_true_system(policy, seed, delay=0.0, push=0.0, excitation=0.0):
    """Two seconds or up to a fall, with 20% more mass and a push of 0.04 s at one second."""
    model, rng = mujoco.MjModel.from_xml_string(MODEL), np.random.default_rng(seed)
    model.body_mass[1] *= 1.2
    data, rows, pending = mujoco.MjData(model), [], [0.0] * round(delay / 0.002)
    data.qpos, data.qvel = rng.uniform(-0.1, 0.1, (2, 1))
    for step in range(1000):
        angle, speed = np.round(data.qpos[0], 4), data.qvel[0] + rng.normal(0, 0.01)
        if step % 10 == 0:
            kp, kd, limit = CONTROLLERS[policy]
            control = rng.normal(-kp * np.sin(angle) - kd * speed, excitation)
            control = np.clip(control, -limit, limit)
        if step % 10 == 0 or rng.random() < 0.5:
            rows.append((data.time, angle, speed, control))
        pending.append(control)
        data.ctrl[:], data.qfrc_applied[:] = pending.pop(0), push * (500 <= step < 520)
        mujoco.mj_step(model, data)
        if abs(data.qpos[0]) > 0.8:
            break
    return dict(zip(("time", "qpos", "qvel", "ctrl"), np.array(rows).T))


def write_logs(directory, **system):
    directory.mkdir()
    for seed in range(4):
        log = run_true_system("gentle", seed, excitation=1.2, **system)
        (directory / f"{seed}.csv").write_text(format_csv(log, "t,q,v,u"))
    return str(directory)


@pytest.mark.parametrize(
    "policy, system, expected",
    [
        ("gentle", dict(delay=0.04), "deploy"),
        ("stiff", dict(delay=0.04), "hold"),
        ("weak", dict(), "deploy"),
        ("weak", dict(push=1.4), "hold"),
    ],
)
def test_verdict_agrees_with_the_true_system(policy, system, expected, task_path, tmp_path):
    angles = [np.abs(run_true_system(policy, seed, **system)["qpos"]).max() for seed in range(10)]
    fall_rate = np.mean(np.array(angles) > 0.6)
    assert fall_rate == 0 if expected == "deploy" else fall_rate > 0.3
    result = verify.verify_policy(
        verify.Config(
            target=write_logs(tmp_path / "logs", **system),
            env=f"{task_path}:RecordedPole-v0",
            policy=f"{task_path}:{policy}",
            columns=COLUMNS,
        )
    )
    assert result["verdict"] == expected and result["checks"]["consistent"]["passed"]
    assert expected == "deploy" or "--columns=" in result["advice"][-1]


def test_disturbances_sum_to_the_impulse_of_a_push(task_path, tmp_path):
    env_id, logs = f"{task_path}:RecordedPole-v0", write_logs(tmp_path / "logs", push=2.0)
    predictor = WindowPredictor(env_id, 1, 1)
    offsets = np.log(1.2) * (np.array(predictor.names) == "body_mass/pole")
    recordings = find_recordings(logs, COLUMNS, get_simulator(env_id))
    inertia = 1.2 * 0.2**2 + predictor.model.body_inertia[1].max()
    sequences = estimate_disturbances(env_id, recordings, offsets, 1)
    impulses = [each[47:55].sum() for each in sequences]  # irregular samples scatter them
    assert np.mean(impulses) == pytest.approx(2.0 * 0.04 / inertia, 0.1)
    assert np.abs([each[:45] for each in sequences]).max() < 0.04


def test_state_arrays_beside_transitions_replay_as_the_task_reported_them(task_path, tmp_path):
    simulator = get_simulator(f"{task_path}:RecordedPole-v0")
    policy = load_policy(f"{task_path}:gentle", simulator)
    log = run_episodes(simulator.env_id, policy, ParameterDistribution({}), 1, [0])
    qpos, qvel = np.arcsin(log.observations[:, 1:2]), 10 * log.observations[:, 2:]
    np.savez(tmp_path / "log.npz", **log.get_arrays(), qpos=qpos, qvel=qvel)
    replayed = load_target_log(str(tmp_path / "log.npz"), {}, simulator).transitions
    for key in ("observations", "actions", "rewards", "next_observations"):
        assert getattr(replayed, key) == pytest.approx(getattr(log, key)[:-1], abs=1e-5)


def test_training_steers_to_the_recorded_system(task_path, tmp_path):
    task = dict(env=f"{task_path}:RecordedPole-v0", policy=f"{task_path}:gentle", columns=COLUMNS)
    target = write_logs(tmp_path / "logs", delay=0.02)
    result = train_script("uarl_td3bc", tmp_path / "run", **TINY_BUDGET, **task, target=target)
    stage, delay = result["stages"][-1], result["physics"]["parameters"]["action_delay"]["value"]
    assert delay == pytest.approx(0.02, 0.1) and stage["trained"]["action_delay"][1] > delay
    assert stage["online"]["at_target"] and result["performance"]
