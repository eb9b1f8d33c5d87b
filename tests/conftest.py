import gc
import os
from types import SimpleNamespace

import pytest
from helpers import ROOT
from hypothesis import settings

from uarl.datasets.experiment import results
from uarl.datasets.identification.target_log import TargetLog

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_teardown():
    gc.collect()
    gc.freeze()  # else each full collection walks all of torch's objects, for a quarter of a second


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """No test uses the user's cache, and only a subprocess renders a report.

    Many runs share a target, so each is identified once.
    """
    identify, identifications = TargetLog.identify, {}

    def identify_once(log, env_id, thread_count):
        if (key := (env_id, log.compute_digest())) not in identifications:
            identifications[key] = identify(log, env_id, thread_count)
        return identifications[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UARL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        patch.setattr(results, "subprocess", SimpleNamespace(run=lambda arguments: None))
        patch.setattr(TargetLog, "identify", identify_once)
        yield
