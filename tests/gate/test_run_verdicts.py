"""Verdicts on the policy of a training run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    call_script,
    collect_log,
    get_shipped_policy,
    import_algorithm,
    make_halfcheetah_config,
    train_script,
)

from uarl.datasets.gate.checks import evaluate_gate
from uarl.datasets.gate.target import Target
from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import concatenate_datasets
from uarl.datasets.storage.errors import InputError
from uarl.scripts import export, verify
from uarl.scripts.finished_run import import_file, open_run

TASK = "Swimmer-v4"
BUDGET = dict(
    steps=500, finetune_steps=300, episodes=20, eval_episodes=10, width=64, competence=0.8
)
BUDGET |= dict(
    batch_size=128,
    samples_per_update=1,
    repulsive_batch_size=64,
    env=f"helpers:Short{TASK}",
    policy=get_shipped_policy(TASK),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "run"
    result = train_script(
        "uarl_awac", path, **make_halfcheetah_config(**BUDGET, stand_in={"mass": 1.05})
    )
    assert [stage["verdict"] for stage in result["stages"]] == ["hold", "deploy"]
    assert result["policy"]["file"] == str(path / "policy.npz") and result["behavior"]["return"] > 0
    assert result["performance"]["confidence"] == 0.975
    return path


def get_failed_checks(run, log):
    env_id, settings = run.config.env, run.config.get_gate_settings()
    target = Target(
        env_id, log, identify_physics(env_id, log), settings, run.nominal_return, run.behavior
    )
    return set(evaluate_gate(run.policy, run.policy_file, target, run.training).failed_checks)


@pytest.mark.parametrize(
    "physics",
    [{"mass": 0.94}, {"mass": 1.17}, {"friction": 0.94}, {"noise": 0.11}, {"action_delay": 0.01}],
)
def test_target_just_outside_the_range_is_held(directory, physics):
    assert "covered" in get_failed_checks(open_run(directory), collect_log(TASK, seed=5, **physics))


def test_minority_outside_the_range_is_held(directory):
    log = concatenate_datasets(
        [collect_log(TASK, 8, mass=1.03), collect_log(TASK, 2, seed=1, mass=1.2)]
    )
    assert "covered" in get_failed_checks(open_run(directory), log)


@pytest.mark.parametrize("controller", ["random", get_shipped_policy(TASK, "medium")])
def test_verdict_does_not_depend_on_the_logging_controller(directory, controller):
    assert not get_failed_checks(
        open_run(directory), collect_log(TASK, policy=controller, mass=1.03)
    )


@pytest.mark.parametrize("gate", ["full", "variance"])
def test_nan_variance_never_deploys(directory, gate):
    run = open_run(directory, gate=gate)
    run.deployed.agent.critic.weights[0].data[0, 0, 0] = torch.nan
    assert get_failed_checks(run, collect_log(TASK, mass=1.03)) == {"finite"}


@pytest.mark.parametrize("gate, expected", [("variance", set()), ("full", {"competent"})])
def test_only_the_variance_rule_deploys_an_idle_policy(directory, gate, expected):
    run = replace(open_run(directory, gate=gate), policy=load_policy("idle", get_simulator(TASK)))
    assert get_failed_checks(run, collect_log(TASK, 10, seed=3, mass=1.02)) == expected


def test_verify_needs_only_the_run_directory_and_exits_by_verdict(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("UARL_CACHE", str(tmp_path / "empty"))
    run = shutil.copytree(directory, tmp_path / "moved", ignore=shutil.ignore_patterns("data"))
    for mass, status, verdict in [(1.03, 0, "deploy"), (0.9, 3, "hold")]:
        replace(collect_log(TASK, 10, seed=4, mass=mass), metadata={}).save(tmp_path / "t.npz")
        process = call_script(
            "scripts/verify.py", run=run, target=tmp_path / "t.npz", json=tmp_path / "v.json"
        )
        assert (
            process.returncode == status
            and f"Verdict: {verdict}" in process.stdout.splitlines()[-1]
        )
        result = json.loads((tmp_path / "v.json").read_text())
        assert result["verdict"] == verdict and bool(result["advice"]) == (verdict == "hold")


def test_verify_uses_the_stored_reference_return_unless_given_one(tmp_path):
    train_script("uarl_td3bc", tmp_path / "run", **make_halfcheetah_config(reference_return=5000))
    collect_log("HalfCheetah-v4").save(tmp_path / "t.npz")
    config = verify.Config(str(tmp_path / "t.npz"), run=str(tmp_path / "run"))
    assert "reference 5000" in verify.verify_policy(config)["checks"]["competent"]["detail"]
    assert (
        "reference 70"
        in verify.verify_policy(replace(config, reference_return=70))["checks"]["competent"][
            "detail"
        ]
    )


def test_damaged_actor_is_refused(directory, tmp_path):
    run = shutil.copytree(directory, tmp_path / "run")
    state = torch.load(run / "checkpoint.pt", weights_only=True)
    state["agent"]["actor.biases.0"] += 0.3
    torch.save(state, run / "checkpoint.pt")
    with pytest.raises(InputError, match="give different actions"):
        open_run(run)


@pytest.mark.parametrize(
    "old, new",
    [
        (".relu_()", ".tanh()"),
        (
            "return self.actor(state)[0].tanh()",
            "return (9 * self.actor(state)[0]).clamp(-0.5, 0.5)",
        ),
    ],
)
def test_fork_is_simulated_stored_and_exported_as_it_acts(tmp_path, old, new):
    script, directory = tmp_path / "fork.py", tmp_path / "run"
    script.write_text(Path(import_algorithm("uarl_td3bc").__file__).read_text().replace(old, new))
    fork = import_file(str(script))
    result = fork.train(
        fork.Config(**make_halfcheetah_config(stand_in={"mass": 1.05}), out=str(directory))
    )
    with pytest.raises(InputError, match="--script"):
        open_run(directory)
    export.main(export.Config(str(directory), script=str(script)))

    agent, observations = (
        open_run(directory, str(script)).deployed.agent,
        collect_log("HalfCheetah-v4", 1).observations,
    )
    expected = agent.act(
        (torch.tensor(observations) - agent.normalizer.mean) / agent.normalizer.std
    )
    for path in (result["policy"]["file"], directory / "policy.pt2"):
        controller = load_policy(path, get_simulator("HalfCheetah-v4")).start_episodes(60, None)
        np.testing.assert_allclose(controller(observations, np.arange(60)), expected, atol=1e-5)
