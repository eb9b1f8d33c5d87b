import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    ROOT,
    call_script,
    collect_log,
    get_shipped_policy,
    import_algorithm,
    make_halfcheetah_config,
    train_script,
)

from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.options import parse_config
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import Simulator, get_simulator
from uarl.datasets.storage.errors import InputError
from uarl.datasets.storage.readers import load_dataset
from uarl.scripts import (
    describe,
    evaluate,
    export,
    launch,
    report,
    summarize,
    train_behavior,
    verify,
)
from uarl.scripts.finished_run import open_run
from uarl.scripts.rendering import can_render, select_tracking_camera


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("scripts")
    target = root / "<script>alert(1)<.npz"
    collect_log("HalfCheetah-v4", mass=1.05).save(target)
    train_script("uarl_cql", root / "run", **make_halfcheetah_config(target=str(target)))
    return root / "run"


def test_describe_writes_the_documented_fields(tmp_path):
    data = collect_log("Hopper-v4", 3, friction=0.8)
    data.save(tmp_path / "d.npz")
    describe.describe_dataset(
        describe.Config(str(tmp_path / "d.npz"), "ShortHopper-v4", str(tmp_path / "j"))
    )
    summary = json.loads((tmp_path / "j").read_text())
    assert (summary["transitions"], summary["episodes"]) == (len(data), 3)
    assert summary["mean_return"] == pytest.approx(data.rewards.sum() / 3)
    assert summary["physics"]["explained"] and summary["physics"]["friction"] == pytest.approx(
        0.8, 0.01
    )


def test_the_report_is_self_contained_and_keeps_text_as_text(directory):
    report.main(report.Config(str(directory)))
    page = (directory / "report.html").read_text()
    assert "Verdict: hold" in page and "<script" not in page and "&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:') == 5 + can_render()


def test_the_export_runs_without_the_project_and_agrees_with_the_checkpoint(directory, tmp_path):
    export.main(export.Config(str(directory), str(tmp_path / "policy.pt2")))
    run, data = open_run(directory), collect_log("HalfCheetah-v4", 1)
    np.save(tmp_path / "seen.npy", data.observations)
    program = """import sys, numpy, torch
sys.modules["uarl"] = None
policy, seen = torch.export.load("policy.pt2").module(), torch.tensor(numpy.load("seen.npy"))
assert torch.allclose(policy(seen[:1])[0], policy(seen)[0][:1], atol=1e-5)
torch.save(policy(seen), "outputs.pt")"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    action, variance, threshold = torch.load(tmp_path / "outputs.pt")
    data.actions[:] = run.policy(data.observations, None)
    np.testing.assert_allclose(action, data.actions, atol=1e-5)
    score = run.deployed.score_episodes(data)[0]
    assert np.median(variance) == pytest.approx(score, 1e-3)
    assert threshold.item() == pytest.approx(run.stage.threshold)


def test_evaluate_uses_the_physics_it_is_given(directory, tmp_path):
    returns = []
    for mass in (None, None, ["2", "3"]):
        evaluate.main(
            evaluate.Config(str(directory), episodes=2, mass=mass, json=str(tmp_path / "j"))
        )
        returns.append(json.loads((tmp_path / "j").read_text())["returns"])
    assert returns[0] == returns[1] != returns[2]


def test_a_grid_runs_lists_failures_skips_what_finished_and_is_summarized(tmp_path):
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(make_halfcheetah_config(ladder={})))
    grid = dict(
        scripts=["uarl_td3bc"], configs=[str(tmp_path / "task.yaml")], out=tmp_path / "grid"
    )
    process = call_script(
        "scripts/launch.py", **grid, seeds=[0, 1], grid={"critic_lr": [1e-3, 1e30]}
    )
    assert process.returncode == 1 and "2 finished, 2 failed" in process.stdout
    assert process.stdout.count("training diverged") == 2
    config = launch.Config(**grid, seeds=[0, 1], grid={"critic_lr": ["0.001", "1e+30"]})
    assert [job.is_finished() for job in launch.make_jobs(config)] == [True, False, True, False]
    with pytest.raises(InputError, match="did you mean 'critic_lr'"):
        launch.make_jobs(launch.Config(**grid, grid={"critc_lr": ["1"]}))

    (tmp_path / "task.yaml").write_text(yaml.safe_dump(make_halfcheetah_config(ladder={}, steps=7)))
    with pytest.raises(InputError, match="result of other code, arguments or input files"):
        launch.main(config)

    summarize.main(summarize.Config(str(tmp_path / "grid")))
    a, b = (json.loads(p.read_text())["return"] for p in tmp_path.glob("grid/*/result.json"))
    expected = f"| 2 | {(a + b) / 2:.0f} ± {12.706 * abs(a - b) / 2:.0f} |"
    assert expected in (tmp_path / "grid/summary.md").read_text()


def test_runs_beside_are_paired_by_seed_and_cut_to_the_same_stages(tmp_path):
    first = make_halfcheetah_config(max_stages=1)
    train_script("uarl_awac", tmp_path / "short/none", **first, diversity="none")
    train_script("uarl_awac", tmp_path / "short/repel", **first)
    summarize.main(summarize.Config(str(tmp_path / "short"), out=str(tmp_path / "direct")))
    for seed in (0, 1):
        train_script("uarl_awac", tmp_path / f"whole/{seed}", **make_halfcheetah_config(seed=seed))
    older = tmp_path / "whole/0/config.yaml"
    older.write_text(older.read_text().replace("rest_input: false\n", ""))
    sources = dict(runs=str(tmp_path / "short/none"), beside=str(tmp_path / "whole"))
    summarize.main(summarize.Config(**sources, out=str(tmp_path / "paired")))
    table = (tmp_path / "paired/summary.md").read_text()
    assert table == (tmp_path / "direct/summary.md").read_text() and "diversity=repel" in table


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs/sweeps").glob("*.yaml")), ids=lambda p: p.stem
)
def test_sweeps_parse_as_an_agent_passes_them(path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load(path.read_text())
    chosen = {
        key: spec.get("values", [spec.get("value")])[-1]
        for key, spec in sweep["parameters"].items()
    }
    arguments = create_sweep_command_args({"args": {k: {"value": v} for k, v in chosen.items()}})[
        "args"
    ]
    module = import_algorithm(os.path.basename(sweep["program"])[:-3])
    config = parse_config(module.Config, [*sweep["command"][3:5], *arguments])
    assert {key: getattr(config, key) for key in chosen} == chosen


@pytest.mark.slow
def test_under_an_agent_a_trial_logs_to_its_own_directory_and_needs_no_account(
    tmp_path, monkeypatch
):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    for name, value in dict(HOME=tmp_path, WANDB_SWEEP_ID="s", WANDB_RUN_ID="trial1").items():
        monkeypatch.setenv(name, str(value))
    process = call_script(
        "algorithms/uarl_awac.py", **make_halfcheetah_config(ladder={}), out=tmp_path / "sweep"
    )
    assert process.returncode == 0, process.stderr
    (log,) = tmp_path.glob("sweep/trial1/wandb/offline-run-*/*.wandb")
    assert b"td_loss" in log.read_bytes()


def test_n_step_rows_stop_at_an_episodes_end():
    def step(time, terminal, timeout):
        state = np.full((3, 1), float(time))
        return [state, 0 * state + 5, np.ones(3), state + 1, np.array(terminal), np.array(timeout)]

    no = [False] * 3
    rounds = [step(0, no, no), step(1, [True, False, False], [False, True, False]), step(2, no, no)]
    rows = train_behavior.compute_n_step_rows(
        rounds, 0.5, load_policy("random", get_simulator("Reach-v0"))
    )
    assert rows.tolist() == [[0, 1, 1.5, 2, 0], [0, 1, 1.5, 2, 0.25], [0, 1, 1.75, 3, 0.125]]


def test_sac_learns_resumes_and_keeps_its_replay(tmp_path):
    settings = dict(env="Reach-v0", out=str(tmp_path), goal=-2.5, compile=False, check_every=96)
    train_behavior.train(train_behavior.Config(**settings, discount=0.8, updates=96))
    state = torch.load(tmp_path / "checkpoint.pt")
    assert state["progress"]["updates"] == 96
    for new, old in {
        "_optimizer.": "_adam.",
        "exp_avg_sq": "squares",
        "exp_avg": "means",
        ".step": ".count",
    }.items():
        state["agent"] = {key.replace(new, old): value for key, value in state["agent"].items()}
    torch.save(state, tmp_path / "checkpoint.pt")  # with the names that 0.4.0 stored
    train_behavior.train(train_behavior.Config(**settings, discount=0.8, updates=1000))
    assert json.loads(str(np.load(tmp_path / "expert.npz")["metadata"]))["score"] > -2.5
    replay = load_dataset(str(tmp_path / "medium_replay.npz"), get_simulator("Reach-v0"))
    assert len(replay) > 10_000 and max(map(len, replay.get_episode_rows())) == 10


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/claims/*.yaml")), ids=lambda p: p.stem)
def test_each_claim_is_a_valid_grid(path):
    config = parse_config(launch.Config, [f"--config={path}"])
    assert launch.make_jobs(config) and config.out.endswith(path.stem)


def test_onnx_export_agrees_with_the_run(directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    export.main(export.Config(str(directory), str(tmp_path / "policy.onnx")))
    observations, run = collect_log("HalfCheetah-v4", 1).observations, open_run(directory)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    outputs = session.run(["action", "variance", "threshold"], {"observation": observations})
    for actual, expected in zip(
        outputs, [*run.deployed(torch.tensor(observations)), run.stage.threshold]
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_evaluate_takes_a_policy_and_named_parameters(tmp_path):
    arguments = [
        "--env=ShortHopper-v4",
        f"--policy={get_shipped_policy('Hopper-v4')}",
        f"--json={tmp_path}/j",
    ]
    for flags, expected in [([], 0), (["--jnt_range/leg_joint/upper", "-1.5"], 20)]:
        evaluate.main(parse_config(evaluate.Config, arguments + flags))
        assert json.loads((tmp_path / "j").read_text())["terminals"] == expected


def test_output_never_overwrites_an_input(directory, tmp_path):
    log, link = str(tmp_path / "log.npz"), tmp_path / "link.json"
    collect_log("HalfCheetah-v4", 1).save(tmp_path / "log.npz")
    link.symlink_to(log)
    run, checkpoint = str(directory), str(directory / "checkpoint.pt")
    for main, config in [
        (describe.describe_dataset, describe.Config(log, json=log)),
        (describe.describe_dataset, describe.Config(log, "HalfCheetah-v4", save_model=str(link))),
        (verify.verify_policy, verify.Config(log, run=run, report=log)),
        (verify.verify_policy, verify.Config(log, run=run, json=f"{run}/result.json")),
        (export.main, export.Config(run, checkpoint)),
        (evaluate.main, evaluate.Config(run, json=checkpoint)),
        (report.main, report.Config(run, checkpoint)),
    ]:
        with pytest.raises(InputError, match="would overwrite the input"):
            main(config)


def test_wandb_offline_setting_is_honoured_when_logged_in(tmp_path, monkeypatch):
    """`wandb offline` writes this file. A mock records the mode, so nothing is contacted."""
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\n")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    program = """import sys, wandb
from pathlib import Path
from uarl.datasets.experiment import config, metrics
wandb.init = lambda mode, **_: sys.exit(mode)
metrics.open_metrics(config.TaskConfig("unused", wandb=True), Path("."), [])"""
    environment = os.environ | {"HOME": str(tmp_path), "WANDB_API_KEY": "0" * 40}
    process = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.stderr.splitlines()[-1] == "offline"


@pytest.mark.parametrize("env_id, expected", [("Hopper-v4", 0), ("InvertedPendulum-v4", -1)])
def test_videos_use_the_tracking_camera_where_the_model_has_one(env_id, expected):
    simulator = Simulator(env_id)
    select_tracking_camera(simulator)
    assert simulator.core.mujoco_renderer.camera_id == expected


def test_launch_trains_seeds_in_one_process_and_records_each(tmp_path, capsys):
    settings = dict(env="helpers:Reach-v0", dataset="random", episodes=2, eval_episodes=2, steps=4)
    (task := tmp_path / "task.yaml").write_text(json.dumps(settings))
    config = launch.Config(["bc"], [str(task)], str(tmp_path), [1, 10], seeds_per_process=3)
    with pytest.raises(SystemExit, match="0"):
        launch.main(config)
    assert "seed 10: Return" in (tmp_path / "bc_task_seed1/log.txt").read_text()
    jobs = launch.make_jobs(config)
    assert all(job.is_finished() for job in jobs)
    assert [load_checkpoint(job.directory).config["seed"] for job in jobs] == [1, 10]
    assert [len(job.siblings) for job in launch.group_seeds(jobs + jobs[:1], 2)] == [1, 0]
