"""Files written by released versions. Never regenerate them: add a directory for a new version."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, has_same_weights, import_algorithm

from uarl.datasets.experiment.checkpoint import load_checkpoint
from uarl.datasets.experiment.options import parse_config
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import InputError
from uarl.datasets.storage.readers import load_dataset
from uarl.scripts.finished_run import open_run

VERSION_1 = ROOT / "tests/format_1"


def resume_run(directory, flags=("--online=false",)):
    module = import_algorithm(load_checkpoint(directory).algorithm)
    return module.train(
        parse_config(
            module.Config, [f"--config={directory}/config.yaml", f"--out={directory}", *flags]
        )
    )


def edit_checkpoint(directory, edit):
    state = torch.load(directory / "checkpoint.pt", weights_only=True)
    edit(state)
    torch.save(state, directory / "checkpoint.pt")


def test_version_1_dataset_gives_its_recorded_returns():
    expected = json.loads((VERSION_1 / "expected.json").read_text())["returns"]
    assert [*load_dataset(str(VERSION_1 / "dataset.npz")).get_returns()] == pytest.approx(expected)


@pytest.mark.parametrize(
    "directory, record",
    [
        ("format_1/run", "format_1/expected.json"),
        ("format_1/finished", "format_1/finished_expected.json"),
        ("format_2/run", "format_2/expected.json"),
    ],
)
def test_finished_run_gives_its_recorded_actions_and_variances(directory, record):
    expected, run = (
        json.loads((ROOT / "tests" / record).read_text()),
        open_run(ROOT / "tests" / directory),
    )
    dataset = load_dataset(str(VERSION_1 / "dataset.npz"))
    observation = dataset.observations[:1]
    for action in (run.policy(observation, None), run.deployed(torch.tensor(observation))[0]):
        assert action[0].tolist() == pytest.approx(expected["action"], 1e-4)
    assert [*run.deployed.score_episodes(dataset)] == pytest.approx(expected["scores"], 1e-3)


@pytest.mark.parametrize("name", ["run", "finished", "mid_stage"])
def test_migration_keeps_every_value(name):
    stored, migrated = (
        torch.load(VERSION_1 / name / "checkpoint.pt", weights_only=True),
        load_checkpoint(VERSION_1 / name),
    )
    assert all(
        torch.equal(*pair)
        for pair in zip(stored["agent"].values(), migrated.agent.values(), strict=True)
    )
    assert (migrated.config, migrated.baseline) == (stored["config"], stored["baseline"])
    for record, stage in zip(stored["progress"]["stages"], migrated.progress.stages, strict=True):
        assert record.items() <= stage.to_json().items()


def test_version_2_policy_and_verdict_give_their_recorded_values():
    expected = json.loads((ROOT / "tests/format_2/expected.json").read_text())
    policy = load_policy(ROOT / "tests/format_2/tanh_policy.npz", get_simulator("Hopper-v4"))
    assert policy(np.ones((1, 11), "f"), None)[0].tolist() == pytest.approx(
        expected["tanh_action"], 1e-4
    )
    assert open_run(ROOT / "tests/format_2/run").stage.verdict.to_json() == expected["verdict"]


def test_mid_stage_run_resumes_from_its_update(tmp_path, capsys):
    directory = shutil.copytree(VERSION_1 / "mid_stage", tmp_path / "run")
    result, agent = resume_run(directory), load_checkpoint(directory).agent
    assert "after 17 updates" in capsys.readouterr().out
    assert agent["critic_optimizer.step"] == 12 * len(result["stages"]) >= 24
    stored_stage = load_checkpoint(VERSION_1 / "mid_stage").progress.stages[0]
    assert result["stages"][0] == stored_stage.to_json() and open_run(directory).stage.level == 1


def test_run_on_a_recipe_resumes_although_its_episodes_are_regenerated(tmp_path):
    directory = shutil.copytree(VERSION_1 / "mid_stage_recipe", tmp_path / "run")
    resume_run(directory, flags=("--published=false", "--normalize=true"))
    assert load_checkpoint(directory).agent["critic_optimizer.step"] == 12


def test_deploy_of_the_earlier_gate_is_evaluated_again(tmp_path):
    directory = shutil.copytree(VERSION_1 / "finished", tmp_path / "run")
    edit_checkpoint(
        directory, lambda state: state["progress"]["stages"][-1].update(verdict="deploy", checks={})
    )
    assert resume_run(directory)["verdict"] == "hold"
    assert has_same_weights(directory, VERSION_1 / "finished")


@pytest.mark.parametrize(
    "select",
    [
        lambda state: state,
        lambda state: state["config"],
        lambda state: state["progress"],
        lambda state: state["progress"]["stages"][0],
    ],
)
def test_unknown_stored_key_is_an_error(tmp_path, select):
    directory = shutil.copytree(VERSION_1 / "finished", tmp_path / "run")
    edit_checkpoint(directory, lambda state: select(state).update(surplus_key=1))
    with pytest.raises(InputError, match="unknown.*surplus_key"):
        open_run(directory)


def test_version_3_run_resumes_within_its_online_stage(tmp_path):
    directory = shutil.copytree(ROOT / "tests/format_3/mid_online", tmp_path / "run")
    stored = load_checkpoint(directory).progress
    assert stored.online["step"] == 7 and len(stored.replay["rows"]) > 64
    online = resume_run(directory, flags=())["stages"][1]["online"]
    assert online["updates"] == 12 and online["start"] == stored.online["history"][0]
    assert load_checkpoint(directory).agent["critic_optimizer.step"] == 6 + 12
