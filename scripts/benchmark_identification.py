"""Measure identification on true systems that are built in plain Gymnasium.

    python scripts/benchmark_identification.py --out runs/identification

Each system has one to five changes, and is logged for ten episodes without and with sensor noise.
Further systems have a limb of another length. The same command resumes.
"""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from uarl.datasets.experiment.options import run_script
from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.files import write_atomically
from uarl.scripts.case_runner import Record, format_fraction, format_table, run_cases
from uarl.scripts.random_systems import (
    LOCOMOTION_TASKS,
    QUADRUPED,
    add_sensor_noise,
    get_logging_policy,
    make_system,
    record_log,
    sample_changes,
    sample_limb,
)

TASKS = (*LOCOMOTION_TASKS, QUADRUPED)


@dataclass
class Config:
    out: str  # a directory for systems.jsonl and summary.md
    systems: int = 100
    limb_systems: int = 12
    sensor_noise: list[float] = field(default_factory=lambda: [0, 0.003])  # of each column's spread
    seed: int = 2
    jobs: int | None = None  # processes, of one thread each; default: one for each core


def measure_system(seed: int, index: int, sensor_noise: float, has_other_limb: bool) -> Record:
    env_id, rng = TASKS[index % len(TASKS)], np.random.default_rng([seed, index, has_other_limb])
    changes = sample_changes(env_id, int(rng.integers(1, 6)), rng)
    system, policy = (
        add_sensor_noise(make_system(env_id, changes), sensor_noise),
        get_logging_policy(env_id),
    )
    system = replace(system, limb=sample_limb(env_id, rng) if has_other_limb else None)
    log_seed = int(rng.integers(2**31))
    log, start_time = record_log(system, policy, 10, log_seed), time.perf_counter()
    identification = identify_physics(env_id, log)
    seconds, results = time.perf_counter() - start_time, []
    for change in changes * (not has_other_limb):
        estimate, has_effect = identification.estimates.get(change.name), True
        nominal = get_simulator(env_id).parameters[change.name].nominal
        if not (estimate and estimate.is_changed):  # a limit that is never reached has no effect
            others = make_system(env_id, [each for each in changes if each is not change])
            other_log = record_log(add_sensor_noise(others, sensor_noise), policy, 10, log_seed)
            has_effect = other_log.compute_digest() != log.compute_digest()
        error = (estimate.value if estimate else nominal) - change.value
        results.append(
            {
                "name": change.name,
                "has_effect": has_effect,
                "error": float(abs(error) / max(abs(change.value), abs(change.value - nominal))),
                "is_determined": bool(estimate and estimate.is_determined),
                "is_covered": estimate
                and bool(estimate.interval[0] <= change.value <= estimate.interval[1]),
            }
        )
    spurious = identification.get_changed_physics().keys() - {each.name for each in changes}
    record = {"env": env_id, "seconds": round(seconds, 1), "problem": identification.problem}
    return record | {"limb": system.limb, "changes": results, "spurious": sorted(spurious)}


def summarize_records(records: list[Record]) -> str:
    columns = {}
    for noise in sorted({record["case"]["sensor_noise"] for record in records}):
        group = [record for record in records if record["case"]["sensor_noise"] == noise]
        systems, tolerance = (
            [record for record in group if not record["limb"]],
            0.03 if noise else 0.01,
        )
        changes = [each for record in systems for each in record["changes"] if each["has_effect"]]
        determined = [each for each in changes if each["is_determined"]]
        columns[f"Sensor noise {noise:.1%}, tolerance {tolerance:.0%}"] = {
            "Systems explained": [not record["problem"] for record in systems],
            "Changes that affect the log, within tolerance": [
                each["error"] <= tolerance for each in changes
            ],
            "Changes reported as determined": [each["is_determined"] for each in changes],
            "Determined changes within tolerance": [
                each["error"] <= tolerance for each in determined
            ],
            "95% intervals that hold the truth": [
                each["is_covered"] for each in changes if each["is_covered"] is not None
            ],
            "Systems with a change reported that was not made": [
                bool(record["spurious"]) for record in systems
            ],
            "Systems with another limb length that are explained": [
                not each["problem"] for each in group if each["limb"]
            ],
        }
    labels = next(iter(columns.values()))
    rows = [
        [label, *(format_fraction(column[label]) for column in columns.values())]
        for label in labels
    ]
    return format_table(["", *columns], rows)


def main(config: Config) -> None:
    cases = [
        {
            "seed": config.seed,
            "index": index,
            "sensor_noise": noise,
            "has_other_limb": has_other_limb,
        }
        for has_other_limb, count in ((True, config.limb_systems), (False, config.systems))
        for index in range(count)
        for noise in config.sensor_noise
    ]
    summary = summarize_records(
        run_cases(measure_system, cases, Path(config.out, "systems.jsonl"), config.jobs)
    )
    write_atomically(Path(config.out, "summary.md"), summary.encode())
    print(summary)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
