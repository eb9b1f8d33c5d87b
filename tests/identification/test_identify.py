from dataclasses import replace

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from helpers import TASKS, add_log_noise, collect_log, mark_slow, record_true_log

from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.identification.log_errors import find_column_error
from uarl.datasets.identification.mjcf import save_model
from uarl.datasets.identification.predictor import OneStepPredictor
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import concatenate_datasets
from uarl.scripts.random_systems import QUADRUPED, make_system, sample_change
from uarl.scripts.true_system import Edit, TrueEnv, TrueSystem

CHEETAH, HOPPER = "ShortHalfCheetah-v4", "ShortHopper-v4"
NOMINAL = {"mass": [1, 1], "friction": [1, 1], "gravity": [1, 1], "noise": [0.1, 0.1]}


# Ant has a test of its own below.
@pytest.mark.parametrize("task", mark_slow(TASKS[1:], "Walker2d-v4", "Hopper-v4"))
def test_multipliers_are_recovered_without_reading_metadata(task):
    truth = dict(mass=1.3, friction=0.7, gravity=0.9)
    log = replace(collect_log(task, 3, noise=0.02, **truth), metadata={"physics": [{"mass": 9}]})
    physics = identify_physics(task, log).to_json()
    if "Swimmer" in task:
        assert truth.pop("gravity") and physics["gravity"] is None
    assert physics["explained"] and physics["parameters"].keys() == {*truth, "noise"}
    assert {name: physics[name] for name in truth} == pytest.approx(truth, 0.001)
    assert physics["noise"] == pytest.approx(0.02, 0.1)


@pytest.mark.parametrize(
    "env_id, kinds",
    [
        (HOPPER, "body_mass actuator_gainprm dof_damping dof_frictionloss action_delay"),
        pytest.param(
            CHEETAH,
            "body_ipos body_inertia dof_armature actuator_forcerange friction",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            QUADRUPED, "body_mass actuator_gainprm action_delay friction", marks=pytest.mark.slow
        ),
    ],
)
def test_simultaneous_changes_are_recovered_with_no_others(env_id, kinds):
    rng = np.random.default_rng(0)
    changes = [sample_change(env_id, kind, rng) for kind in kinds.split()]
    identification = identify_physics(env_id, record_true_log(make_system(env_id, changes), 6))
    expected = {change.name: change.value for change in changes}
    assert not identification.problem and not identification.initial_states.problem
    assert identification.get_changed_physics() == pytest.approx(expected, rel=0.002)
    for name, value in expected.items():
        low, high = identification.to_json()["parameters"][name]["interval"]
        assert low <= value <= high


def test_small_payload_is_attributed_to_its_link():
    log = record_true_log(TrueSystem(QUADRUPED, (Edit("body_mass", 1, 1, 0.1),)), 2)
    physics = identify_physics(QUADRUPED, log).get_changed_physics()
    assert physics == pytest.approx({"body_mass/torso": 4.0}, rel=0.001)


def test_narrowed_joint_range_is_recovered():
    log = record_true_log(TrueSystem(CHEETAH, (Edit("jnt_range", (3, 0), 0, -0.3),)), 5)
    physics = identify_physics(CHEETAH, log).get_changed_physics()
    assert physics == pytest.approx({"jnt_range/bthigh/lower": -0.3}, rel=0.001)


def test_common_scale_of_masses_and_forces_is_reported_as_unidentifiable():
    groups = identify_physics(HOPPER, collect_log("Hopper-v4", mass=1.2)).unidentifiable
    assert ["body_ipos/torso/y"] in groups  # the robot is planar
    assert any(
        {"mass", "actuator_gainprm/leg_joint", "dof_damping/leg_joint"} <= {*each}
        for each in groups
    )


@pytest.mark.slow
def test_sensor_noise_is_explained_and_measured():
    identification = identify_physics(
        CHEETAH, add_log_noise(collect_log("HalfCheetah-v4", 10, mass=1.2), 0.01)
    )
    assert identification.get_changed_physics() == pytest.approx({"mass": 1.2}, 0.01)
    low, high = identification.estimates["noise"].bounds
    assert low <= 0.1 <= high
    assert identification.sensor_noise == pytest.approx(0.01, 0.2) and not identification.problem


@pytest.mark.parametrize(
    "effect, noise",
    [
        (dict(limb=(3, 1.05)), 0.003),
        pytest.param(dict(backlash=0.2), 0, marks=pytest.mark.slow),
        pytest.param(dict(slope_degrees=5), 0.003, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_effect_with_no_parameter_is_not_explained(effect, noise):
    identification = identify_physics(
        CHEETAH, add_log_noise(record_true_log(TrueSystem(CHEETAH, **effect), 8), noise)
    )
    assert identification.to_json()["explained"] is False
    assert "model mismatch" in identification.problem and "qvel/" in identification.problem


def swap_columns(log, first, second):
    order = np.arange(log.observations.shape[1])
    order[[first, second]] = second, first
    return replace(
        log,
        observations=log.observations[:, order],
        next_observations=log.next_observations[:, order],
    )


def scale_column(log, column, factor):
    scales = np.where(np.arange(log.observations.shape[1]) == column, factor, 1)
    return replace(
        log,
        observations=log.observations * scales,
        next_observations=log.next_observations * scales,
    )


def drop_frames(log):
    kept = np.flatnonzero((np.arange(len(log)) % 10 != 5) | log.timeouts)
    last_dropped = np.r_[kept[1:] - 1, len(log) - 1]
    arrays = {key: array[kept] for key, array in log.get_arrays().items()}
    return replace(log, **arrays | {"next_observations": log.next_observations[last_dropped]})


@pytest.mark.parametrize(
    "corrupt, cause",
    [
        pytest.param(
            lambda log: replace(log, actions=np.roll(log.actions, 1, 0)),
            "actions appear to be logged 1 row late",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda log: replace(log, actions=log.actions[:, [1, 0, 2]]),
            "fits as [a1, a0, a2]",
            marks=pytest.mark.slow,
        ),
        (lambda log: swap_columns(log, 2, 4), "columns appear to be in another order"),
        (lambda log: scale_column(log, 4, 57.3), "degrees"),
        (lambda log: scale_column(log, 0, 100), "different units"),
        (drop_frames, "frames appear to be dropped"),
    ],
)
def test_mistake_in_a_log_is_named(corrupt, cause):
    assert cause in identify_physics(HOPPER, corrupt(collect_log("Hopper-v4"))).problem


def test_impacts_in_a_short_log_are_not_reported_as_a_unit_error():
    env_id = "HalfCheetah-v4"
    policy, predictor = load_policy("medium", get_simulator(env_id)), OneStepPredictor(env_id, 1)
    log = run_episodes(env_id, policy, ParameterDistribution({}), 2, [0])
    rows = predictor.read_rows(log, replays_controls=False)
    windows = [rows[start : start + 60] for start in range(0, len(rows), 60)]
    assert {find_column_error(predictor, window) for window in windows} == {None}


@pytest.mark.parametrize("noise", [0, pytest.param(0.01, marks=pytest.mark.slow)])
def test_minority_of_episodes_widens_the_range(noise):
    log = concatenate_datasets(
        [collect_log("HalfCheetah-v4", 8), collect_log("HalfCheetah-v4", 2, seed=1, mass=0.9)]
    )
    identification = identify_physics(CHEETAH, add_log_noise(log, noise))
    assert identification.get_ranges()["mass"] == pytest.approx([0.9, 1], 0.02)
    assert identification.get_out_of_range_parameters(NOMINAL) == ["mass"]


@pytest.mark.slow
def test_episodes_that_all_differ_give_their_range():
    log = collect_log("HalfCheetah-v4", 6, mass=[1, 2], friction=[0.5, 1])
    ranges = identify_physics(CHEETAH, log).get_ranges()
    for name in ("mass", "friction"):
        values = [physics[name] for physics in log.metadata["physics"]]
        assert ranges[name] == pytest.approx([min(values), max(values)], 0.01)


def test_one_different_episode_in_a_long_log_is_found():
    parts = [collect_log("HalfCheetah-v4", 200), collect_log("HalfCheetah-v4", 1, seed=1, mass=0.9)]
    identification = identify_physics(CHEETAH, concatenate_datasets(parts))
    assert identification.episode_count == 50
    assert identification.get_out_of_range_parameters(NOMINAL) == ["mass"]


def test_change_in_mid_episode_is_simulated_at_its_step():
    system = TrueSystem("HalfCheetah-v4", late_edits=(Edit("body_mass", 1, 1.3),))
    identification = identify_physics("HalfCheetah-v4", record_true_log(system, 2))
    scenario = identification.scenarios.sample(np.random.default_rng(0))
    ((step, physics),) = scenario.physics_changes.items()
    assert 100 <= step <= 600
    assert physics["body_mass/torso"] / scenario.physics["body_mass/torso"] == pytest.approx(
        1.3, 0.01
    )


def test_friction_is_not_determined_without_contact():
    log = collect_log("Ant-v4", 5, policy="random", noise=0.001).truncate_episodes(2)
    identification = identify_physics("Ant-v4", log)
    assert identification.to_json()["friction"] is None and "not determined" in str(identification)
    assert "friction" in identification.get_inconclusive_parameters(NOMINAL)


@pytest.mark.slow
def test_coverage_names_both_ranges_and_allows_smaller_reset_noise():
    def get_violations(**physics):
        identification = identify_physics(CHEETAH, collect_log("HalfCheetah-v4", **physics))
        return " ".join(identification.get_coverage_violations(NOMINAL | {"mass": [1, 1.1]}))

    assert not get_violations(mass=1.05, noise=0.01)
    assert "mass 0.88; training covered mass 1 to 1.1" in get_violations(mass=0.88)
    violations = get_violations(gravity=1.02, noise=0.12)
    assert "gravity 1.02" in violations and "noise 0.1" in violations
    assert "dof_damping/bshin 6; training covered dof_damping/bshin 4.5" in get_violations(
        **{"dof_damping/bshin": 6}
    )


def test_starts_outside_a_keyframe_reset_are_reported():
    log = record_true_log(TrueSystem(QUADRUPED), 3)
    edited = record_true_log(TrueSystem(QUADRUPED, (Edit("key_qpos", (0, 2), 1, 0.05),)), 3)
    assert identify_physics(QUADRUPED, log).initial_states.problem is None
    assert (
        "observation column 0 starts at 0.295"
        in identify_physics(QUADRUPED, edited).initial_states.problem
    )


def test_task_with_hidden_state_is_not_identified():
    identification = identify_physics("Pendulum-v1", collect_log("HalfCheetah-v4", 1))
    assert identification.to_json()["explained"] is None and "did not run" in identification.problem


@pytest.mark.slow
def test_contact_margins_of_mujoco_2_are_explained():
    task = "Ant-v4"
    log = record_true_log(TrueSystem(f"Short{task}", (Edit("geom_margin", None, 0.5),)), 1)
    assert identify_physics(task, log).get_changed_physics() == pytest.approx(
        {"contact_margin": 0.5}, 0.005
    )


class DictObservation(HopperEnv):
    def _get_obs(self):
        return {"speeds": self.data.qvel.copy(), "the_pose": self.data.qpos[1:].copy()}


class FilteredAction(HopperEnv):
    def step(self, action):
        return super().step(0.5 * self.data.ctrl + 0.4 * action)


@pytest.mark.parametrize(
    "name, task, old, new",
    [
        ("DictObservation", DictObservation, "", ""),
        ("FilteredAction", FilteredAction, "", ""),
        ("OneIteration", HopperEnv, "<option ", '<option iterations="1" '),
        pytest.param(
            "NativeDelay",
            HopperEnv,
            "<motor ",
            '<motor delay="0.011" nsample="9" ',
            marks=pytest.mark.slow,
        ),
    ],
)
def test_custom_task_is_identified_from_its_own_episodes(tmp_path, name, task, old, new):
    with open(get_simulator("Hopper-v5").core.fullpath) as file:
        (tmp_path / "model.xml").write_text(file.read().replace(old, new))
    gym.register(
        f"{name}-v0", task, max_episode_steps=60, kwargs={"xml_file": str(tmp_path / "model.xml")}
    )
    policy = load_policy("random", get_simulator(f"{name}-v0"))
    log = run_episodes(f"{name}-v0", policy, ParameterDistribution({"mass": [1.5, 1.5]}), 10, [0])
    identification = identify_physics(f"{name}-v0", log)
    assert not identification.problem
    assert identification.get_changed_physics() == pytest.approx({"mass": 1.5}, 0.005)


@pytest.mark.parametrize(
    "env_id", ["HalfCheetah-v4", "Hopper-v4", "Ant-v4", "Swimmer-v4", QUADRUPED]
)
def test_saved_model_simulates_as_the_true_system(tmp_path, env_id):
    rng = np.random.default_rng(2)
    kinds = [
        "mass",
        "friction",
        "body_mass",
        "body_ipos",
        "dof_damping",
        "jnt_range",
        "actuator_gainprm",
        "actuator_forcerange",
    ]
    has_exact_delay = env_id in ("HalfCheetah-v4", QUADRUPED)  # RK4 reads a delay between substeps
    changes = [
        sample_change(env_id, kind, rng) for kind in kinds + ["action_delay"] * has_exact_delay
    ]
    save_model(
        get_simulator(env_id), {each.name: each.value for each in changes}, tmp_path / "fitted.xml"
    )
    model, env = (
        mujoco.MjModel.from_xml_path(str(tmp_path / "fitted.xml")),
        TrueEnv(make_system(env_id, changes)),
    )
    env.reset(seed=0)
    env.queue = type(env.queue)(0 * each for each in env.queue)  # MuJoCo's buffer starts at zero
    data, core = mujoco.MjData(model), env.unwrapped
    data.qpos[:], data.qvel[:] = core.data.qpos, core.data.qvel
    for control in rng.uniform(-1, 1, (8, model.nu)):
        core.do_simulation(control, core.frame_skip)
        data.ctrl[:] = control
        mujoco.mj_step(model, data, core.frame_skip)
    np.testing.assert_allclose(data.qvel, core.data.qvel, atol=2e-3)
