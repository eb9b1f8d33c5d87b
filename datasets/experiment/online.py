"""The simulation that runs beside an online stage: collection, validation and their saved state."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from uarl.datasets.experiment.actor import Deployable, extract_policy
from uarl.datasets.experiment.preparation import Experiment
from uarl.datasets.experiment.progress import OnlineSummary, Progress, Validation
from uarl.datasets.experiment.selection import Criteria, Selection
from uarl.datasets.experiment.stage_data import Stream
from uarl.datasets.gate.checks import get_limits
from uarl.datasets.gate.target import get_failures
from uarl.datasets.simulation.collector import Collector, CollectorState
from uarl.datasets.simulation.policy import NoisyPolicy, Policy
from uarl.datasets.simulation.rollout import THREAD_POOLS, run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset

EASY_SHORTFALL = 0.15  # of the nominal return
ROUND_STEPS = 32  # of each simulation, between two exchanges of the policy


class OnlineStage(ExitStack):
    """A round's transitions are delivered one round after its policy was taken, so that the result
    is the same whether or not another core collects them."""

    def __init__(self, experiment: Experiment, progress: Progress, level: int) -> None:
        super().__init__()
        self.experiment, self.config = experiment, experiment.config
        self.stage_index, self.at_target = len(progress.stages), experiment.is_at_target(level)
        self.distribution = experiment.get_online_distribution(level)
        self.criteria = self._get_criteria(progress, level)
        self.max_steps = self.criteria.max_steps
        count = self.config.simulation_count
        self.round_updates = math.ceil(count * ROUND_STEPS / self.config.samples_per_update)
        seed = [self.config.seed, int(Stream.ONLINE), self.stage_index]
        self.collector = Collector(self.config.env, self.distribution, count, seed)
        self.step, self.selection = 0, Selection()
        self.pending: Future[Dataset | None] = _make_completed_future(None)
        if progress.online:
            self._restore_state(progress.online)

    def __enter__(self) -> "OnlineStage":
        self.enter_context(THREAD_POOLS.limit(limits=1, user_api="blas"))
        self.executor = self.enter_context(ThreadPoolExecutor(1))
        return self

    def exchange_policy(self, get_policy: Callable[[], tuple[Deployable, float]]) -> Dataset | None:
        """At the start of a round, begin collecting it, and return the previous round."""
        round_index, offset = divmod(self.step, self.round_updates)
        if offset:
            return None
        transitions, simulator = self.pending.result(), get_simulator(self.config.env)
        deployed, noise_std = get_policy()
        policy = NoisyPolicy(extract_policy(deployed), noise_std, simulator.low, simulator.high)
        collect = self.collector.collect_transitions
        self.pending = self.executor.submit(collect, policy, ROUND_STEPS, round_index)
        if self.config.simulation_threads == 1:
            self.pending.result()
        return transitions

    def wait_for_round(self) -> None:
        self.pending.result()  # a user's task may not be safe to use on two threads

    def validate(self, policy: Policy, step: int) -> bool:
        config = self.config
        self.wait_for_round()

        def sample_outcomes(step: int, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
            seed = [config.seed, int(Stream.VALIDATION), self.stage_index, step, first]
            threads = config.simulation_threads
            rollouts = run_episodes(config.env, policy, self.distribution, count, seed, threads)
            return rollouts.get_returns(), get_failures(rollouts, config.termination)

        return self.selection.add_candidate(step, sample_outcomes, self.criteria)

    def summarize(self) -> OnlineSummary:
        selection = self.selection
        assert selection.stop_reason and selection.best
        samples = (
            math.ceil(self.step / self.round_updates) * self.config.simulation_count * ROUND_STEPS
        )
        start, reason = selection.history[0], selection.stop_reason
        return OnlineSummary(self.step, samples, reason, self.at_target, start, selection.best)

    def get_state(self) -> dict[str, Any]:
        """Tensors and built-in types only, which `torch.load` reads with `weights_only`."""
        import torch

        pending = self.pending.result()
        arrays = {"collector": vars(self.collector.get_state())}
        arrays["pending"] = pending.get_arrays() if pending else {}
        state = {key: {k: torch.from_numpy(v) for k, v in arrays[key].items()} for key in arrays}
        metadata = pending.metadata if pending else {}
        return state | {"metadata": metadata, "step": self.step, **asdict(self.selection)}

    def _restore_state(self, state: dict[str, Any]) -> None:
        collector, pending = (
            {name: tensor.numpy() for name, tensor in state[key].items()}
            for key in ("collector", "pending")
        )
        self.collector.restore_state(CollectorState(**collector))
        if pending:
            self.pending = _make_completed_future(Dataset(**pending, metadata=state["metadata"]))
        history = [Validation(**each) for each in state["history"]]
        best = state["best"] and Validation(**state["best"])
        self.step, self.selection = state["step"], Selection(history, best, state["stop_reason"])

    def _get_criteria(self, progress: Progress, level: int) -> Criteria:
        config, target = self.config, self.experiment.target
        is_final = self.at_target or level + 1 == len(self.experiment.curriculum.levels)
        spent = sum(stage.online.updates for stage in progress.stages if stage.online)
        remaining = (config.online_steps or 0) - spent if is_final else 0
        nominal_return = self.experiment.nominal_return
        intervals = max(remaining // config.finetune_steps, 1)
        return Criteria(
            episode_count=config.eval_episodes,
            max_failure_rate=config.max_termination_rate,
            min_return=get_limits(target).min_return if target and self.at_target else -math.inf,
            easy_return=nominal_return - EASY_SHORTFALL * abs(nominal_return),
            max_steps=intervals * config.finetune_steps,
            is_final=is_final,
        )


def _make_completed_future(result: Dataset | None) -> Future[Dataset | None]:
    future: Future[Dataset | None] = Future()
    future.set_result(result)
    return future
