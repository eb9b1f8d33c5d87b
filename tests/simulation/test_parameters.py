import copy

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from helpers import TASKS, collect_log
from hypothesis import given
from hypothesis import strategies as st

from uarl.datasets.simulation.distribution import ParameterDistribution, parse_range
from uarl.datasets.simulation.parameters import MODEL_FIELDS, get_field
from uarl.datasets.simulation.simulator import Simulator, get_simulator
from uarl.datasets.storage.errors import InputError, RunError
from uarl.scripts.random_systems import CHANGE_KINDS, QUADRUPED, make_system, sample_change
from uarl.scripts.true_system import TrueEnv, make_plain_env


def get_trajectory(step, action_size, step_count=60):
    actions = np.random.default_rng(0).uniform(-1, 1, (step_count, action_size))
    return np.array([step(action)[0] for action in actions])


def simulate(simulator, physics, step_count=60):
    simulator.reset(physics, seed=0)
    return get_trajectory(simulator.step, len(simulator.low), step_count)


def simulate_env(env, step_count=60):
    env.reset(seed=0)
    return get_trajectory(env.step, env.action_space.shape[0], step_count)


@pytest.mark.parametrize("task", [*TASKS, *(task.replace("v4", "v5") for task in TASKS), QUADRUPED])
def test_global_parameters_change_the_trajectory_and_do_not_persist(task):
    simulator, nominal = Simulator(task), simulate_env(make_plain_env(task))
    for name, (value, _) in simulator.get_nominal_ranges().items():
        for factor in (0.5, 1.5):
            change = np.abs(simulate(simulator, {name: value * factor}) - nominal).max()
            is_inert = name == "gravity" and "Swimmer" in task  # it moves in a horizontal plane
            assert change < 1e-6 if is_inert else change > 1e-3, (name, factor)
    np.testing.assert_array_equal(simulate(simulator, {}), nominal)


@pytest.mark.parametrize("kind", CHANGE_KINDS)
@pytest.mark.parametrize("task", ["Hopper-v4", "Ant-v4", QUADRUPED])
def test_named_parameter_matches_a_direct_model_edit(task, kind):
    change = sample_change(task, kind, np.random.default_rng(1))
    expected = simulate_env(TrueEnv(make_system(task, [change])), 20)
    actual = simulate(get_simulator(task), {change.name: change.value}, 20)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_every_parameter_modifies_only_listed_fields_and_is_restored():
    space = get_simulator(QUADRUPED).space
    model = copy.copy(space.nominal_model)

    def count_changed_fields():
        nominal = space.nominal_model
        return sum((get_field(model, k) != get_field(nominal, k)).any() for k in MODEL_FIELDS)

    for name, parameter in space.parameters.items():
        space.apply_physics(model, {name: parameter.decode(0.2)})
        assert bool(count_changed_fields()) == (name != "action_delay"), name
    space.apply_physics(model, {})
    assert not count_changed_fields()


def test_mass_scales_inertia_and_named_links_and_does_not_compound():
    simulator = Simulator("HalfCheetah-v4")
    model, inertia = simulator.core.model, simulator.core.model.body_inertia.copy()
    for seed in range(100):
        simulator.reset({"mass": 1.5}, seed)
    assert model.body_mass.sum() == model.body_subtreemass[0] == pytest.approx(21)
    np.testing.assert_allclose(model.body_inertia, 1.5 * inertia)
    simulator.set_physics({"mass": 2, "body_mass/torso": 5})
    assert model.body("torso").mass == 10


@pytest.mark.parametrize(
    "task, nominal", [("Ant-v4", 1), ("HalfCheetah-v4", 0.4), ("Hopper-v4", 2), (QUADRUPED, 0.8)]
)
def test_friction_scales_the_contact_itself(task, nominal):
    simulator = Simulator(task)
    simulator.reset({"friction": 0.5}, seed=0)
    while not simulator.core.data.ncon:
        simulator.step(0 * simulator.low)
    assert simulator.core.data.contact[0].friction[0] == pytest.approx(nominal / 2)


class AssignsMasses(HopperEnv):
    def reset_model(self):
        self.model.body_mass[1] = 3.0
        return super().reset_model()


class ReloadsModel(HopperEnv):
    def reset_model(self):
        self.model = mujoco.MjModel.from_xml_path(self.fullpath)
        return super().reset_model()


@pytest.mark.parametrize("task", [AssignsMasses, ReloadsModel])
def test_reset_that_overwrites_a_parameter_is_refused(task):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=10)
    with pytest.raises(InputError, match="overwrites model.body_mass in reset"):
        Simulator(f"{task.__name__}-v0").check_ranges({"mass": [1, 2]})


@given(st.floats(0.1, 1), st.floats(1.2, 9), st.integers(0, 99))
def test_distribution_samples_between_its_ranges(low, high, seed):
    outer, inner = ({"mass": [low, upper], "noise": [0.1, 0.1]} for upper in (high, 1))
    scenario = ParameterDistribution(outer, inner).sample(np.random.default_rng(seed))
    assert 1 < scenario.physics["mass"] <= high


@pytest.mark.parametrize("value", [0, -1, "nan", "inf", "heavy", [2, 1], [1, 2, 3], {"a": 1}])
def test_invalid_range_is_refused(value):
    with pytest.raises(InputError, match="mass must be"):
        parse_range(value, "mass")


@pytest.mark.parametrize(
    "name, value, cause",
    [
        ("body_mass/torzo", 1, "did you mean body_mass/torso"),
        ("body_mass/torso", 0, "must be above 0"),
        ("dof_frictionloss/foot_joint", -1, "must be at least 0"),
        ("action_delay", 20, "must be at most 1"),
    ],
)
def test_invalid_named_parameter_is_refused(name, value, cause):
    with pytest.raises(InputError, match=cause):
        get_simulator("Hopper-v4").check_ranges({name: parse_range(value, name)})


def test_divergence_names_the_parameter():
    with pytest.raises(RunError, match=r"diverged \(BAD.*gravity=1e\+12"):
        collect_log("HalfCheetah-v4", 1, gravity=1e12)


@pytest.mark.parametrize("env, cause", [("CartPole-v1", "Box"), ("Hoper-v4", "Hopper")])
def test_unsupported_task_is_refused(env, cause):
    with pytest.raises(InputError, match=cause):
        Simulator(env)
