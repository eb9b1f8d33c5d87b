import inspect
import itertools
import json
from dataclasses import fields, replace

import numpy as np
import pytest
import yaml
from helpers import (
    ALGORITHMS,
    ROOT,
    TINY_BUDGET,
    collect_log,
    has_same_weights,
    import_algorithm,
    make_halfcheetah_config,
    mark_slow,
    train_script,
)

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.options import parse_config
from uarl.datasets.experiment.preparation import prepare_experiment
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import InputError, RunError
from uarl.scripts.finished_run import open_run

TASK = "HalfCheetah-v4"
LADDER = {"mass": [1, 1.1, 1.2]}


def save_log(tmp_path, data, name="target.npz"):
    data.save(tmp_path / name)
    return str(tmp_path / name)


def get_levels(result):
    return [stage["level"] for stage in result["stages"]]


@pytest.mark.parametrize("name", mark_slow(ALGORITHMS, "edac", "uarl_cql"))
def test_each_algorithm_learns_from_random_actions(name, tmp_path):
    """A random policy earns about -12 and a perfect one -0.3; cloning cannot get there."""
    settings = dict(TINY_BUDGET, env="Reach-v0", dataset="random", episodes=200, eval_episodes=20)
    settings |= dict(steps=700, width=32, batch_size=64, discount=0.7, tau=0.05, critic_lr=3e-3)
    settings |= dict(actor_lr=3e-3, precision="float32", normalize=True)
    own = {"uarl_cql": dict(cql_weight=0.1, bc_weight=0), "edac": dict(critics=3)}
    result = train_script(name, tmp_path, **settings | own.get(name, {}))
    assert (
        result["return"] > -3 and result["verdict"] is None and result["normalized_score"] is None
    )

    # The policy file, and the checkpoint, act on raw observations and span the task's bounds.
    observations, rng = np.float32([[97.5, 0], [102.5, 0]]), np.random.default_rng()
    policy, run = (
        load_policy(tmp_path / "policy.npz", get_simulator("Reach-v0")),
        open_run(tmp_path),
    )
    actions = policy(observations, rng)
    assert actions[0] > 3.5 and actions[1] < 0.5
    np.testing.assert_array_equal(run.policy(observations, rng), actions)


def test_every_config_parses():
    paths = sorted((ROOT / "configs").glob("*.yaml"))
    for path, name in zip(paths, itertools.cycle(ALGORITHMS)):
        config = parse_config(import_algorithm(name).Config, [f"--config={path}"])
        assert config.env.lower() == f"{path.stem.split('_')[0]}-v4"


@pytest.mark.parametrize(
    "index, path",
    [
        pytest.param(index, path, marks=[] if index % 3 == 0 else pytest.mark.slow)
        for index, path in enumerate(sorted((ROOT / "configs").glob("*.yaml")))
    ],
    ids=lambda each: getattr(each, "stem", ""),
)
def test_every_script_parses_every_config_and_one_runs_it(index, path, tmp_path, monkeypatch):
    task, kind = path.stem.split("_", 1)
    env = yaml.safe_load(path.read_text())["env"]
    if kind == "medium_replay":  # in place of minutes of SAC, which test_scripts.py covers
        monkeypatch.setenv("UARL_CACHE", str(tmp_path))
        data = run_episodes(
            env, load_policy("random", get_simulator(env)), ParameterDistribution({}), 1, [0]
        )
        data.save(tmp_path / f"behavior_{env}" / "medium_replay.npz")
    monkeypatch.setattr(get_simulator(env), "horizon", 8)
    for name in ALGORITHMS:
        flags = [
            f"--{key}={value}" for key, value in (TINY_BUDGET | {"out": tmp_path / name}).items()
        ]
        config = parse_config(import_algorithm(name).Config, [f"--config={path}", *flags])
        assert config.env.lower() == f"{task}-v4"
        assert [*config.ladder] == [*config.stand_in] == [kind] or config.dataset == kind.replace(
            "_", "-"
        )
        if name == ALGORITHMS[index % len(ALGORITHMS)]:
            if task != "swimmer":  # identifying the others' stand-ins is slow, and tested elsewhere
                config.stand_in, config.max_stages = {}, 2
            result = import_algorithm(name).train(config)
            assert np.isfinite(result["return"]) and result["updates_per_second"] > 0


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.slow
def test_every_option_of_an_algorithm_changes_the_weights(name, tmp_path, monkeypatch):
    monkeypatch.setattr(get_simulator("helpers:ShortHalfCheetah-v4"), "horizon", 15)
    module = import_algorithm(name)
    shared = {field.name for field in fields(TaskConfig)}
    others = {"diversity": "paper", "actor": "brac", "max_weight": 0.5, "noise_clip": 0.01}
    others |= {"margin": 0.01, "replay_size": 20}  # from afar, every margin pulls alike
    contexts = {"delta": dict(diversity="paper", delta=1), "eta": dict(diversity="gradient")}
    contexts["failure_penalty"] = dict(env="helpers:ShortInvertedPendulum-v4", policy="random")
    own_names = [field.name for field in fields(module.Config) if field.name not in shared]
    if name != "uarl_td3bc":  # it covers the fields that only the shared definitions read
        covered = {field.name for field in fields(import_algorithm("uarl_td3bc").Config)}
        in_agent = inspect.getsource(module.Agent)
        own_names = [each for each in own_names if each not in covered or f".{each}" in in_agent]
    for field_name in own_names:
        base = make_halfcheetah_config(diversity="repel", precision="float32")
        base |= contexts.get(field_name, {})
        old = getattr(module.Config(**base), field_name) or 1.0
        changed = {bool: lambda x: not x, int: lambda x: x + 1, float: lambda x: x * 0.3}
        new = others.get(field_name) or changed[type(old)](old)
        directories = (
            tmp_path / f"base_{field_name * (field_name in contexts)}",
            tmp_path / field_name,
        )
        if not directories[0].exists():
            train_script(name, directories[0], **base)
        train_script(name, directories[1], **base | {field_name: new})
        assert not has_same_weights(*directories), field_name


def test_every_level_is_trained_without_a_target(tmp_path):
    result = train_script("uarl_awac", tmp_path, **make_halfcheetah_config(ladder=LADDER))
    assert get_levels(result) == [0, 1, 2] and result["verdict"] is None
    assert [stage["samples"] for stage in result["stages"]] == [240, 360, 480]  # sets of 2 x 60
    assert json.loads((tmp_path / "result.json").read_text())["stages"] == result["stages"]
    for stage in result["stages"]:
        pairs = [b > a for a in stage["variance"]["inside"] for b in stage["variance"]["shifted"]]
        assert stage["auroc"] == np.mean(pairs)


@pytest.mark.slow
def test_max_stages_ends_the_loop_short_of_the_target(tmp_path):
    settings = make_halfcheetah_config(ladder=LADDER, stand_in={"mass": 1.15}, max_stages=1)
    result = train_script("uarl_awac", tmp_path, **settings)
    assert get_levels(result) == [0] and not result["checks"]["covered"]["passed"]


def test_an_incompetent_policy_trains_longer_not_wider_and_the_loop_ends(tmp_path):
    settings = make_halfcheetah_config(
        ladder=LADDER, stand_in={"mass": 1.05}, extra_stages=2, eval_episodes=10
    )
    result = train_script("uarl_awac", tmp_path, **settings)
    assert get_levels(result) == [0, 1, 1, 1] and result["verdict"] == "hold"
    assert [reason.split(":")[0] for reason in result["reasons"]] == ["competent"]


@pytest.mark.slow
def test_retry_trust_changes_only_the_stages_that_train_longer(tmp_path):
    settings = make_halfcheetah_config(
        ladder=LADDER, stand_in={"mass": 1.05}, extra_stages=1, eval_episodes=10, online=False
    )
    default, unscaled = (
        train_script("uarl_awac", tmp_path / str(q_weight), **settings, retry_trust=q_weight)
        for q_weight in (0.1, 1.0)
    )
    assert get_levels(default) == [0, 1, 1] and default["stages"][:2] == unscaled["stages"][:2]
    assert default["stages"][2]["return"] != unscaled["stages"][2]["return"]


@pytest.mark.parametrize("steer", [True, False])
def test_steering_leaves_the_ladder_unless_held_to_it(tmp_path, steer, capsys):
    target = save_log(tmp_path, collect_log(TASK, mass=0.8, friction=1.3))
    result = train_script(
        "sqog",
        tmp_path / "run",
        **make_halfcheetah_config(ladder=LADDER, target=target, steer=steer),
    )
    assert (
        result["checks"]["covered"]["passed"] == steer == ("leaves it" in capsys.readouterr().out)
    )
    assert result["stages"][-1]["trained"]["mass"][1] == (1 if steer else 1.2)


def test_an_unexplained_target_stops_the_run_before_training(tmp_path):
    data = collect_log("Swimmer-v4")
    target = save_log(tmp_path, replace(data, actions=-data.actions))
    task = dict(env="helpers:ShortSwimmer-v4", policy="random", target=target)
    result = train_script("uarl_awac", tmp_path / "run", **make_halfcheetah_config(**task))
    assert (result["verdict"], result["stages"]) == ("hold", [])
    assert "another order or sign" in result["reasons"][0]


def test_target_log_does_not_affect_the_weights(tmp_path):
    for seed in (1, 2):
        target = save_log(tmp_path, collect_log(TASK, seed=seed, mass=0.5 + seed / 10))
        train_script(
            "uarl_awac", tmp_path / str(seed), **make_halfcheetah_config(target=target, steer=False)
        )
    assert has_same_weights(tmp_path / "1", tmp_path / "2")
    with pytest.raises(InputError, match="same episodes"):
        train_script(
            "uarl_awac", tmp_path / "3", **make_halfcheetah_config(target=target, dataset=target)
        )


def test_stages_sample_their_own_ranges_and_share_no_episode(tmp_path):
    train_script("uarl_awac", tmp_path, **make_halfcheetah_config(ladder=LADDER, episodes=4))
    config = import_algorithm("uarl_awac").Config(
        **make_halfcheetah_config(ladder=LADDER, episodes=4), out=str(tmp_path)
    )
    experiment = prepare_experiment(config)
    datasets = [
        *experiment.data.iterate_nominal_datasets([0, 1, 2]),
        experiment.data.get_repulsive_dataset([0, 1, 2]),
    ]
    datasets += [
        experiment.data.get_calibration_dataset(2),
        *experiment.data.get_detection_datasets(2),
    ]
    mass_ranges = [(1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.3), (1, 1.2), (1, 1.2), (1.3, 1.3)]
    for data, (low, high) in zip(datasets, mass_ranges, strict=True):
        assert all(
            low - 1e-9 <= physics["mass"] <= high + 1e-9 for physics in data.metadata["physics"]
        )
    starts = np.concatenate(
        [data.observations[data.get_episode_start_indices()] for data in datasets]
    )
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_with_a_window_both_kinds_of_data_hold_many_short_episodes(tmp_path):
    experiment = prepare_experiment(
        import_algorithm("uarl_awac").Config(**make_halfcheetah_config(window=5), out=str(tmp_path))
    )
    nominal, repulsive = (
        experiment.data.iterate_nominal_datasets([0]),
        experiment.data.get_repulsive_dataset([0]),
    )
    lengths = [[len(episode) for episode in data.get_episode_rows()] for data in nominal]
    assert lengths == [[5] * 40, [60] * 2] and len(repulsive) == 5 * 40
    assert all(1 < physics["mass"] <= 1.1 for physics in repulsive.metadata["physics"])


def test_a_users_dataset_is_not_assumed_to_have_stock_physics(tmp_path):
    dataset = save_log(tmp_path, collect_log(TASK, mass=1.3), "dataset.npz")
    train_script(
        "uarl_awac", tmp_path / "run", **make_halfcheetah_config(dataset=dataset, ladder={})
    )
    assert open_run(tmp_path / "run").stage.trained["mass"] == pytest.approx([1.3, 1.3], 0.001)


@pytest.mark.slow
def test_named_parameters_work_in_a_ladder_and_are_steered_to(tmp_path):
    ladder, stand_in = {"body_mass/torso": [6.25, 8]}, {"body_mass/torso": 7, "action_delay": 0.02}
    result = train_script(
        "uarl_td3bc", tmp_path, **make_halfcheetah_config(ladder=ladder, stand_in=stand_in)
    )
    assert {
        k: each["value"] for k, each in result["physics"]["parameters"].items()
    } == pytest.approx(stand_in, 0.001)
    trained = [stage["trained"] for stage in result["stages"]]
    assert [each["body_mass/torso"][1] for each in trained] == [6.25, 8, 8]
    assert trained[1]["action_delay"] == [0, 0] and 0.02 < trained[2]["action_delay"][1] < 0.03
    assert [stage["checks"]["covered"]["passed"] for stage in result["stages"]] == [
        False,
        False,
        True,
    ]


def test_without_a_physics_check_there_is_no_deploy(tmp_path):
    policy = load_policy("random", get_simulator("Pendulum-v1"))
    logs = [
        run_episodes("Pendulum-v1", policy, ParameterDistribution({}), 5, [seed]) for seed in (0, 1)
    ]
    files = dict(dataset=save_log(tmp_path, logs[0], "d.npz"), target=save_log(tmp_path, logs[1]))
    result = train_script("uarl_cql", tmp_path / "run", **TINY_BUDGET, env="Pendulum-v1", **files)
    assert result["verdict"] == "hold" and "did not run" in result["checks"]["covered"]["detail"]


def test_divergence_is_named_and_leaves_no_result(tmp_path):
    with pytest.raises(RunError, match="diverged"):
        train_script("uarl_td3bc", tmp_path, **make_halfcheetah_config(critic_lr=1e30))
    assert not (tmp_path / "result.json").exists()


def test_the_normalized_score_names_its_references(tmp_path):
    result = train_script("uarl_td3bc", tmp_path, **TINY_BUDGET, env="Hopper-v4", dataset="random")
    assert result["normalized_score"] == pytest.approx(
        100 * (result["return"] + 20.272) / 3254.572, 1e-3
    )
    assert result["score_references"][2] == "D4RL"


@pytest.mark.slow
def test_with_no_ladder_training_starts_on_the_range_that_holds_the_target(tmp_path):
    settings = make_halfcheetah_config(
        ladder={}, stand_in={"mass": 5}, extra_stages=1, eval_episodes=10, online=False
    )
    result = train_script("uarl_awac", tmp_path, **settings)
    assert get_levels(result) == [2, 2] and result["stages"][0]["checks"]["covered"]["passed"]
    assert result["stages"][0]["samples"] == 240  # one nominal set and one repulsive set

    experiment = prepare_experiment(
        import_algorithm("uarl_awac").Config(**settings, out=str(tmp_path))
    )
    nominal, repulsive = (
        experiment.data.get_first_dataset(2),
        experiment.data.get_repulsive_dataset([2]),
    )
    assert all(1 < physics["mass"] < 6.1 for physics in nominal.metadata["physics"])
    assert all(physics["mass"] > 5.9 for physics in repulsive.metadata["physics"])
    # A behaviour policy that fails in the wider range must not lower the gate's bar.
    assert (
        experiment.nominal_return == experiment.data.get_calibration_dataset(0).get_returns().mean()
    )


@pytest.mark.slow
def test_with_rest_input_the_critics_see_reset_noise_of_a_thousandth(tmp_path):
    settings = make_halfcheetah_config(
        ladder={"noise": [1e-5, 1e-3]}, window=1, rest_input=True, max_stages=1
    )
    settings |= dict(steps=300, width=32, batch_size=64, critic_lr=3e-3)
    settings |= dict(episodes=20, eval_episodes=10)
    assert train_script("uarl_td3bc", tmp_path, **settings)["stages"][0]["auroc"] == 1

    run = open_run(tmp_path)
    low_noise, noisy = (
        run.deployed.score_episodes(collect_log(TASK, noise=noise)) for noise in (1e-5, 1e-3)
    )
    assert noisy.min() > 2 * low_noise.max()


def test_a_run_from_before_a_field_existed_had_it_at_its_default(tmp_path):
    train_script("uarl_td3bc", tmp_path, **make_halfcheetah_config())
    record = tmp_path / "config.yaml"
    record.write_text(record.read_text().replace("rest_input: false\n", ""))
    train_script("uarl_td3bc", tmp_path, **make_halfcheetah_config())
    with pytest.raises(InputError, match="holds a run with rest_input: False"):
        train_script("uarl_td3bc", tmp_path, **make_halfcheetah_config(rest_input=True))
