"""The bookkeeping around an algorithm's loop: resuming, evaluation, logging and checkpoints."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from uarl.datasets.experiment.actor import (
    Deployable,
    extract_policy,
    load_actor_weights,
    matches_actor,
)
from uarl.datasets.experiment.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from uarl.datasets.experiment.code_versions import record_code_version
from uarl.datasets.experiment.evaluation import evaluate_return, evaluate_stage, get_training_record
from uarl.datasets.experiment.graphs import Update
from uarl.datasets.experiment.metrics import MetricsLogger, open_metrics
from uarl.datasets.experiment.online import OnlineStage
from uarl.datasets.experiment.policy_files import describe_policy_file, find_policy_file
from uarl.datasets.experiment.preparation import Experiment
from uarl.datasets.experiment.progress import Progress
from uarl.datasets.experiment.results import print_stage, write_results
from uarl.datasets.experiment.scheduler import defer_signals
from uarl.datasets.experiment.update_loop import UpdateLoop
from uarl.datasets.gate.checks import evaluate_gate
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import InputError, RunError, require

if TYPE_CHECKING:
    import torch

CURVE_EPISODES = 5  # for each point of the return curve


@dataclass
class Run:
    experiment: Experiment
    algorithm: str
    agent: "torch.nn.Module"
    deploy: Callable[[Any], Deployable]  # applied to `agent`
    progress: Progress
    logger: MetricsLogger
    losses: dict[str, "torch.Tensor"] = field(default_factory=dict)  # of the latest update
    online: OnlineStage | None = None  # of the current stage
    loop: UpdateLoop | None = None
    checkpoint_time: float = 0.0

    def iterate_steps(self, step_count: int, level: int) -> Iterator[int]:
        """Yield a stage's remaining offline steps.

        At each, the caller calls `apply_updates`, or makes one update and sets `losses`.
        """
        eval_every = self.experiment.config.eval_every
        first = self.progress.step - (self.online.step if self.online else 0)
        with self._open_loop(first, step_count) as loop:
            while loop.step < step_count:
                yield loop.start_iteration(eval_every)
                is_last = loop.count_updates() == step_count
                if loop.step % eval_every == 0 and not (is_last or self.online):
                    self.check_finite()
                    policy = extract_policy(self.deploy(self.agent))
                    metrics = evaluate_return(self.experiment, policy, level, CURVE_EPISODES)
                    self.log_metrics(metrics)
                    loop.bar.set_postfix_str(f"return {metrics['return']:.0f}")
                loop.finish_iteration(is_last)

    def iterate_online_steps(
        self, level: int, get_policy: Callable[[], tuple[Deployable, float]]
    ) -> Iterator[tuple[int, Dataset | None]]:
        """Yield online steps until `validate` ends them, each with any newly collected transitions.

        `get_policy` returns the policy to collect with, and the standard deviation of its action
        noise in half action ranges. Collection runs while the caller updates.
        """
        online = self.online = OnlineStage(self.experiment, self.progress, level)
        with online, self._open_loop(online.step, online.max_steps) as loop:
            loop.yield_every, loop.wait_for_threads = online.round_updates, online.wait_for_round
            while not online.selection.stop_reason:
                yield loop.start_iteration(online.round_updates), online.exchange_policy(get_policy)
                is_last = bool(online.selection.stop_reason)
                online.step = loop.count_updates(is_last)
                loop.bar.set_postfix_str(online.selection.describe_latest(), refresh=False)
                loop.finish_iteration(is_last)

    def apply_updates(
        self, update: Update, *tables: "torch.Tensor | None", period: int, interval: int
    ) -> int:
        """Call `update(step, (step + 1) % period == 0, *tables)`, and return the next step.

        With `graph_updates` it makes several calls, which end by the next multiple of `interval`.
        `update` must then read what changes from tensors: see `UpdateGraphs`.
        """
        assert self.loop is not None
        return self.loop.apply_updates(update, tables, period, interval)

    def validate(self, candidate: Deployable, step: int) -> bool:
        """Whether `candidate`, which is `step` updates into an online stage, is its best so far."""
        assert self.online and self.loop
        self.check_finite()
        start_time = time.perf_counter()
        is_best = self.online.validate(extract_policy(candidate), step)
        latest = self.online.selection.history[-1]
        self.log_metrics({"return": latest.mean_return, "failure_rate": latest.failure_rate})
        self.loop.start_time += time.perf_counter() - start_time
        return is_best

    def load_behavior_weights(self, actor: "torch.nn.Module") -> bool:
        """Copy the behaviour policy into `actor`. False, with no change, if it does not fit."""
        return load_actor_weights(actor, self.agent.normalizer, self.experiment.inputs.behavior)

    def get_relative_return(self) -> float:
        """The best validated return, as a fraction of the behaviour policy's nominal return.

        While every episode fails, it stays at the starting policy's.
        """
        assert self.online and self.online.selection.best
        selection, nominal = self.online.selection, self.experiment.nominal_return
        best = self.online.selection.best
        result = best if best.failure_rate < 1 else selection.history[0]
        return 1 - (nominal - result.mean_return) / (abs(nominal) + 1e-9)

    @contextmanager
    def _open_loop(self, first: int, total: int) -> Iterator[UpdateLoop]:
        if first < total:
            record_code_version(self.experiment.output_directory, self.experiment.code_version)
        label = f"stage {len(self.progress.stages)}"
        bar = tqdm(None, label, total, leave=False, initial=first, disable=None)
        with defer_signals() as signals, bar:
            self.loop = UpdateLoop(self, first, total, bar, signals)
            yield self.loop
            self.loop = None

    def finish_stage(self, levels: Sequence[int]) -> None:
        """Store the stage's policy, evaluate it, and append its result to `progress.stages`."""
        self.check_finite()
        deployed, stages = self.deploy(self.agent), self.progress.stages
        policy = extract_policy(deployed)
        policy.store(self.experiment.output_directory / f"policy_{len(stages)}")
        summary = self.online.summarize() if self.online else None
        stage = evaluate_stage(self.experiment, deployed, policy, levels[-1], summary)
        self.log_metrics({k: value for k, value in stage.to_json().items() if type(value) is float})
        stages.append(stage)
        self.judge_last_stage()
        self.progress.step, self.progress.replay_weights = 0, None
        self.online = self.progress.online = None
        self.save_checkpoint()
        print_stage(stages, self.experiment.curriculum)

    def judge_last_stage(self) -> None:
        """Evaluate the gate on the stored policy file, once it is shown to act as `agent` does."""
        directory, target = self.experiment.output_directory, self.experiment.target
        *earlier, stage = self.progress.stages
        stem, deployed = f"policy_{len(earlier)}", self.deploy(self.agent)
        path = find_policy_file(directory, stem) or directory / f"{stem}.npz"
        policy = load_policy(path, get_simulator(self.experiment.config.env))
        if not matches_actor(policy, deployed):
            raise RunError(f"the actions of {path} differ from the trained actor's")
        if target:
            attempt = sum(bool(each.verdict and each.verdict.performance) for each in earlier)
            policy_file, training = (
                describe_policy_file(path.name, path),
                get_training_record(deployed, stage),
            )
            stage.verdict = evaluate_gate(policy, policy_file, target, training, attempt)

    def write_results(self) -> dict[str, Any]:
        """Write result.json and the report, and release the run directory."""
        self.progress.replay = None  # most of the checkpoint's size, and only training reads it
        self.save_checkpoint()
        result = write_results(self.experiment, self.progress)
        self.logger.close({name: result[name] for name in ("return", "verdict")})
        self.experiment.lock.release(force=True)
        return result

    def check_finite(self, values: Iterable[float] = ()) -> None:
        import torch

        has_finite_weights = torch.nn.utils.get_total_norm(self.agent.parameters(), 1).isfinite()
        if not (has_finite_weights and all(map(math.isfinite, values))):
            raise RunError(
                f"training diverged by update {self.progress.update_count}: a loss or a weight is "
                "NaN or infinite. Lower the learning rates, or rescale the rewards"
            )

    def log_metrics(self, values: dict[str, float]) -> None:
        self.check_finite(values.values())
        row = {"update": self.progress.update_count, "stage": len(self.progress.stages), **values}
        self.progress.metrics.append(row)
        self.logger.log_row(row)

    def save_checkpoint(self) -> None:
        import torch

        self.check_finite()  # never replace a valid checkpoint with a diverged one
        rng, device = {"cpu": torch.get_rng_state()}, next(self.agent.parameters()).device
        if device.type == "cuda":
            rng["cuda"] = torch.cuda.get_rng_state(device)
        if self.online:
            self.progress.online = self.online.get_state()
        checkpoint = Checkpoint(
            algorithm=self.algorithm,
            config=asdict(self.experiment.config),
            agent=self.agent.state_dict(),
            progress=self.progress,
            rng=rng,
            baseline={"return": self.experiment.nominal_return},
            has_behavior=bool(find_policy_file(self.experiment.output_directory, "behavior")),
        )
        save_checkpoint(checkpoint, self.experiment.output_directory)
        self.checkpoint_time = time.monotonic()


def start_run(
    experiment: Experiment,
    algorithm: str,
    agent: "torch.nn.Module",
    deploy: Callable[[Any], Deployable],
) -> Run:
    """Restore `agent` and torch's generators from the run directory's checkpoint, if it has one."""
    import torch

    directory, progress = experiment.output_directory, Progress()
    has_outdated_verdict = False
    if (directory / "checkpoint.pt").exists():
        checkpoint, device = load_checkpoint(directory), next(agent.parameters()).device
        try:
            agent.load_state_dict(checkpoint.agent)
        except RuntimeError as error:
            message = f"the checkpoint in out {directory} does not match this script's Agent"
            raise InputError(f"{message}; choose another --out. {str(error)[:300]}") from None
        progress, has_outdated_verdict = checkpoint.progress, checkpoint.format == 1
        is_same_plan = all(
            stage.level < len(experiment.curriculum.levels) for stage in progress.stages
        )
        require(
            is_same_plan, f"out {directory} was steered through other levels; choose another --out"
        )
        for name, value in (progress.replay or {}).items():
            if progress.replay and isinstance(value, torch.Tensor):
                progress.replay[name] = value.to(device)
        if progress.replay_weights is not None:
            progress.replay_weights = progress.replay_weights.to(device)
        torch.set_rng_state(checkpoint.rng["cpu"])
        if device.type == "cuda" and "cuda" in checkpoint.rng:
            torch.cuda.set_rng_state(checkpoint.rng["cuda"], device)
        print(f"Resuming {directory} after {progress.update_count} updates.")
    logger = open_metrics(experiment.config, directory, progress.metrics)
    run = Run(experiment, algorithm, agent, deploy, progress, logger)
    if has_outdated_verdict and progress.stages and not progress.step:
        run.judge_last_stage()  # version 1 stored the verdicts of a weaker gate
    run.save_checkpoint()
    return run
