"""Summarize a dataset and, given its task, identify the physics that it was logged under.

python scripts/describe.py --dataset FILE [--env ID] [--save_model fitted.xml] [--json OUT]
python scripts/describe.py --env robot.xml --dataset logs/ --save_model fitted.xml \\
    --columns "{time: t, qpos: [q1, q2], qvel: [v1, v2], ctrl: [u1, u2]}"
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.experiment.options import run_script
from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.identification.mjcf import save_model
from uarl.datasets.identification.multi_step import identify_recordings
from uarl.datasets.identification.result import Identification
from uarl.datasets.identification.target_log import find_recordings
from uarl.datasets.simulation.log_replay import apply_recorded_options, load_log
from uarl.datasets.simulation.recordings import Recording
from uarl.datasets.simulation.rollout import count_cores
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import check_outputs, write_atomically, write_json
from uarl.datasets.storage.readers import load_dataset
from uarl.datasets.storage.tables import holds_recordings


@dataclass
class Config:
    dataset: str | None = None  # transitions (.npz, HDF5, Minari), or recordings (CSV, a directory)
    env: str | None = None  # a task or an MJCF file; alone, it lists the parameters
    json: str | None = None  # also write the summary here
    save_model: str | None = None  # write the identified MJCF here
    columns: dict[str, Any] = field(default_factory=dict)  # headers for time, qpos, qvel and ctrl
    report: str | None = None  # write the identification here as HTML


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    returns, has_rewards = dataset.get_returns(), not dataset.metadata.get("rewards_unknown")
    statistics = {
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "first_return": returns[0],
    }
    return {
        "transitions": len(dataset),
        "episodes": len(returns),
        "terminals": int(dataset.terminals.sum()),
        "timeouts": int(dataset.timeouts.sum()),
        "observation_size": dataset.observations.shape[1],
        "action_size": dataset.actions.shape[1],
        "action_min": float(dataset.actions.min()),
        "action_max": float(dataset.actions.max()),
        **{name: float(value) if has_rewards else None for name, value in statistics.items()},
    }


def summarize_recordings(recordings: list[Recording]) -> dict[str, Any]:
    intervals = np.concatenate([np.diff(each.times) for each in recordings])
    return {
        "files": len({each.name for each in recordings}),
        "segments": len(recordings),
        "samples": sum(len(each.times) for each in recordings),
        "seconds": float(intervals.sum()),
        "median_rate": float(1 / np.median(intervals)),
    }


def print_field(name: str, *lines: object) -> None:
    for index, line in enumerate(lines):
        print(f"{'' if index else name:<18}{line}")


def print_summary(summary: dict[str, Any]) -> None:
    for name, value in summary.items():
        print_field(
            name.replace("_", " "), "not logged" if value is None else f"{round(value, 3):,}"
        )


def print_identification(identification: Identification, episode_count: int) -> None:
    lines = [identification.problem] if identification.problem else identification.format_lines()
    if 0 < identification.episode_count < episode_count:
        lines.append(f"fitted on {identification.episode_count} of the episodes")
    print_field("physics", *lines)
    if groups := identification.unidentifiable * (not identification.problem):
        single_count = sum(len(group) == 1 for group in groups)
        print_field(
            "not identifiable",
            f"{single_count} parameters have no effect on this log, and "
            f"{len(groups) - single_count} groups can change together with none; --json lists them",
        )


def describe_dataset(config: Config) -> dict[str, Any]:
    require(config.dataset or config.env, "--dataset is required; see --help")
    for name in ("save_model", "report", "columns"):
        is_valid = (config.env and config.dataset) or not getattr(config, name)
        require(is_valid, f"{name} needs --env and --dataset")
    env_id = config.env and apply_recorded_options(config.env, config.dataset)
    simulator = get_simulator(env_id) if env_id else None
    model_path = getattr(simulator.core, "fullpath", None) if simulator else None
    check_outputs([config.json, config.save_model, config.report], [config.dataset, model_path])
    name = str(config.dataset)
    require(simulator or not holds_recordings(name), f"{name}: recordings need a MuJoCo --env")
    summary: dict[str, Any] = {}
    if simulator and not config.dataset:
        summary["parameters"] = {name: each.nominal for name, each in simulator.parameters.items()}
        print("\n".join(f"{name:<42}{value:.6g}" for name, value in summary["parameters"].items()))
    elif simulator and (recordings := find_recordings(name, config.columns, simulator)):
        summary = summarize_recordings(recordings)
        print_summary(summary)
        identification = identify_recordings(simulator.env_id, recordings, count_cores())
        summary["physics"] = identification.to_json()
        print_identification(identification, len(recordings))
    elif config.dataset:
        dataset = load_log(config.dataset, simulator) if simulator else load_dataset(config.dataset)
        summary = summarize_dataset(dataset)
        print_summary(summary)
        if simulator:
            identification = identify_physics(simulator.env_id, dataset, count_cores())
            summary["physics"] = identification.to_json()
            print_identification(identification, dataset.episode_count)
    if config.json:
        write_json(config.json, summary)
    if config.report:
        from uarl.scripts.report import render_identification  # matplotlib is slow to import

        page = render_identification(summary["physics"], str(config.env), str(config.dataset))
        write_atomically(Path(config.report).expanduser(), page.encode())
    if simulator and config.save_model:
        require(
            identification.estimates,
            f"save_model: no model was identified: {identification.problem}",
        )
        save_model(
            simulator, identification.get_changed_physics(), Path(config.save_model).expanduser()
        )
        caveat = ", which is the best fit but does not explain the log" * bool(
            identification.problem
        )
        print(f"Wrote {config.save_model}{caveat}")
    return summary


if __name__ == "__main__":
    run_script(describe_dataset, Config, __doc__)
