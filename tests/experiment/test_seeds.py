import os
import signal

import pytest
from helpers import (
    import_algorithm,
    is_same_run,
    make_reach_config,
    train_script,
    train_script_seeds,
)

from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.run import Run
from uarl.datasets.storage.errors import InputError


@pytest.mark.parametrize(
    "changes",
    [
        dict(graph_updates=4),
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param(dict(compile=True), marks=pytest.mark.slow),
    ],
)
def test_interleaved_seeds_match_lone_runs(changes, tmp_path, monkeypatch, capsys):
    settings, log_metrics, order = make_reach_config(steps=70, **changes), Run.log_metrics, []

    def log_and_record(run, values):
        log_metrics(run, values)
        order.append(run.experiment.config.seed)

    monkeypatch.setattr(Run, "log_metrics", log_and_record)
    results = train_script_seeds("uarl_awac", tmp_path, **settings, seeds=[3, 7])
    assert order != sorted(order)
    assert {line[:7] for line in capsys.readouterr().out.splitlines()} == {"seed 3:", "seed 7:"}
    for seed, result in zip([3, 7], results):
        expected = train_script("uarl_awac", tmp_path / f"lone{seed}", **settings, seed=seed)
        assert is_same_run(tmp_path / f"lone{seed}", tmp_path / f"seed{seed}")
        assert result["stages"] == expected["stages"]
    assert not is_same_run(tmp_path / "seed3", tmp_path / "seed7")


def test_a_signal_saves_every_seed_and_each_resumes_alone_or_together(tmp_path, monkeypatch):
    settings, log_metrics = make_reach_config(steps=70, ladder={}), Run.log_metrics
    train_script_seeds("uarl_td3bc", tmp_path / "whole", **settings, seeds=[0, 1, 2])

    def log_and_interrupt(run, values):
        log_metrics(run, values)
        if run.experiment.config.seed == 1 and run.progress.update_count == 39:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Run, "log_metrics", log_and_interrupt)
    with pytest.raises(SystemExit, match="143"):
        train_script_seeds("uarl_td3bc", tmp_path / "run{seed}", **settings, seeds=[0, 1, 2])
    counts = [load_checkpoint(tmp_path / f"run{seed}").progress.update_count for seed in range(3)]
    assert all(32 < count < 70 for count in counts)
    monkeypatch.setattr(Run, "log_metrics", log_metrics)
    train_script("uarl_td3bc", tmp_path / "run0", **settings)
    train_script_seeds("uarl_td3bc", tmp_path / "run{seed}", **settings, seeds=[0, 1, 2])
    assert all(is_same_run(tmp_path / f"whole/seed{x}", tmp_path / f"run{x}") for x in range(3))


def test_a_failed_seed_is_named_and_the_others_finish(tmp_path):
    (tmp_path / "seed1").mkdir()
    (tmp_path / "seed1/result.json").touch()
    with pytest.raises(InputError, match="^seed 1: out .* already has a result.json"):
        train_script_seeds("uarl_td3bc", tmp_path, **make_reach_config(ladder={}), seeds=[0, 1, 2])
    assert all((tmp_path / f"seed{seed}/policy.npz").exists() for seed in (0, 2))


@pytest.mark.parametrize(
    "seeds, message",
    [([1, 1], "repeats"), ([-1], "at least 0"), ([*range(33)], "over 32"), ([0], "train_seeds")],
)
def test_invalid_seeds_are_refused(seeds, message):
    module = import_algorithm("uarl_td3bc")
    with pytest.raises(InputError, match=message):
        module.train(module.Config(**make_reach_config(), seeds=seeds))
