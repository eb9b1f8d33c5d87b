import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    call_script,
    collect_log,
    has_same_weights,
    import_algorithm,
    is_same_run,
    make_command,
    make_halfcheetah_config,
    train_script,
)

from uarl.datasets.experiment.code_versions import read_code_versions
from uarl.datasets.experiment.update_loop import UpdateLoop
from uarl.datasets.storage.errors import InputError
from uarl.datasets.storage.files import write_atomically
from uarl.scripts.finished_run import import_file

SETTINGS = make_halfcheetah_config(
    ladder={"mass": [1, 1.1, 1.2]}, steps=20, finetune_steps=20, log_every=7
)
SETTINGS |= dict(online_steps=40, samples_per_update=8)


@pytest.mark.parametrize(
    "name, online",
    [("uarl_td3bc", True), ("edac", True), ("sqog", False)]
    + [
        pytest.param(name, True, marks=pytest.mark.slow)
        for name in ("uarl_cql", "uarl_awac", "sqog")
    ],
)
def test_repeatedly_interrupted_run_matches_an_uninterrupted_one(
    name, online, tmp_path, monkeypatch
):
    """Online, it stops within a round, at a validation, and in the detector's updates."""
    settings, stops = (
        SETTINGS | dict(online=online, diversity="repel"),
        (5, 20, 33, 40, 47, 69)[: 6 if online else 4],
    )
    train_script(name, tmp_path / "whole", **settings)
    count_update, counts = UpdateLoop.count_updates, []

    def count_and_interrupt(loop, *arguments):
        step = count_update(loop, *arguments)
        counts.append(loop.run.progress.update_count)
        if counts[-1] in stops:
            os.kill(os.getpid(), signal.SIGINT if counts[-1] % 2 else signal.SIGTERM)
        return step

    monkeypatch.setattr(UpdateLoop, "count_updates", count_and_interrupt)
    for _ in stops:
        with pytest.raises(SystemExit):
            train_script(name, tmp_path / "pieces", **settings)
    train_script(name, tmp_path / "pieces", **settings)
    assert counts == [*range(1, 101 if online else 61)]
    assert is_same_run(tmp_path / "whole", tmp_path / "pieces")


@pytest.mark.slow
def test_sigkill_loses_no_state_and_a_locked_directory_is_refused(tmp_path):
    settings = SETTINGS | dict(finetune_steps=60)
    train_script("uarl_awac", tmp_path / "whole", **settings)
    out = tmp_path / "killed"
    process = subprocess.Popen(make_command("algorithms/uarl_awac.py", **settings, out=out))
    while not (out / "policy_1.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(InputError, match="in use by another process"):
            train_script("uarl_awac", out, **settings)
    finally:
        process.kill()
    assert process.wait() == -9
    assert call_script("algorithms/uarl_awac.py", **settings, out=out).returncode == 0
    assert is_same_run(tmp_path / "whole", out) and (out / "report.html").exists()


def test_only_the_seed_determines_the_weights(tmp_path):
    for name, change in dict(a={}, b=dict(eval_every=3, log_every=2), c=dict(seed=1)).items():
        train_script("uarl_td3bc", tmp_path / name, **SETTINGS | change)
    assert has_same_weights(tmp_path / "a", tmp_path / "b")
    assert not has_same_weights(tmp_path / "a", tmp_path / "c")


def test_directory_of_another_run_is_refused(tmp_path):
    out, target = tmp_path / "run", tmp_path / "target.npz"
    collect_log("HalfCheetah-v4").save(target)
    settings = SETTINGS | dict(target=str(target))
    train_script("uarl_awac", out, **settings)
    before = (out / "checkpoint.pt").read_bytes()
    with pytest.raises(InputError, match="holds a run with steps: 20"):
        train_script("uarl_awac", out, **settings | dict(steps=21))
    with pytest.raises(InputError, match="another script"):
        train_script("uarl_td3bc", out, **settings)
    collect_log("HalfCheetah-v4", mass=2).save(target)
    with pytest.raises(InputError, match="another script, target"):
        train_script("uarl_awac", out, **settings)
    assert (out / "checkpoint.pt").read_bytes() == before


def test_failed_write_keeps_the_previous_file(tmp_path):
    path, limits = tmp_path / "checkpoint.pt", resource.getrlimit(resource.RLIMIT_FSIZE)
    write_atomically(path, b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write .*checkpoint.pt"):
            write_atomically(path, bytes(2 * 10**6))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"old" and [*tmp_path.iterdir()] == [path]


def test_a_compiled_update_matches_the_eager_one(tmp_path):
    """With no target noise TD3+BC's update draws nothing, so both see the same numbers."""
    module, losses = import_algorithm("uarl_td3bc"), []
    for compiled in (False, True):
        torch.manual_seed(0)
        config = module.Config("unused", compile=compiled, width=8, target_noise=0)
        normalizer = module.Normalizer(torch.zeros(3), torch.ones(3), -torch.ones(2), torch.ones(2))
        rows, agent = torch.rand(16, 10), module.Agent(config, normalizer, torch.float32)
        update_critics, update_actor, _ = module.make_updates(agent)
        losses.append([update_critics(rows, rows[:8] + 1)["td_loss"].item() for _ in range(20)])
        for _ in range(2):
            losses[-1].append(update_actor(rows)["actor_loss"].item())
            agent.q_weight = 0.1  # hides the class attribute: a retry must not reuse the graph
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[0][19] < losses[0][0]


def test_an_edited_copy_runs_from_any_directory_and_does_not_resume_the_original(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = Path(import_algorithm("uarl_td3bc").__file__).read_text()
    for text in (source, source.replace("F.mse_loss", "F.l1_loss")):
        Path("fork.py").write_text(text)
        fork = import_file("fork.py")
        fork.train(fork.Config(**make_halfcheetah_config(ladder={})))
    assert not has_same_weights(*tmp_path.glob("runs/fork_*"))


def test_edited_script_resumes_an_explicit_directory_and_both_versions_are_recorded(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source, count_update = (
        Path(import_algorithm("bc").__file__).read_text(),
        UpdateLoop.count_updates,
    )

    def train_fork(text):
        Path("fork.py").write_text(text)
        fork = import_file("fork.py")
        fork.train(fork.Config("Reach-v0", dataset="random", episodes=2, steps=4, out="run"))

    def count_and_interrupt(loop, *arguments):
        step = count_update(loop, *arguments)
        if loop.run.progress.update_count == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return step

    monkeypatch.setattr(UpdateLoop, "count_updates", count_and_interrupt)
    with pytest.raises(SystemExit):
        train_fork(source)
    with pytest.raises(InputError, match="does not match this script's Agent"):
        train_fork(source.replace("[config.width]", "[config.width // 2]"))
    train_fork(source.replace("F.mse_loss", "F.smooth_l1_loss"))
    first, second = read_code_versions(Path("run"))
    assert first["script_code"] != second["script_code"]
    assert first["shared_code"] == second["shared_code"]
