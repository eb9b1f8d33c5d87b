"""A run's printed table and verdict, and its result.json."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from typing import Any

from uarl.datasets.experiment.curriculum import Curriculum
from uarl.datasets.experiment.policy_files import (
    FINAL_NAMES,
    describe_policy_file,
    find_policy_file,
)
from uarl.datasets.experiment.preparation import Experiment
from uarl.datasets.experiment.progress import OnlineSummary, Progress, StageResult
from uarl.datasets.gate.sensitivity import explain_failure
from uarl.datasets.gate.verdict import Check, Verdict
from uarl.datasets.simulation.distribution import format_ranges
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically, write_json

ROW_FORMAT = "{:>5} {:>7} {:>9} {:>5} {:>5} {:>5}  {:<20}  {}"
HEADER = ("stage", "return", "behaviour", "AUROC", "TPR", "FPR", "trained on", "verdict")
STOP_REASONS = {
    "plateau": "because return had levelled off",
    "budget": "at its budget, online_steps",
    "widening": "short of the target's range",
}
CHECK_LABELS = {True: "pass", False: "FAIL", None: "n/a "}


def print_stage(stages: list[StageResult], curriculum: Curriculum) -> None:
    stage = stages[-1]
    cells = [f"{stage.mean_return:.0f}", f"{stage.behavior_return:.0f}"]
    cells += [
        "-" if each is None else f"{each:.2f}" for each in (stage.auroc, stage.tpr, stage.fpr)
    ]
    changed = curriculum.get_changed_ranges(stage.trained or {})
    trained = format_ranges(changed) if len(changed) <= 2 else f"{len(changed)} parameters"
    trained = "the target" if stage.online and stage.online.at_target else trained
    verdict = stage.verdict.decision if stage.verdict else "-"
    if stage.verdict and stage.failed_checks:
        verdict += f" (failed: {', '.join(stage.verdict.failed_checks)})"
    if len(stages) == 1:
        print(ROW_FORMAT.format(*HEADER))
    print(
        ROW_FORMAT.format(len(stages) - 1, *cells, trained if stage.trained else "-", verdict),
        flush=True,
    )


def describe_online_stage(online: OnlineSummary) -> str:
    start, selected = online.start, online.selected
    return (
        f"Fine-tuning stopped {STOP_REASONS[online.stop_reason]}, after {online.updates:,} "
        f"updates. In validation, return went from {start.mean_return:.0f} to "
        f"{selected.mean_return:.0f} and failures from {start.failure_rate:.0%} to "
        f"{selected.failure_rate:.0%}."
    )


def print_verdict(verdict: Verdict, gate: str) -> None:
    if verdict.policy:
        digest = f" (SHA-256 {verdict.policy.sha256})" if verdict.policy.sha256 else ""
        print(f"Policy: {verdict.policy.file}{digest}")
    for name, check in verdict.checks.items():
        prefix = "not evaluated: " * (check.passed is None)
        print(f"  {CHECK_LABELS[check.passed]}  {name}: {prefix}{check.detail}")
    if verdict.behavior:
        print(
            f"The verdict is not for the behaviour policy, which earns "
            f"{verdict.behavior['return']:.4g} at the target and fails in "
            f"{verdict.behavior['termination_rate']:.0%} of episodes."
        )
    for line in verdict.advice:
        print(line)
    if verdict.decision == "hold":
        print("Verdict: hold. Do not deploy this policy on the target.")
    elif gate == "variance":
        print(
            "Verdict: deploy, by critic variance alone. Physics and performance were not checked."
        )
    else:
        print("Verdict: deploy. This is statistical evidence from simulation, not a safety proof.")


def format_training_command(algorithm: str, **flags: object) -> str:
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return shlex.join(["python", "-m", f"uarl.algorithms.{algorithm}", *arguments])


def _publish_final_policy(experiment: Experiment, progress: Progress) -> Verdict | None:
    """Copy the last stage's policy to its final name, and return that file's verdict."""
    config, directory, target = experiment.config, experiment.output_directory, experiment.target
    stem, verdict = f"policy_{len(progress.stages) - 1}", progress.stages[-1].verdict
    source = find_policy_file(directory, stem)
    require(source, f"out {directory} has lost {stem}.npz; choose another --out")
    assert source is not None
    path = directory / FINAL_NAMES[source.suffix]
    policy_file = describe_policy_file(path, source)
    is_judged_file = not (verdict and verdict.policy) or verdict.policy.sha256 == policy_file.sha256
    require(is_judged_file, f"{source} has changed since it was judged; choose another --out")
    write_atomically(path, source.read_bytes())
    if not (verdict and target):
        return None
    flags: dict[str, Any] = {"env": config.env, "target": config.target, "policy": config.policy}
    flags["columns"] = json.dumps(config.columns) if config.columns else None
    flags["stand_in"] = None if config.target else str(config.stand_in).replace("'", "")
    budget = config.online_steps and config.online and 4 * config.online_steps
    command = format_training_command("uarl_td3bc", **flags, online_steps=budget or None)
    policy = load_policy(path, target.simulator)
    return explain_failure(replace(verdict, policy=policy_file), policy, target, command)


def write_results(experiment: Experiment, progress: Progress) -> dict[str, Any]:
    config, target, directory = experiment.config, experiment.target, experiment.output_directory
    last = progress.stages[-1] if progress.stages else None
    if last:
        verdict = _publish_final_policy(experiment, progress)
    else:
        assert target is not None
        problem = str(target.identification.problem)
        verdict = Verdict(
            {
                "consistent": Check(False, problem),
                "covered": Check(False, "the target's physics is unknown"),
            }
        )
    result = {
        "env": config.env,
        "return": last and last.mean_return,
        "normalized_score": last and last.normalized_score,
        "score_references": experiment.score_references,
        **(verdict or Verdict({})).to_json(),
        "verdict": verdict and verdict.decision,
        "target": target and (config.target or f"stand-in at {format_ranges(config.stand_in)}"),
        "physics": target and target.identification.to_json(),
        "updates_per_second": progress.timed_updates / (progress.timed_seconds or 1),
        "stages": [stage.to_json() for stage in progress.stages],
    }
    write_json(directory / "result.json", result)
    subprocess.run([sys.executable, "-m", "uarl.scripts.report", f"--run={directory}"])

    if last and last.online:
        print(describe_online_stage(last.online))
    print(f"The {'policy, ' * bool(last)}result.json and report.html are in {directory}")
    if verdict:
        if not config.target:
            print("This verdict is for a simulated stand-in. Give --target FILE for your system.")
        print_verdict(verdict, config.gate)
    elif last:
        references = experiment.score_references
        score = f" ({references[2]} score {last.normalized_score:.1f})" if references else ""
        print(f"Return {last.mean_return:.1f}{score}. No verdict, since there is no target.")
    return result
