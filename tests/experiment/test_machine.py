import os

import numpy as np
import pytest
import torch

from uarl.datasets.experiment import machine
from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.storage.errors import InputError


def test_denormals_are_flushed_within_an_update_only():
    compile_fn = machine.make_compile_fn(TaskConfig("unused", compile=False), None, 0)
    smallest_normal = torch.tensor(torch.finfo().tiny)
    assert compile_fn(lambda: (smallest_normal / 4).item())() == 0
    assert np.float64(2.3e-308) / 4 > 0


def test_each_instruction_set_has_its_own_compile_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for name in ("AVX2", "AVX512", "AVX2"):
        machine.select_compile_cache(name)
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / f"uarl_{name}")


def test_long_run_is_uncompiled_without_python_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda name: str(tmp_path))
    compile_fn = machine.make_compile_fn(TaskConfig("unused", steps=10**6), None, 1)
    assert not compile_fn(torch.compiler.is_compiling)()
    with pytest.raises(InputError, match="python3-dev"):
        machine.make_compile_fn(TaskConfig("unused", compile=True), None, 1)
