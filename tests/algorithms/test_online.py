"""Online fine-tuning: what it learns, what it trains on, and which policy it keeps."""

import numpy as np
import pytest
import torch
from helpers import (
    ALGORITHMS,
    TINY_BUDGET,
    add_log_noise,
    collect_log,
    get_shipped_policy,
    has_same_weights,
    import_algorithm,
    make_halfcheetah_config,
    train_script,
)

from uarl.datasets.experiment.actor import load_actor_weights
from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.preparation import prepare_experiment
from uarl.datasets.experiment.run import Run
from uarl.datasets.gate.consistency import check_data_size
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import InputError


@pytest.mark.parametrize("name", ALGORITHMS)
def test_fine_tuning_learns_what_the_behaviour_policy_never_does(name, tmp_path):
    """The idle policy earns about -10, and its data shows no other action. The best earns -0.3."""
    settings = TINY_BUDGET | dict(env="RandomizedReach-v0", policy="idle", ladder={"noise": [1, 2]})
    settings |= dict(steps=60, finetune_steps=200, online_steps=400, samples_per_update=8)
    settings |= dict(width=32, batch_size=64, replay_size=1500, episodes=20, eval_episodes=20)
    settings |= dict(discount=0.7, n_step=1, tau=0.1, average_rate=0.2, diversity="none")
    settings |= dict(online_actor_lr=3e-3, critic_lr=3e-3, precision="float32")
    online = train_script(name, tmp_path, **settings)["stages"][-1]["online"]
    assert online["start"]["mean_return"] < -6 and online["selected"]["mean_return"] > -3


@pytest.mark.parametrize("width, expected_name", [(64, "policy_0.npz"), (256, "behavior.npz")])
def test_starting_policy_is_kept_when_fine_tuning_ruins_it(width, expected_name, tmp_path):
    """The behaviour policy is the better start, but it fits only in the wider actor."""
    task = dict(env="helpers:ShortHopper-v4", policy=get_shipped_policy("Hopper-v4"))
    settings = make_halfcheetah_config(
        **task, steps=20, finetune_steps=10, online_steps=20, width=width
    )
    result = train_script("uarl_td3bc", tmp_path, **settings, online_actor_lr=1, average_rate=1)
    online, simulator = result["stages"][1]["online"], get_simulator(settings["env"])
    assert online["selected"] == online["start"] and online["updates"] == 20
    observations = collect_log("Hopper-v4", 1).observations
    expected, actual = (
        load_policy(tmp_path / name, simulator).make_deterministic()(observations, None)
        for name in (expected_name, "policy.npz")
    )
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["uarl_td3bc", "uarl_cql", "sqog", "edac"])
def test_wider_and_deeper_actor_acts_as_the_policy_whose_weights_it_took(name):
    algorithm, rng = import_algorithm(name), np.random.default_rng(0)
    policy = load_policy("expert", get_simulator("Hopper-v4"))
    mean, std = rng.uniform(0.5, 1.5, (2, 11)).astype(np.float32)
    normalizer = algorithm.Normalizer(mean, std, policy.low, policy.high)
    config = algorithm.Config("Hopper-v4", width=300, actor_depth=4)
    agent = algorithm.Agent(config, normalizer, torch.float32)
    assert load_actor_weights(agent.actor, normalizer, policy)
    observations = rng.normal(size=(20, 11)).astype(np.float32)
    actions = algorithm.DeployedAgent(agent)(torch.tensor(observations))[0].numpy()
    assert actions == pytest.approx(policy.make_deterministic()(observations, None), abs=1e-3)


def test_replay_is_bounded_and_is_dropped_from_the_finished_checkpoint(tmp_path, monkeypatch):
    sizes, save_checkpoint = [], Run.save_checkpoint

    def record_size(run):
        if replay := run.progress.replay:
            sizes.append((len(replay["rows"]), len(replay["variance"]), replay["offline_count"]))
        save_checkpoint(run)

    monkeypatch.setattr(Run, "save_checkpoint", record_size)
    settings = make_halfcheetah_config(online_steps=8, replay_size=150)
    online = train_script("uarl_awac", tmp_path, **settings)["stages"][1]["online"]
    assert online["samples"] == 256 and sizes[-1] == (150, 150, 0)
    assert load_checkpoint(tmp_path).progress.replay is None


def test_collecting_on_another_core_gives_the_same_weights(tmp_path, monkeypatch):
    for count in (1, 2):
        monkeypatch.setattr("uarl.datasets.experiment.config.count_cores", lambda: count)  # noqa: B023
        settings = make_halfcheetah_config(online_steps=12, threads=None)
        train_script("uarl_td3bc", tmp_path / str(count), **settings)
    assert has_same_weights(tmp_path / "1", tmp_path / "2")


def test_covering_stage_trains_with_the_logged_delay_and_sensor_noise(tmp_path):
    log = add_log_noise(collect_log("HalfCheetah-v4", 10, mass=1.3, action_delay=0.02), 0.003)
    log.save(tmp_path / "log.npz")
    settings = make_halfcheetah_config(target=str(tmp_path / "log.npz"), out=str(tmp_path / "run"))
    experiment = prepare_experiment(import_algorithm("uarl_td3bc").Config(**settings))
    widening, covering = (
        experiment.get_online_distribution(level).sample(np.random.default_rng(0))
        for level in (1, len(experiment.curriculum.levels) - 1)
    )
    assert 1 <= widening.physics["mass"] <= 1.1 and widening.sensor_noise_std is None
    assert covering.physics["mass"] == pytest.approx(1.3, 0.02)
    assert covering.physics["action_delay"] == pytest.approx(0.02, 0.1)
    assert covering.sensor_noise_std == pytest.approx(0.003 * log.observations.std(0), 0.6)


def test_large_shift_with_no_ladder_widens_by_stages(tmp_path, capsys):
    settings = make_halfcheetah_config(ladder={}, stand_in={"mass": 5}, online_steps=8)
    stages = train_script("uarl_awac", tmp_path, **settings)["stages"]
    assert [stage["level"] for stage in stages] == [0, 1, 2] and stages[0]["online"] is None
    outcomes = [(each["online"]["stop_reason"], each["online"]["at_target"]) for each in stages[1:]]
    assert outcomes == [("widening", False), ("budget", True)]
    assert "stopped at its budget" in capsys.readouterr().out


def test_stand_in_is_long_enough_when_the_behaviour_policy_falls_at_once(tmp_path):
    settings = dict(env="helpers:ShortInvertedPendulum-v4", policy="random", stand_in={"mass": 1.1})
    config = import_algorithm("uarl_td3bc").Config(**TINY_BUDGET, **settings, out=str(tmp_path))
    target = prepare_experiment(config).target
    assert target.log.episode_count > 10 and check_data_size(target).passed


def test_short_log_is_trained_for_and_held(tmp_path):
    collect_log("Swimmer-v4", 1, mass=1.05).save(tmp_path / "log.npz")
    task = dict(env="helpers:ShortSwimmer-v4", policy=get_shipped_policy("Swimmer-v4"))
    settings = make_halfcheetah_config(**task, target=str(tmp_path / "log.npz"))
    result = train_script("uarl_td3bc", tmp_path / "run", **settings)
    assert result["stages"][-1]["online"]["at_target"] and result["verdict"] == "hold"
    assert result["checks"]["enough data"]["passed"] is False


def test_diversity_term_leaves_the_policy_unchanged(tmp_path):
    for margin in (1, 4):
        train_script(
            "uarl_td3bc", tmp_path / str(margin), **make_halfcheetah_config(margin=margin / 100)
        )
    first, second = (load_checkpoint(tmp_path / name).agent for name in "14")
    changed = {key.split(".")[0] for key in first if not torch.equal(first[key], second[key])}
    assert changed == {"online"}


def test_run_that_collected_once_a_stage_is_not_resumed_online(tmp_path):
    train_script("uarl_td3bc", tmp_path, **make_halfcheetah_config(online=False))
    with pytest.raises(InputError, match="holds a run with online: False; "):
        train_script("uarl_td3bc", tmp_path, **make_halfcheetah_config())
