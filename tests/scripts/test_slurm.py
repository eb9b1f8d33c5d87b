import subprocess

import pytest

from uarl.datasets.storage.errors import InputError, RunError
from uarl.scripts import launch


@pytest.mark.parametrize(
    "key, text, expected",
    [
        ("time", "600", 600),
        ("time", "10:00:00", 600),
        ("time", "1-00:00:30", 1441),
        ("use_srun", "false", False),
        ("partition", "gpu", "gpu"),
    ],
)
def test_options_reach_submitit_with_their_types(key, text, expected):
    value = launch.parse_slurm_option(key, text)
    assert (value, type(value)) == (expected, type(expected))


def test_ambiguous_time_is_refused():
    with pytest.raises(InputError, match="minutes or"):
        launch.parse_slurm_option("time", "10:00")


def test_failed_squeue_does_not_end_the_wait(monkeypatch):
    replies = [(0, "7\n"), (1, ""), (0, "7\n70\n"), (0, "70\n")]

    def run_squeue(command, **_):
        return subprocess.CompletedProcess(command, *(replies.pop(0) if replies else (1, "")), "")

    monkeypatch.setattr(launch, "POLL_SECONDS", 0)
    monkeypatch.setattr(launch.subprocess, "run", run_squeue)
    launch.wait_for_array("7")
    assert not replies
    with pytest.raises(RunError, match="may still run"):
        launch.wait_for_array("7")
