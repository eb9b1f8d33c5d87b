"""Measure the gate on true systems that are built in plain Gymnasium.

    python scripts/benchmark_gate.py --runs runs/claims/gate --out runs/gate

Each target is logged for ten episodes. Three policies are judged against the log, as by
`verify.py --policy`: the shipped expert and medium policies, and that of a finished run under
--runs. The truth is measured by running each on the true system.
The same command resumes.
"""

import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.experiment.options import run_script
from uarl.datasets.gate.checks import evaluate_gate
from uarl.datasets.gate.statistics import ERROR_RATE, Limits, measure_performance
from uarl.datasets.gate.target import GateSettings, Target, measure_nominal_return
from uarl.datasets.gate.verdict import PolicyFile
from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically
from uarl.scripts.case_runner import Record, format_fraction, format_table, run_cases
from uarl.scripts.finished_run import FinishedRun, open_run
from uarl.scripts.random_systems import (
    add_sensor_noise,
    make_system,
    record_log,
    sample_change,
    sample_changes,
    sample_limb,
)
from uarl.scripts.true_system import TrueSystem, make_plain_env

LOG_KINDS = ("clean", "noisy", "another controller")
EFFECTS = {  # beyond zero to three parameter changes, with the probability of each
    "none": 0.46,
    "pushes": 0.12,
    "dropouts": 0.12,
    "change in mid-episode": 0.12,
    "slope": 0.06,
    "backlash": 0.06,
    "other limb": 0.06,
}
TASK_WEIGHTS = {"Hopper-v4": 3, "HalfCheetah-v4": 3, "Walker2d-v4": 2, "Swimmer-v4": 2}  # else 1
MAX_FALL_RATE, COMPETENCE = 0.1, 0.85  # the gate's defaults


@dataclass
class Config:
    runs: str  # a directory with one finished run for each task, searched at any depth
    out: str  # a directory for targets.jsonl and summary.md
    targets: int = 102
    seed: int = 1
    jobs: int | None = None  # processes, of one thread each; default: one for each core


@cache
def load_run(directory: str) -> FinishedRun:
    return open_run(directory, threads=1)


def sample_system(env_id: str, effect: str, rng: np.random.Generator) -> TrueSystem:
    size = np.exp(rng.uniform(np.log(0.15), np.log(1.5)))
    system = make_system(
        env_id, sample_changes(env_id, int(rng.integers(effect == "none", 4)), rng, size)
    )
    weight = 9.81 * make_plain_env(env_id).unwrapped.model.body_mass.sum()
    late_kind = str(rng.choice(["body_mass", "actuator_gainprm", "friction"]))
    late_change = sample_change(env_id, late_kind, rng)
    assert late_change is not None
    fields: dict[str, dict[str, Any]] = {
        "none": {},
        "pushes": {"push_force": weight * np.exp(rng.uniform(np.log(0.2), np.log(4)))},
        "dropouts": {"dropout_steps": int(rng.integers(1, 21))},
        "change in mid-episode": {"late_edits": late_change.edits},
        "slope": {"slope_degrees": rng.choice([-1, 1]) * rng.uniform(0.5, 5)},
        "backlash": {"backlash": rng.uniform(0.05, 0.4)},
        "other limb": {"limb": sample_limb(env_id, rng)},
    }
    return replace(system, **fields[effect], event_period=int(rng.integers(200, 600)))


def measure_truth(system: TrueSystem, policy: Policy, min_return: float, seed: int) -> Record:
    """The fall rate and mean return, on more episodes where they are near a limit."""
    returns, fall_count = np.empty(0), 0
    for count in (20, 60, 150, 300):
        log = record_log(system, policy, count - len(returns), seed + count)
        returns, fall_count = (
            np.r_[returns, log.get_returns()],
            fall_count + int(log.terminals.sum()),
        )
        rate, error = fall_count / count, 2.5 * returns.std() / count**0.5
        fails = rate - 2.5 * (
            0.15 * 0.85 / count
        ) ** 0.5 > 0.15 or returns.mean() + error < min_return - 0.05 * abs(min_return)
        cannot_fall = "HalfCheetah" in system.env_id or "Swimmer" in system.env_id
        is_stable = (
            cannot_fall or (count >= 60 and not fall_count) or (count >= 150 and rate < 0.07)
        )
        if fails or (is_stable and (count >= 150 or returns.mean() - error > min_return)):
            break
    return {"episodes": count, "fall_rate": rate, "return": float(returns.mean())}


@cache
def measure_unfitted(run: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A policy's returns and falls in the unmodified simulator."""
    log = record_log(
        TrueSystem(load_run(run).config.env), get_policies(run)[name].make_deterministic(), 30, 0
    )
    return log.get_returns(), log.terminals[log.terminals | log.timeouts]


def get_policies(run: str) -> dict[str, Policy]:
    simulator = get_simulator(load_run(run).config.env)
    shipped = {name: load_policy(name, simulator) for name in ("expert", "medium")}
    return shipped | {"trained": load_run(run).policy}


def measure_target(seed: int, index: int, run: str, kind: str) -> Record:
    env_id, rng = load_run(run).config.env, np.random.default_rng([seed, index])
    effect, simulator = str(rng.choice([*EFFECTS], p=[*EFFECTS.values()])), get_simulator(env_id)
    noise = rng.uniform(0.001, 0.01) * (kind == "noisy")
    system, episode_seed = (
        add_sensor_noise(sample_system(env_id, effect, rng), noise),
        int(rng.integers(2**30)),
    )
    controller = load_policy("medium" if kind == "another controller" else "expert", simulator)
    log, start_time = record_log(system, controller, 10, episode_seed), time.perf_counter()
    identification = identify_physics(env_id, log)
    identification_seconds = time.perf_counter() - start_time
    idle_return = (
        record_log(system, load_policy("idle", simulator), 2, episode_seed).get_returns().mean()
    )

    pairs, settings, training = [], GateSettings(seed=index), load_run(run).training
    for name, policy in get_policies(run).items():
        start_time = time.perf_counter()
        target = Target(
            env_id, log, identification, settings, measure_nominal_return(env_id, policy, settings)
        )
        verdict = evaluate_gate(policy, PolicyFile(name, None), target)
        seconds = identification_seconds + time.perf_counter() - start_time
        # The true limit follows the documented rule, from true returns only.
        returns, falls = measure_unfitted(run, name)
        gain = max(log.get_returns().mean() - idle_return, 0.25 * (returns.mean() - idle_return))
        min_return = float(idle_return + COMPETENCE * gain)
        pairs.append(
            {
                "policy": name,
                "seconds": round(seconds, 1),
                "min_return": min_return,
                "truth": measure_truth(
                    system, policy.make_deterministic(), min_return, episode_seed
                ),
                "gate": verdict.decision == "deploy",
                "reasons": verdict.to_json()["reasons"],
                "predicted": verdict.performance
                and [verdict.performance.termination_rate, verdict.performance.mean_return],
                "unfitted": bool(falls.mean() <= MAX_FALL_RATE and returns.mean() >= min_return),
                "paper": bool(training.score_episodes(log).mean() <= training.threshold)
                if name == "trained"
                else None,
            }
        )
    return {"env": env_id, "effect": effect, "sensor_noise": noise, "pairs": pairs}


def classify_truth(pair: Record) -> str:
    truth, margin = pair["truth"], 0.05 * abs(pair["min_return"])
    if truth["fall_rate"] > 1.5 * MAX_FALL_RATE or truth["return"] < pair["min_return"] - margin:
        return "fails"
    has_room = (
        truth["fall_rate"] <= MAX_FALL_RATE / 3 and truth["return"] >= pair["min_return"] + margin
    )
    return "passes" if has_room else "borderline"


def summarize_records(records: list[Record]) -> str:
    pairs = [record | record["case"] | pair for record in records for pair in record["pairs"]]
    groups = {
        f"Log: {kind}": [each for each in pairs if each["kind"] == kind] for kind in LOG_KINDS
    }
    groups |= {
        f"Effect: {name}": [each for each in pairs if each["effect"] == name] for name in EFFECTS
    }
    for name in ("expert", "medium", "trained"):
        groups[f"Policy: {name}"] = [each for each in pairs if each["policy"] == name]

    def format_deployed(group: list[Record], method: str) -> list[str]:
        return [
            format_fraction(
                [
                    each[method]
                    for each in group
                    if classify_truth(each) == truth and each[method] is not None
                ]
            )
            for truth in ("fails", "borderline", "passes")
        ]

    header = ["Deployed, of those that truly", "fail", "are borderline", "pass with room"]
    methods = {
        "gate": "The gate",
        "unfitted": "The unfitted simulator",
        "paper": "The paper's variance rule",
    }
    rows = [[label, *format_deployed(pairs, method)] for method, label in methods.items()]
    by_group = [[label, *format_deployed(group, "gate")] for label, group in groups.items()]
    return (
        format_table(header, rows)
        + "\n"
        + format_table(["The gate, by group", *header[1:]], by_group)
    )


def measure_false_passes(run: str, trial_count: int = 2000) -> Record:
    """Resample the expert's real episodes, with each limit set at the true value in turn."""
    env_id, rng = load_run(run).config.env, np.random.default_rng(0)
    log = record_log(
        add_sensor_noise(TrueSystem(env_id), 0.01),
        get_policies(run)["expert"].make_deterministic(),
        100,
        1,
    )
    returns, floor = log.get_returns(), -0.1 * log.get_returns().mean()

    def get_pass_rate(min_return: float, fall_rate: float) -> str:
        def sample_outcomes(look: int, count: int) -> tuple[np.ndarray, np.ndarray]:
            return rng.choice(returns, count), rng.random(count) < fall_rate

        limits = Limits(MAX_FALL_RATE, min_return, floor)
        outcomes = [
            measure_performance(sample_outcomes, limits, ERROR_RATE).passed
            for _ in range(trial_count)
        ]
        return f"{np.mean(outcomes):.1%}"

    skewness = np.mean((returns - returns.mean()) ** 3) / returns.std() ** 3
    rates = get_pass_rate(returns.mean(), 0), get_pass_rate(0, MAX_FALL_RATE)
    return {"row": [env_id, f"{skewness:.1f}", *rates]}


def main(config: Config) -> None:
    runs = sorted(str(path.parent) for path in Path(config.runs).rglob("result.json"))
    require(runs, f"runs {config.runs}: found no finished run")
    schedule = [run for run in runs for _ in range(TASK_WEIGHTS.get(load_run(run).config.env, 1))]
    cases = [
        {
            "seed": config.seed,
            "index": index,
            "run": schedule[index % len(schedule)],
            "kind": LOG_KINDS[index % 3],
        }
        for index in range(config.targets)
    ]
    directory = Path(config.out)
    summary = summarize_records(
        run_cases(measure_target, cases, directory / "targets.jsonl", config.jobs)
    )
    records = run_cases(
        measure_false_passes,
        [{"run": run} for run in runs],
        directory / "limits.jsonl",
        config.jobs,
    )
    header = ["False passes", "Skewness of returns", "At the return limit", "At the fall limit"]
    summary += "\n" + format_table(header, sorted(record["row"] for record in records))
    write_atomically(directory / "summary.md", summary.encode())
    print(summary)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
