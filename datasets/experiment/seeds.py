"""Train each of a config's `seeds` in one process."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from uarl.datasets.experiment import options
from uarl.datasets.experiment.config import BaselineConfig, TaskConfig
from uarl.datasets.experiment.machine import set_up_torch
from uarl.datasets.experiment.scheduler import run_tasks
from uarl.datasets.simulation.rollout import THREAD_POOLS
from uarl.datasets.storage.errors import InputError, RunError, require

GPU_GRAPH_UPDATES = 32
C = TypeVar("C", bound=TaskConfig)


def get_seed_directory(output_directory: str | None, seed: int) -> str | None:
    if output_directory and "{seed}" not in output_directory:
        return str(Path(output_directory, f"seed{seed}"))
    return output_directory and output_directory.replace("{seed}", str(seed))


def train_seeds(train: Callable[[C], Any], config: C) -> list[Any]:
    """The result of `train` for each of `config.seeds`. If one fails, the others still finish."""
    import torch

    require(config.seeds, "seeds is empty")
    require("WANDB_SWEEP_ID" not in os.environ, "a wandb trial is one run: sweep seed, not seeds")
    device, _ = set_up_torch(config)
    if device.type == "cuda" and not isinstance(config, BaselineConfig):
        config = replace(config, graph_updates=config.graph_updates or GPU_GRAPH_UPDATES)
    if config.compile is not False:
        torch.compiler.reset()
    functions: dict[str, Callable[[], Any]] = {}
    for seed in config.seeds:
        directory = get_seed_directory(config.out, seed)
        seed_config = replace(config, seed=seed, seeds=[], out=directory)
        functions[f"seed {seed}"] = partial(train, seed_config)
    with THREAD_POOLS.limit(limits=1, user_api="blas"):  # else one seed lifts another's limit
        futures = run_tasks(functions, device)

    labels: dict[str, list[str]] = {}
    errors = {label: error for label, future in futures.items() if (error := future.exception())}
    for label, error in errors.items():
        if not isinstance(error, InputError | RunError):
            raise error
        labels.setdefault(str(error), []).append(label)
    if errors:
        message = "; ".join(f"{', '.join(names)}: {text}" for text, names in labels.items())
        raise type(next(iter(errors.values())))(message)
    return [future.result() for future in futures.values()]


def run_script(main: Callable[[Any], Any], config_class: type, description: str | None) -> None:
    """The entry point of an algorithm's script."""

    def run_main(config: Any) -> None:
        has_seeds = isinstance(config, TaskConfig) and config.seeds
        (partial(train_seeds, main) if has_seeds else main)(config)

    options.run_script(run_main, config_class, description)
