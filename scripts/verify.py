"""Judge a policy against a log from the real system, with no training.

    python scripts/verify.py --env ID --policy POLICY --target LOG [--json OUT] [--report OUT]
    python scripts/verify.py --run DIR --target LOG

Exit status: 0 for deploy, 3 for hold, 2 for bad input.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from uarl.datasets.experiment.config import POSITIVE, TERMINATION_RATE, Bounds, check_bounds
from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.policy_files import describe_policy_file, list_run_files
from uarl.datasets.experiment.results import format_training_command, print_verdict
from uarl.datasets.gate.checks import TrainingRecord, evaluate_gate
from uarl.datasets.gate.sensitivity import explain_failure
from uarl.datasets.gate.target import GateSettings, Target, measure_nominal_return
from uarl.datasets.gate.verdict import PolicyFile
from uarl.datasets.identification.target_log import load_target_log
from uarl.datasets.simulation.log_replay import apply_recorded_options
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_function import FunctionPolicy
from uarl.datasets.simulation.policy_loading import get_policy_path, load_policy
from uarl.datasets.simulation.rollout import count_cores
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import check_outputs, write_atomically, write_json

LIMIT_FIELDS = ("competence", "reference_return", "max_termination_rate", "termination", "seed")


@dataclass
class Config:
    target: str  # episodes from the real system
    env: str | None = None  # a Gymnasium id
    policy: str | None = None  # a file, module:function, expert or medium; it acts without noise
    run: str | None = None  # a finished run's directory, in place of env and policy
    script: str | None = None  # the fork that trained the run, if its networks differ from ours
    json: str | None = None  # also write the verdict here
    report: str | None = None  # also write an HTML report here
    columns: dict[str, Any] = field(default_factory=dict)  # the headers of recordings

    gate: Literal["full", "variance"] = "full"  # `variance` is the paper's rule, and is not safe
    # With --run, the next five default to the run's own values.
    max_termination_rate: Annotated[float | None, TERMINATION_RATE] = None  # default: 0.1
    competence: Annotated[float | None, POSITIVE] = None  # of the reference's gain; default: 0.85
    reference_return: float | None = None  # default: the log's, or the behaviour policy's
    termination: Literal["failure", "success"] | None = None  # what it means; default: failure
    seed: Annotated[int | None, Bounds(0, 2**32 - 1)] = None
    threads: Annotated[int | None, Bounds(1, 1024)] = None  # default: all cores


@dataclass(frozen=True)
class Candidate:
    """The policy to judge, and what is known of its origin."""

    env_id: str
    policy: Policy
    policy_file: PolicyFile
    settings: GateSettings
    nominal_return: float
    input_paths: list[Path]
    behavior: Policy | None = None
    training: TrainingRecord | None = None


def load_run_candidate(config: Config, overrides: dict[str, Any]) -> Candidate:
    from uarl.scripts.finished_run import open_run  # it imports torch

    overrides = overrides | {"gate": config.gate, "threads": config.threads}
    run = open_run(str(config.run), config.script, **overrides)
    return Candidate(
        env_id=run.config.env,
        policy=run.policy,
        policy_file=run.policy_file,
        settings=run.config.get_gate_settings(),
        nominal_return=run.nominal_return,
        input_paths=list_run_files(run.directory),
        behavior=run.behavior,
        training=run.training,
    )


def load_policy_candidate(config: Config, overrides: dict[str, Any]) -> Candidate:
    require(config.gate == "full", "gate variance needs the critics of a --run")
    env_id, name = apply_recorded_options(str(config.env), config.target), str(config.policy)
    policy = load_policy(name, get_simulator(env_id))
    if isinstance(policy, FunctionPolicy):
        path = policy.source_path
    else:
        path = get_policy_path(name, env_id)
        name = str(path)
    settings = GateSettings(**overrides, thread_count=config.threads or count_cores())
    nominal_return = measure_nominal_return(env_id, policy, settings)
    policy_file = describe_policy_file(name, path)
    return Candidate(env_id, policy, policy_file, settings, nominal_return, [path])


def verify_policy(config: Config) -> dict[str, Any]:
    check_bounds(config)
    is_valid = not (config.env or config.policy) if config.run else config.env and config.policy
    require(is_valid, "give either --env and --policy, or --run")
    overrides = {k: getattr(config, k) for k in LIMIT_FIELDS if getattr(config, k) is not None}
    candidate = (load_run_candidate if config.run else load_policy_candidate)(config, overrides)
    env_id, policy, settings = candidate.env_id, candidate.policy, candidate.settings
    inputs = [config.target, config.script]
    check_outputs([config.json, config.report], [*inputs, *candidate.input_paths])

    log = load_target_log(config.target, config.columns, get_simulator(env_id))
    identification = log.identify(env_id, settings.thread_count)
    print(f"Target: {identification}", flush=True)
    nominal_return, training = candidate.nominal_return, candidate.training
    target = Target(
        env_id, log.transitions, identification, settings, nominal_return, candidate.behavior
    )
    verdict = evaluate_gate(policy, candidate.policy_file, target, training)
    flags = {"env": env_id, "target": config.target, "policy": candidate.policy_file.file}
    columns = json.dumps(config.columns) if config.columns else None
    command = format_training_command("uarl_td3bc", **flags, columns=columns, **overrides)
    verdict = explain_failure(verdict, policy, target, command)

    result = verdict.to_json() | {"env": env_id, "target": config.target}
    result |= {"physics": identification.to_json(), "trained": training and training.trained}
    if config.json:
        write_json(config.json, result)
    if config.report:
        from uarl.scripts.report import render_report  # it imports matplotlib

        page = render_report(result, candidate.policy_file.file)
        write_atomically(Path(config.report).expanduser(), page.encode())
    print_verdict(verdict, config.gate)
    return result


def main(config: Config) -> None:
    sys.exit(0 if verify_policy(config)["verdict"] == "deploy" else 3)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
