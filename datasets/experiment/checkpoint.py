"""Write checkpoint.pt, and read every released version of it."""

import io
import pickle
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uarl.datasets.experiment.progress import Progress, StageResult
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.files import write_atomically

CHECKPOINT_FORMAT = (
    3  # version 3 adds `replay` and `online` to the progress, and `online` to a stage
)
VERSION_1_STATE_NAMES = {
    r"^scales\.": "normalizer.",
    r"_adam\.means\.": "_adam.exp_avg.",
    r"_adam\.squares\.": "_adam.exp_avg_sq.",
    r"_adam\.count$": "_adam.step",
    r"_adam\.": "_optimizer.",
}


@dataclass(frozen=True)
class Checkpoint:
    """All that resuming a run, or verifying it without its datasets, requires."""

    algorithm: str
    config: dict[str, Any]
    agent: dict[str, Any]  # its state_dict
    progress: Progress
    rng: dict[str, Any]  # generator states by device type
    baseline: dict[str, float]  # statistics of D_0; `return` is its mean return
    has_behavior: bool
    format: int = CHECKPOINT_FORMAT  # the version that the file was written in


def save_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    import torch

    stages = [stage.to_json() for stage in checkpoint.progress.stages]
    state = vars(checkpoint) | {"progress": vars(checkpoint.progress) | {"stages": stages}}
    torch.save(state, content := io.BytesIO())
    write_atomically(directory / "checkpoint.pt", content.getbuffer())


def load_checkpoint(directory: Path) -> Checkpoint:
    import torch

    path = directory / "checkpoint.pt"
    require(path.is_file(), f"{directory} is not a run: it has no checkpoint.pt")
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged, or is not a checkpoint") from None
    require(isinstance(state, dict) and "format" in state, f"{path} is not a UARL checkpoint")
    require(state["format"] <= CHECKPOINT_FORMAT, f"{path} needs a newer UARL")
    try:
        if state["format"] == 1:
            _migrate_version_1(state)
        progress = Progress(**state["progress"])
        stages = [StageResult.from_json(stage) for stage in state["progress"]["stages"]]
        return Checkpoint(**state | {"progress": replace(progress, stages=stages)})
    except (TypeError, KeyError) as error:
        raise InputError(f"{path} has an unknown or missing key: {error}") from None


def migrate_state_names(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of a version 1 `state_dict`. Current keys are unchanged."""
    for pattern, replacement in VERSION_1_STATE_NAMES.items():
        state_dict = {re.sub(pattern, replacement, key): value for key, value in state_dict.items()}
    return state_dict


def _migrate_version_1(state: dict[str, Any]) -> None:
    state["agent"] = migrate_state_names(state["agent"])
    progress = state["progress"]
    progress["update_count"] = progress.pop("updates")
    progress["stages"] = [
        {"normalized_score": None, "samples": None} | stage for stage in progress["stages"]
    ]
