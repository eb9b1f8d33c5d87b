"""Verdicts on a policy alone, against logs from true systems in plain Gymnasium."""

import hashlib
import json
import shlex
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.swimmer_v4 import SwimmerEnv
from helpers import (
    add_log_noise,
    call_script,
    get_shipped_policy,
    import_algorithm,
    record_true_log,
)

from uarl.datasets.experiment.options import parse_config
from uarl.datasets.gate.checks import evaluate_gate
from uarl.datasets.gate.target import GateSettings, Target, measure_nominal_return
from uarl.datasets.gate.verdict import PolicyFile
from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset, concatenate_datasets
from uarl.scripts.random_systems import make_action_function
from uarl.scripts.true_system import Edit, TrueSystem

CHEETAH, HOPPER, SWIMMER = "ShortHalfCheetah-v4", "MediumHopper-v4", "ShortSwimmer-v4"
IDENTIFICATIONS = {}  # by task and log, since several tests judge one log twice
HEAVY_TORSO = (Edit("body_mass", 1, 3.0),)


def judge_log(env_id, log, policy_name=None, behavior=None, **settings):
    simulator, settings = get_simulator(env_id), GateSettings(**settings)
    policy = load_policy(policy_name or get_shipped_policy(env_id), simulator)
    nominal_return = measure_nominal_return(env_id, policy, settings)
    key = env_id, log.compute_digest()
    if key not in IDENTIFICATIONS:
        IDENTIFICATIONS[key] = identify_physics(env_id, log)
    target = Target(env_id, log, IDENTIFICATIONS[key], settings, nominal_return, behavior)
    return evaluate_gate(policy, PolicyFile("policy", None), target)


@pytest.fixture(scope="module")
def hopper_log():
    return record_true_log(TrueSystem(HOPPER), 4)


@pytest.mark.parametrize("noise", [0, pytest.param(0.003, marks=pytest.mark.slow)])
def test_policy_that_works_deploys(noise):
    verdict = judge_log(
        HOPPER,
        add_log_noise(
            record_true_log(TrueSystem(HOPPER, push_force=20, event_period=150), 4), noise
        ),
    )
    assert (
        verdict.decision == "deploy"
        and "this policy, which recorded it" in verdict.checks["consistent"].detail
    )
    assert [name for name, check in verdict.checks.items() if check.passed is None] == [
        "familiar",
        "covered",
    ]


@pytest.mark.parametrize(
    "fault, noise, controller",
    [
        (dict(dropout_steps=15), 0, "expert"),
        (dict(push_force=500), 0, "medium"),
        (dict(push_force=500), 0.003, "expert"),
    ],
    ids=str,
)
def test_disturbances_that_the_policy_does_not_survive_give_hold(fault, noise, controller):
    system = TrueSystem(HOPPER, **fault, event_period=150)
    assert record_true_log(system, 10, seed=1, deterministic=True).get_termination_rate() > 0.3
    verdict = judge_log(HOPPER, add_log_noise(record_true_log(system, 6, controller), noise))
    assert verdict.decision == "hold"
    assert verdict.performance.termination_rate > 0.2


def test_dropouts_that_are_logged_as_zero_actions_give_hold():
    act, steps = (
        make_action_function(load_policy("expert", get_simulator("Hopper-v4")), 0),
        iter(range(999)),
    )
    arrays = TrueSystem(HOPPER).run_episodes(lambda x: act(x) * (next(steps) % 150 < 135), 6, 0)
    verdict = judge_log(HOPPER, Dataset(**arrays))
    assert "competent" in verdict.failed_checks and not verdict.performance.is_stable


@pytest.mark.slow
def test_small_model_error_deploys_only_the_policy_that_recorded_the_log():
    log = record_true_log(TrueSystem(CHEETAH, slope_degrees=3), 20)
    own, other = (
        judge_log(CHEETAH, log, get_shipped_policy(CHEETAH, kind), competence=0.1)
        for kind in ("expert", "medium")
    )
    assert own.decision == "deploy" and "with a correction" in own.checks["consistent"].detail
    assert "model mismatch" in other.checks["consistent"].detail and other.decision == "hold"


def test_model_error_that_the_policy_does_not_survive_gives_hold():
    system = TrueSystem(HOPPER, slope_degrees=-8)
    assert record_true_log(system, 10, seed=1, deterministic=True).get_termination_rate() > 0.3
    assert judge_log(HOPPER, record_true_log(system, 6, "medium")).decision == "hold"


def test_termination_limit_is_absolute():
    log = record_true_log(TrueSystem(HOPPER, HEAVY_TORSO), 6)
    verdict = judge_log(HOPPER, log)
    assert log.get_termination_rate() == verdict.performance.termination_rate == 1
    assert verdict.failed_checks == ["competent"]


@pytest.mark.slow
def test_log_of_another_controller_gives_the_same_decision_and_the_behaviour_is_reported():
    behavior = load_policy("random", get_simulator(HOPPER))
    verdict = judge_log(HOPPER, record_true_log(TrueSystem(HOPPER), 4, "medium"), behavior=behavior)
    assert (
        verdict.decision == "deploy"
        and "controller is unknown" in verdict.checks["consistent"].detail
    )
    assert verdict.behavior["termination_rate"] == 1 and verdict.performance.termination_rate == 0


def test_logged_terminations_outside_the_rule_of_the_task_give_hold(hopper_log):
    log = hopper_log.truncate_episodes(200)
    verdict = judge_log(HOPPER, replace(log, terminals=log.timeouts, timeouts=log.terminals))
    assert verdict.failed_checks == ["consistent"]
    assert "4 of 4 logged terminations" in verdict.checks["consistent"].detail


def test_falls_that_the_simulated_controller_does_not_repeat_give_hold():
    """The controller acts on a corrupted reading that the log does not show."""
    act, steps = (
        make_action_function(load_policy("expert", get_simulator("Hopper-v4")), 0),
        iter(range(999)),
    )
    arrays = TrueSystem(HOPPER).run_episodes(lambda x: act(x * (next(steps) < 200)), 6, 0)
    verdict = judge_log(HOPPER, Dataset(**arrays))
    assert (
        verdict.failed_checks == ["consistent"]
        and "fails 6 times" in verdict.checks["consistent"].detail
    )


def test_duplicated_episodes_count_once(hopper_log):
    log = concatenate_datasets([hopper_log.sample_episodes(1).truncate_episodes(100)] * 5)
    assert (
        judge_log(HOPPER, log).checks["enough data"].detail
        == "the target has 100 distinct transitions; log at least 300"
    )


@pytest.mark.slow
def test_short_episodes_state_the_duration_that_they_cover():
    check = judge_log(HOPPER, record_true_log(TrueSystem(HOPPER), 6).truncate_episodes(75)).checks[
        "enough data"
    ]
    assert check.passed and "only what occurs within 75 steps (0.6 s)" in check.detail


@pytest.mark.slow
def test_one_recording_is_judged_on_its_transitions_however_it_is_cut():
    recording = record_true_log(TrueSystem("Hopper-v4"), 1)
    pieces = np.split(np.arange(1000), 10)
    logs = recording, recording.select_episodes(pieces), recording.select_episodes(pieces[3::2])
    verdicts = [judge_log(HOPPER, log, competence=0.6) for log in logs]
    assert [each.decision for each in verdicts] == ["deploy"] * 3
    assert verdicts[0].performance.min_return == pytest.approx(
        verdicts[1].performance.min_return, 0.03
    )


def test_idle_policy_is_held_however_poor_the_reference():
    log = record_true_log(TrueSystem("ShortHopper-v4"), 3, "idle")
    assert (
        "--reference_return" in judge_log("ShortHopper-v4", log, "idle").checks["competent"].detail
    )
    assert judge_log("ShortHopper-v4", log, "idle", reference_return=200).failed_checks == [
        "competent"
    ]


def test_logged_rewards_do_not_set_the_reference():
    log = record_true_log(TrueSystem(SWIMMER), 5)
    verdicts = [
        judge_log(SWIMMER, replace(log, rewards=factor * log.rewards)) for factor in (0, 50)
    ]
    assert verdicts[0] == verdicts[1] and verdicts[0].decision == "deploy"


class SwimToGoal(SwimmerEnv):
    reports_success = False

    def step(self, action):
        observation, _, _, _, info = super().step(action)
        is_at_goal = bool(self.data.qpos[0] > 1)
        return (
            observation,
            10.0 * is_at_goal + self.data.qvel[0],
            is_at_goal,
            False,
            {"is_success": is_at_goal and self.reports_success},
        )

    def reset_model(self):
        self._reset_noise_scale = 0.01
        return super().reset_model()


@pytest.mark.parametrize(
    "reports_success, termination, policy, expected",
    [
        (False, "failure", None, False),
        (False, "success", None, True),
        (True, "failure", None, True),
        (False, "success", "idle", False),
    ],
)
def test_termination_can_mean_success(reports_success, termination, policy, expected):
    env_id = f"SwimToGoal-v{int(reports_success)}"
    if env_id not in gym.registry:
        gym.register(
            env_id,
            type("Task", (SwimToGoal,), {"reports_success": reports_success}),
            max_episode_steps=150,
        )
    log = Dataset(
        **TrueSystem(env_id).run_episodes(
            make_action_function(load_policy("expert", get_simulator("Swimmer-v4")), 0), 4, 0
        )
    )
    verdict = judge_log(
        env_id,
        log,
        policy or get_shipped_policy("Swimmer-v4"),
        termination=termination,
        reference_return=30,
    )
    assert verdict.performance.is_stable == expected


def test_hold_names_the_file_the_breaking_parameter_and_a_command(tmp_path):
    edits = (*HEAVY_TORSO, Edit("dof_damping", 3, 1.1))
    path, policy = tmp_path / "my log; <b>.npz", get_shipped_policy(HOPPER)
    np.savez(path, **record_true_log(TrueSystem(HOPPER, edits), 6).get_arrays())
    outputs = dict(json=tmp_path / "verdict.json", report=tmp_path / "report.html")
    process = call_script(
        "scripts/verify.py", env=f"helpers:{HOPPER}", policy=policy, target=path, **outputs
    )
    result = json.loads(outputs["json"].read_text())
    assert process.returncode == 3 and result["policy"]["file"] == policy
    with open(policy, "rb") as file:
        assert result["policy"]["sha256"] == hashlib.file_digest(file, "sha256").hexdigest()
    sweeps = result["sensitivity"]
    assert (
        3.7 < sweeps["body_mass/torso"]["breaks_at"] <= 11
        and sweeps["dof_damping/thigh_joint"]["breaks_at"] is None
    )
    arguments = shlex.split(result["advice"][-1].partition(": ")[2])
    config = parse_config(import_algorithm("uarl_awac").Config, arguments[3:])
    assert (config.target, config.policy) == (str(path), policy)
    page = outputs["report"].read_text()
    assert "Sensitivity" in page and "<b>" not in page and "body_mass/torso" in page
