"""What can go wrong only on a GPU. Skipped without one."""

import os
import signal

import pytest
import torch
from helpers import (
    ALGORITHMS,
    BASELINES,
    has_same_weights,
    import_algorithm,
    is_same_run,
    make_halfcheetah_config,
    make_reach_config,
    train_script,
    train_script_seeds,
)

from uarl.datasets.experiment.actor import compute_critic_fingerprint
from uarl.datasets.experiment.run import Run
from uarl.scripts import train_behavior
from uarl.scripts.finished_run import open_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SETTINGS = make_halfcheetah_config(
    device="cuda", steps=20, finetune_steps=20, stand_in={"mass": 1.05}
)


def stop_at_update_27(monkeypatch):
    log_metrics = Run.log_metrics

    def log_and_interrupt(run, values):
        log_metrics(run, values)
        if run.progress.update_count == 27:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Run, "log_metrics", log_and_interrupt)


def make_small_agent(device, **settings):
    module = import_algorithm("uarl_td3bc")
    torch.manual_seed(0)
    config = module.Config("unused", width=8, **settings)
    normalizer = module.Normalizer(torch.zeros(3), torch.ones(3), -torch.ones(2), torch.ones(2))
    agent = module.Agent(config, normalizer, torch.float32)
    with torch.device(device):
        moved = module.Agent(config, normalizer.to(device), torch.float32)
    moved.load_state_dict(agent.state_dict())
    return moved, *module.make_updates(moved)[:2]


def test_a_replayed_graph_follows_new_rows_and_settings_as_the_cpu_does():
    """With no target noise TD3+BC's update draws nothing, so both see the same numbers."""
    batches, losses = torch.rand(30, 16, 10), {"cpu": [], "cuda": []}
    for device, observations in losses.items():
        agent, critics, actor = make_small_agent(device, compile=device == "cuda", target_noise=0)
        for step, rows in enumerate(batches.to(device)):
            agent.q_weight = 1.0 if step < 10 else 0.1
            agent.actor_optimizer.lr.fill_(0.01 / (1 + step))
            torch.compiler.cudagraph_mark_step_begin()
            both = critics(rows, rows[:8] + 1 if step < 20 else None) | actor(rows)
            observations += [loss.item() for loss in both.values()]
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=1e-3, abs=1e-5)


def test_a_replayed_graph_draws_fresh_noise():
    agent, critics, _ = make_small_agent("cuda", compile=True)
    agent.critic_optimizer.lr.zero_()
    rows = torch.rand(16, 10, device="cuda")
    assert len({critics(rows, None)["td_loss"].item() for _ in range(10)}) == 10


@pytest.mark.parametrize("graph_updates", [0, 4])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_compiled_run_resumes_exactly_and_opens_on_cpu(name, graph_updates, tmp_path, monkeypatch):
    settings = SETTINGS | dict(compile=True, log_every=7, graph_updates=graph_updates)
    result = train_script(name, tmp_path / "whole", **settings)
    stop_at_update_27(monkeypatch)
    with pytest.raises(SystemExit):
        train_script(name, tmp_path / "pieces", **settings)
    train_script(name, tmp_path / "pieces", **settings)
    assert has_same_weights(tmp_path / "whole", tmp_path / "pieces")

    run = open_run(tmp_path / "whole")  # it compares the stored policy with the checkpoint's actor
    assert compute_critic_fingerprint(run.deployed) == pytest.approx(result["stages"][-1]["probe"])


@pytest.mark.parametrize("first, then", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(first, then, tmp_path, monkeypatch):
    stop_at_update_27(monkeypatch)
    settings = SETTINGS | dict(log_every=7, rest_input=True)
    with pytest.raises(SystemExit):
        train_script("uarl_awac", tmp_path, **settings | dict(device=first))
    assert len(train_script("uarl_awac", tmp_path, **settings | dict(device=then))["stages"]) == 2


@pytest.mark.parametrize("name", ALGORITHMS)
def test_captured_updates_match_updates_that_python_launches(name, tmp_path):
    for count in (0, 4):
        settings = make_reach_config(device="cuda", compile=False, graph_updates=count)
        train_script(name, tmp_path / str(count), **settings)
    assert is_same_run(tmp_path / "0", tmp_path / "4")


@pytest.mark.parametrize("compiled", [False, True])
def test_concurrent_seeds_match_lone_runs(compiled, tmp_path):
    settings = make_reach_config(device="cuda", compile=compiled, graph_updates=4, steps=200)
    train_script_seeds("uarl_awac", tmp_path, **settings, seeds=[0, 1, 2])
    for seed in (0, 2):
        train_script("uarl_awac", tmp_path / f"lone{seed}", **settings, seed=seed)
        assert is_same_run(tmp_path / f"lone{seed}", tmp_path / f"seed{seed}")


@pytest.mark.parametrize("name", BASELINES)
def test_compiled_baseline_resumes_exactly(name, tmp_path, monkeypatch):
    settings = dict(env="helpers:Reach-v0", dataset="random", episodes=4, eval_episodes=2)
    settings |= dict(steps=40, log_every=9, width=16, batch_size=16, device="cuda", compile=True)
    train_script(name, tmp_path / "whole", **settings)
    stop_at_update_27(monkeypatch)
    with pytest.raises(SystemExit):
        train_script(name, tmp_path / "pieces", **settings)
    train_script(name, tmp_path / "pieces", **settings)
    assert has_same_weights(tmp_path / "whole", tmp_path / "pieces")


def test_behavior_policy_learns_and_resumes_on_cpu(tmp_path):
    settings = dict(env="helpers:Reach-v0", out=str(tmp_path), goal=-2.5, check_every=128)
    settings |= dict(discount=0.8)
    train_behavior.train(train_behavior.Config(**settings, updates=96, device="cuda"))
    train_behavior.train(train_behavior.Config(**settings, updates=128))
    train_behavior.train(train_behavior.Config(**settings, updates=2000, device="cuda"))
    assert (tmp_path / "expert.npz").exists()
