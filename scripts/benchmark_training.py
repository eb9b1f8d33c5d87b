"""Train for simulated true systems, and measure each final policy there in plain Gymnasium.

    python scripts/benchmark_training.py --out runs/training                      # all 35 targets
    python scripts/benchmark_training.py --out runs/training --script sqog --targets "[ant_mass]"

A target is a Table 5 config, or TASK_gravity_FACTOR, TASK_friction_FACTOR or TASK_hardware. The
last three kinds get ten logged episodes and no config. `hardware` is a payload, a weak motor and a
delay together. The same command resumes. The table has every case in `out`.
"""

import json
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from uarl.datasets.experiment.config import Seed
from uarl.datasets.experiment.options import find_config, run_script
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import RunError, require
from uarl.datasets.storage.files import compute_digest, write_atomically
from uarl.scripts.case_runner import Record, format_table, run_cases
from uarl.scripts.random_systems import (
    LOCOMOTION_TASKS,
    get_logging_policy,
    get_multiplier_edits,
    record_log,
)
from uarl.scripts.true_system import Edit, TrueSystem

ENV_IDS = {env_id.split("-")[0].lower(): env_id for env_id in LOCOMOTION_TASKS}
TABLE_5_TARGETS = [f"{task}_{kind}" for task in ENV_IDS for kind in ("mass", "friction", "noise")]
SHIFTS = ("gravity_0.5", "gravity_2", "friction_0.5", "friction_2", "hardware")
LOGGED_TARGETS = [f"{task}_{shift}" for task in ENV_IDS if task != "swimmer" for shift in SHIFTS]
# The returns that score 0, and 100 at factors 0.5, 2 and 5, from ODRL (Lyu et al., 2024; MIT).
ODRL_RETURNS = {
    "ant_friction": (-326, 8301, 5167, 4545),
    "ant_gravity": (-326, 4317, 6705, 6227),
    "halfcheetah_friction": (-280, 7357, 11256, 10199),
    "halfcheetah_gravity": (-280, 9509, 9509, 3756),
    "hopper_friction": (-26, 3234, 3234, 3234),
    "hopper_gravity": (-26, 3234, 3234, 3234),
    "walker2d_friction": (10, 4229, 5180, 4989),
    "walker2d_gravity": (10, 5195, 5056, 3665),
}
ODRL_FACTORS = ("0.5", "2", "5")
BEHAVIOR_EPISODES = 20


@dataclass
class Config:
    out: str
    targets: list[str] = field(default_factory=lambda: TABLE_5_TARGETS + LOGGED_TARGETS)
    script: str = "uarl_td3bc"
    seeds: list[Seed] = field(default_factory=lambda: [0])
    flags: dict[str, str] = field(default_factory=dict)  # for the script, as {steer: false}
    episodes: int = 100  # of the final policy on the true system
    jobs: int | None = None  # runs at once, on one core each; default: one for each core


def make_true_system(target: str) -> TrueSystem:
    task, kind, *factor = target.split("_")
    if target in TABLE_5_TARGETS:
        factor = [yaml.safe_load(find_config(f"{target}.yaml").read_bytes())["stand_in"][kind]]
    if kind == "hardware":
        edits = Edit("body_mass", 1, 1.5), Edit("actuator_gainprm", (1, 0), 0.7)
        return TrueSystem(ENV_IDS[task], edits, delay_substeps=2)
    if kind == "noise":
        return TrueSystem(ENV_IDS[task], reset_noise=float(factor[0]))
    return TrueSystem(ENV_IDS[task], get_multiplier_edits(kind, float(factor[0])))


def compute_odrl_score(target: str, mean_return: float) -> float | None:
    name, _, factor = target.rpartition("_")
    if name not in ODRL_RETURNS or factor not in ODRL_FACTORS:
        return None
    low, *highs = ODRL_RETURNS[name]
    return 100 * (mean_return - low) / (highs[ODRL_FACTORS.index(factor)] - low)


def measure_policy(system: TrueSystem, policy: Policy, count: int, seed: int) -> list[float]:
    """The mean return and the fall rate, without sampling noise."""
    log = record_log(system, policy.make_deterministic(), count, seed + 1)
    return [float(log.get_returns().mean()), log.get_termination_rate()]


def measure_case(
    out: Path, script: str, target: str, seed: int, flags: dict[str, str], episodes: int
) -> Record:
    system = make_true_system(target)
    behavior = get_logging_policy(system.env_id)
    directory = out / f"{script}_{target}_seed{seed}_{compute_digest(flags)[:6]}"
    inputs: dict[str, Any] = {"config": f"{target}.yaml"}
    if target not in TABLE_5_TARGETS:
        inputs = {"env": system.env_id, "target": directory / "log.npz"}
        record_log(system, behavior, 10, seed).save(inputs["target"])
    settings = inputs | {"seed": seed, "threads": 1, "out": directory} | flags
    command = [sys.executable, "-m", f"uarl.algorithms.{script}"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    is_resumed, start_time = (directory / "checkpoint.pt").exists(), time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    seconds = None if is_resumed else time.perf_counter() - start_time
    if process.returncode:
        raise RunError(f"{directory}: {process.stderr.strip().splitlines()[-1]}")
    write_atomically(directory / "log.txt", process.stdout.encode())
    result = json.loads((directory / "result.json").read_bytes())
    stages, final = result["stages"], None
    if stages:
        policy = load_policy(result["policy"]["file"], get_simulator(system.env_id))
        final = measure_policy(system, policy, episodes, seed)
    online = [stage["online"] for stage in stages if stage["online"]]
    return {
        "verdict": result["verdict"],
        "failed": [reason.split(":")[0] for reason in result["reasons"]],
        "min_return": result["performance"] and result["performance"]["min_return"],
        "final": final,
        "behavior": measure_policy(system, behavior, min(BEHAVIOR_EPISODES, episodes), seed),
        "auroc": stages[-1]["auroc"] if stages else None,
        "online_updates": sum(each["updates"] for each in online),
        "stop_reason": online[-1]["stop_reason"] if online else None,
        "seconds": seconds,
    }


def is_wrong_deploy(record: Record) -> bool:
    if record["verdict"] != "deploy":
        return False
    return record["final"][0] < record["min_return"] or record["final"][1] > 0.1


def format_summary(records: list[Record]) -> str:
    def format_number(value: float | None, digits: int = 0) -> str:
        return "–" if value is None else f"{value:,.{digits}f}"

    def format_outcome(outcome: list[float] | None) -> str:
        return f"{outcome[0]:,.0f}, {outcome[1]:.0%}" if outcome else "–"

    rows = []
    for record in records:
        case, final = record["case"], record["final"]
        flags = "".join(f" --{name} {value}" for name, value in case["flags"].items())
        verdict = "wrong deploy" if is_wrong_deploy(record) else record["verdict"]
        rows.append(
            [
                case["script"] + flags,
                case["target"],
                case["seed"],
                format_outcome(record["behavior"]),
                format_outcome(final),
                format_number(final and compute_odrl_score(case["target"], final[0])),
                verdict + f" ({', '.join(record['failed'])})" * bool(record["failed"]),
                format_number(record["auroc"], 2),
                f"{record['online_updates']:,} ({record['stop_reason']})",
                format_number(record["seconds"] and record["seconds"] / 60, 1),
            ]
        )
    header = ["Script", "Target", "Seed", "Behaviour: return, falls", "Trained: return, falls"]
    header += ["ODRL score", "Verdict", "AUROC", "Online updates", "Minutes"]
    return format_table(header, sorted(rows))


def main(config: Config) -> None:
    for target in config.targets:
        task, _, shift = target.partition("_")
        kind, _, factor = shift.partition("_")
        is_factor = kind in ("gravity", "friction", "mass") and factor.replace(".", "", 1).isdigit()
        is_valid = target in TABLE_5_TARGETS or (
            task in ENV_IDS and (is_factor or shift == "hardware")
        )
        require(is_valid, f"targets: unknown target '{target}'; see --help")
    out, shared = Path(config.out).expanduser(), dict(flags=config.flags, episodes=config.episodes)
    cases = [
        dict(script=config.script, target=target, seed=seed, **shared)
        for seed in config.seeds
        for target in config.targets
    ]
    run_cases(partial(measure_case, out), cases, out / "records.jsonl", config.jobs)
    records = [json.loads(line) for line in (out / "records.jsonl").read_bytes().splitlines()]
    write_atomically(out / "summary.md", format_summary(records).encode())
    print(format_summary(records))


if __name__ == "__main__":
    run_script(main, Config, __doc__)
