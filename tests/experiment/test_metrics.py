import sys
from unittest.mock import MagicMock

import pytest

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.metrics import open_metrics


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """A mock with no account, so that nothing is contacted."""
    mock = MagicMock()
    settings = dict(mode="online", api_key=None, identity_token_file=None)
    mock.setup().settings.configure_mock(**settings, base_url="https://wandb.invalid")
    monkeypatch.setitem(sys.modules, "wandb", mock)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    return mock


def start_run(wandb, directory, **settings):
    open_metrics(TaskConfig("unused", wandb=True, **settings), directory, [])
    return wandb.init.call_args.kwargs


def test_resumed_run_keeps_its_id_and_seeds_share_a_group(wandb, tmp_path):
    first, resumed = (start_run(wandb, tmp_path / "a") for _ in range(2))
    other_seed = start_run(wandb, tmp_path / "b", seed=1)
    other_config = start_run(wandb, tmp_path / "c", steps=7)
    assert first["id"] == resumed["id"] != other_seed["id"]
    assert first["group"] == other_seed["group"] != other_config["group"]


def test_run_is_online_only_with_an_account(wandb, tmp_path):
    assert start_run(wandb, tmp_path)["mode"] == "offline"
    (tmp_path / "netrc").write_text("machine wandb.invalid login user password key\n")
    assert start_run(wandb, tmp_path)["mode"] == "online"
