"""A run directory belongs to one config, and to one process at a time."""

import inspect
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import yaml

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.simulation.recipes import RECIPES
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.files import compute_digest, write_atomically

# Fields that may change when a run resumes. Files are compared by content, not by name.
MUTABLE_FIELDS = {
    "out",
    "device",
    "threads",
    "compile",
    "eval_every",
    "log_every",
    "wandb",
    "project",
}
MUTABLE_FIELDS |= {"seeds", "graph_updates", "target", "columns", "dataset", "policy"}
OUTPUT_PATTERN = r"(policy(_\d+)?|behavior|actor)\.(npz|pt2|onnx)"


def complete_stored_config(stored: dict[str, Any]) -> dict[str, Any]:
    """A run that predates one of these fields behaved as this value does, not as its default."""
    return {"online": False, "published": False, "normalize": True} | stored


def claim_run_directory(config: TaskConfig, inputs: str) -> tuple[Path, filelock.BaseFileLock]:
    """The directory, and its acquired lock. `inputs` digests the files."""
    settings, script = asdict(config), Path(inspect.getfile(type(config)))
    fixed = {name: value for name, value in settings.items() if name not in MUTABLE_FIELDS}
    task = re.sub(r"[^\w.-]", "_", "_".join([config.env.split(":")[-1], *config.ladder]))[:120]
    # An edited script gets a new default directory, or it would resume the original's run.
    suffix = compute_digest(
        fixed, inputs, config.dataset in RECIPES and config.dataset, script.read_text("utf-8")
    )[:6]
    name = f"{script.stem}_{task}_seed{config.seed}_{suffix}"
    directory = Path(config.out).expanduser() if config.out else Path("runs", name)
    if "WANDB_SWEEP_ID" in os.environ:  # an agent gives every trial the same `out`
        directory = Path(config.out or "runs", os.environ.get("WANDB_RUN_ID", name)).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(
            directory.resolve() / ".lock", is_singleton=True, thread_local=False
        )
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"out {directory} is in use by another process") from None
    except OSError as error:
        raise InputError(f"out {directory}: {error.strerror}") from None

    header = f"# {script.stem}, with inputs {inputs}\n"
    config_path, advice = directory / "config.yaml", "choose another --out"
    if config_path.exists():
        text = config_path.read_text("utf-8", "replace")
        stored = yaml.safe_load(text)
        # With version 1 checkpoints, `inputs` covered a recipe's episodes, which are regenerated.
        has_recipe_digest = config.dataset in RECIPES and "max_termination_rate" not in stored
        require(
            text.startswith(f"# {script.stem}, " if has_recipe_digest else header),
            f"out {directory} holds a run of another script, target, dataset or policy; {advice}",
        )
        unknown = ", ".join(stored.keys() - settings.keys())
        require(not unknown, f"{config_path} has the unknown field {unknown}; {advice}")
        stored = asdict(type(config)(**complete_stored_config(stored)))
        names = [*fixed, *["dataset"] * (config.dataset in RECIPES or stored["dataset"] in RECIPES)]
        names = ["online"] if stored["online"] != config.online else names  # it sets other defaults
        differences = ", ".join(f"{k}: {stored[k]}" for k in names if stored[k] != settings[k])
        require(not differences, f"out {directory} holds a run with {differences}; {advice}")
    else:
        for name in ("checkpoint.pt", "result.json", "metrics.jsonl", "report.html"):
            require(
                not (directory / name).exists(), f"out {directory} already has a {name}; {advice}"
            )
    for source in (config.target, config.dataset, config.policy):
        path = Path(source or "").expanduser().resolve()
        is_output = path.parent == directory.resolve() and re.fullmatch(OUTPUT_PATTERN, path.name)
        require(not is_output, f"out {directory} would overwrite the input {source}; {advice}")
    text = yaml.safe_dump(settings | {"out": None}, sort_keys=False, default_flow_style=None)
    write_atomically(config_path, (header + text).encode())
    for partial_file in directory.glob(".*.partial"):  # from an interrupted write
        partial_file.unlink()
    return directory, lock
