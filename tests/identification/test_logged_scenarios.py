import numpy as np

from uarl.datasets.identification.logged_scenarios import LoggedScenarios
from uarl.datasets.simulation.parameters import Parameter


def sample_scenarios(local_offsets):
    """The log has two episodes, of 3 and 10 rows, and the time limit is 10."""
    scenarios = LoggedScenarios(
        parameters=[Parameter("mass", 1, 1)],
        offsets=np.zeros(1),
        offset_factor=np.zeros((1, 1)),
        varying=[0],
        reset_noise={},
        sensor_noise_std=None,
        horizon=10,
        episode_rows=[np.arange(3), np.arange(3, 13)],
        local_offsets=np.log(local_offsets)[:, None],
        state_offsets=np.zeros((13, 1)),
        dropouts=np.arange(13) == 1,
    )
    return [scenarios.sample(np.random.default_rng(seed)) for seed in range(20)]


def test_short_episode_inherits_the_change_that_a_longer_one_shows():
    for scenario in sample_scenarios([1] * 9 + [2] * 4):
        assert (scenario.physics, scenario.physics_changes) == ({}, {6: {"mass": 2}})


def test_episodes_that_differ_keep_their_own_physics_and_events_fill_the_time_limit():
    scenarios = sample_scenarios([2] * 3 + [1] * 10)
    assert {each.physics.get("mass", 1) for each in scenarios} == {1, 2}
    assert not any(each.physics_changes for each in scenarios)
    assert {len(each.dropouts) for each in scenarios} == {10}
    assert max(each.dropouts.sum() for each in scenarios) > 1
