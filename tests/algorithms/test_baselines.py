"""The baselines as scripts: they learn, resume, open again and refuse what they cannot do."""

import os
import signal

import pytest
from helpers import BASELINES, has_same_weights, import_algorithm, train_script

from uarl.datasets.experiment.update_loop import UpdateLoop
from uarl.datasets.storage.errors import InputError
from uarl.scripts.finished_run import open_run

LOOP_BASELINES = ("pbrl", "rorl", "darl")
SMALL_SIZES = {
    "doge": dict(distance_actions=2, distance_steps=7),
    "mcq": dict(sampled_actions=2, vae_width=16, critic_depth=2, actor_depth=2),
    "pbrl": dict(sampled_actions=1, critics=3, critic_depth=2, actor_depth=2),
    "rorl": dict(sampled_states=1, critics=3, critic_depth=2, actor_depth=2),
    "darl": dict(quantiles=5, critics=2, critic_depth=2),
}


def make_settings(name, **overrides):
    settings = dict(env="Reach-v0", dataset="random", episodes=200, width=32, batch_size=64)
    settings |= dict(threads=1, device="cpu", compile=False, precision="float32", normalize=True)
    return settings | SMALL_SIZES.get(name, {}) | overrides


def move_to_goal(observation):
    return min(max(2 + 3 * (100 - observation[0]), -1), 5)


@pytest.mark.parametrize("name", BASELINES[1:])
def test_baseline_learns_from_random_actions(name, tmp_path):
    """A random policy earns about -12 and a perfect one -0.3; cloning cannot get there."""
    settings = make_settings(name, steps=400, discount=0.7, tau=0.1, critic_lr=3e-3, actor_lr=3e-3)
    own = {"doge": dict(distance_steps=100, alpha=50), "mcq": dict(td_weight=0.99)}
    own |= {"pbrl": dict(initial_beta=0.1, final_beta=0.1), "darl": dict(alpha=10)}
    if name == "pbrl":  # its pseudo-targets are clipped at zero, so it needs positive values
        settings |= dict(env="PositiveReach-v0", steps=800, width=16, critic_depth=3)
    result = train_script(name, tmp_path, **settings | own.get(name, {}))
    assert result["return"] - 30 * (name == "pbrl") > -3


def test_bc_clones_the_logged_policy(tmp_path):
    settings = make_settings("bc", dataset=None, policy=f"{__file__}:move_to_goal", episodes=30)
    result = train_script("bc", tmp_path, **settings, steps=300, actor_lr=3e-3)
    assert result["return"] > -1


@pytest.mark.parametrize("name", BASELINES)
def test_interrupted_baseline_matches_an_uninterrupted_one(name, tmp_path, monkeypatch):
    settings = make_settings(name, steps=9, episodes=4, eval_episodes=2)
    if name in LOOP_BASELINES:
        settings |= dict(env="RandomizedReach-v0", dataset=None, policy="random", finetune_steps=5)
        settings |= dict(ladder={"noise": [1, 2]})
    result = train_script(name, tmp_path / "whole", **settings)
    count_update = UpdateLoop.count_updates

    def count_and_interrupt(loop, *arguments):
        step = count_update(loop, *arguments)
        if loop.run.progress.update_count in (3, 12):
            os.kill(os.getpid(), signal.SIGINT)
        return step

    monkeypatch.setattr(UpdateLoop, "count_updates", count_and_interrupt)
    for _ in result["stages"]:
        with pytest.raises(SystemExit):
            train_script(name, tmp_path / "pieces", **settings)
    train_script(name, tmp_path / "pieces", **settings)
    assert has_same_weights(tmp_path / "whole", tmp_path / "pieces")
    assert open_run(tmp_path / "pieces").stage.threshold == result["stages"][-1]["threshold"]
    reports_detection = [stage["auroc"] is not None for stage in result["stages"]]
    assert reports_detection == ([True, True] if name in LOOP_BASELINES else [False])


@pytest.mark.parametrize(
    "name, settings, message",
    [
        ("iql", dict(target="log.npz"), "plain offline RL"),
        ("pbrl", dict(ladder={"mass": [1, 2]}, online=True), "online does not apply"),
    ],
)
def test_setting_that_a_baseline_lacks_is_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        import_algorithm(name).Config("Hopper-v4", **settings)
