from types import SimpleNamespace

import numpy as np
import pytest
from helpers import get_shipped_policy

from uarl.datasets.simulation import collector
from uarl.datasets.simulation.collector import Collector
from uarl.datasets.simulation.distribution import Scenario
from uarl.datasets.simulation.policy import NoisyPolicy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.simulation.stepping import GymnasiumStepper

ENV = "ShortHopper-v4"


def sample_disturbed_scenario(rng):
    """Every effect is present in some episodes and absent in others."""
    is_present = rng.random(5) < 0.5
    physics = {"mass": rng.uniform(0.8, 1.2), "action_delay": rng.uniform(0, 0.012)}
    return Scenario(
        physics if is_present[0] else {},
        {7: {"friction": 0.5}} if is_present[1] else {},
        np.full(11, 0.01) if is_present[2] else None,
        0.01 * rng.standard_normal((60, 11)) if is_present[3] else None,
        rng.random(60) < 0.1 if is_present[4] else None,
        lambda observations, actions, previous: 1e-3 * observations * previous[:, :1],
    )


DISTURBED = SimpleNamespace(sample=sample_disturbed_scenario)


def make_noisy_policy():
    simulator = get_simulator(ENV)
    expert = load_policy(get_shipped_policy(ENV), simulator)
    return NoisyPolicy(expert, 1.5, simulator.low, simulator.high)  # it falls in some episodes


@pytest.fixture(params=["batch", "gymnasium"])
def stepper_kind(request, monkeypatch):
    if request.param == "gymnasium":
        monkeypatch.setattr(collector, "make_stepper", lambda env_id, _: GymnasiumStepper(env_id))


def test_restored_collector_continues_its_episodes_exactly(stepper_kind):
    original, restored = (Collector(ENV, DISTURBED, 6, [3]) for _ in range(2))
    original.collect_transitions(make_noisy_policy(), 85, 0)
    state = original.get_state()
    assert len(set(state.steps)) > 1 and state.episode_indices.min() > 0
    restored.restore_state(state)
    expected, actual = (
        x.collect_transitions(make_noisy_policy(), 70, 1) for x in (original, restored)
    )
    assert expected.terminals.any() and actual.compute_digest() == expected.compute_digest()


def test_restarted_episodes_are_those_of_env_step(monkeypatch):
    actual = Collector(ENV, DISTURBED, 4, [1]).collect_transitions(make_noisy_policy(), 150, 0)
    monkeypatch.setattr(collector, "make_stepper", lambda env_id, _: GymnasiumStepper(env_id))
    expected = Collector(ENV, DISTURBED, 4, [1]).collect_transitions(make_noisy_policy(), 150, 0)
    assert len(actual) == 600 and actual.episode_count == len(actual.metadata["succeeded"]) > 8
    for key, array in expected.get_arrays().items():
        np.testing.assert_allclose(getattr(actual, key), array, atol=1e-5)
    is_inner = ~(actual.terminals | actual.timeouts)[:-1]
    assert (actual.next_observations[:-1][is_inner] == actual.observations[1:][is_inner]).all()
