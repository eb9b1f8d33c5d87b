"""Simulations that keep running while their policy is trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uarl.datasets.simulation.distribution import Scenario, ScenarioDistribution
from uarl.datasets.simulation.episode_group import EpisodeGroup
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.simulation.stepping import make_stepper
from uarl.datasets.storage.dataset import Dataset, concatenate_datasets


@dataclass(frozen=True)
class CollectorState:
    """A task's internal state cannot be saved in general, so its episodes are replayed instead."""

    episode_indices: np.ndarray  # of each simulation's current episode
    steps: np.ndarray
    observations: np.ndarray
    actions: np.ndarray


class Collector:
    """Each simulation starts a new episode, with a new scenario, as soon as its last one ends."""

    def __init__(
        self, env_id: str, distribution: ScenarioDistribution, count: int, seed: Sequence[int]
    ) -> None:
        simulator, stepper = get_simulator(env_id), make_stepper(env_id, 1)
        self.group = EpisodeGroup(simulator, stepper, count, simulator.horizon, is_shared=False)
        self.distribution, self.seed = distribution, list(seed)
        self.indices, self.episode_indices = np.arange(count), np.zeros(count, int)
        self._start_episodes(self.indices, np.random.default_rng(self.seed))

    def collect_transitions(self, policy: Policy, step_count: int, round_index: int) -> Dataset:
        """`step_count` steps of each simulation. An episode that continues shows a time-out."""
        group, rng = self.group, np.random.default_rng([*self.seed, 1, round_index])
        controller, first_steps = policy.start_episodes(len(self.indices), rng), group.steps.copy()
        parts = []
        for _ in range(step_count):
            actions = controller(group.get_observations(self.indices), self.indices)
            if len(done := self.indices[group.step(self.indices, actions, rng)]):
                parts.append(self._copy_transitions(done, first_steps))
                self.episode_indices[done] += 1
                self._start_episodes(done, rng)
                first_steps[done] = 0
        if len(running := self.indices[group.steps > 0]):
            parts.append(self._copy_transitions(running, first_steps))
        succeeded = [each for part in parts for each in part.metadata["succeeded"]]
        return concatenate_datasets(parts, succeeded=succeeded)

    def get_state(self) -> CollectorState:
        group, length = self.group, self.group.steps.max()
        arrays = group.steps, group.observations[:, : length + 1], group.actions[:, :length]
        return CollectorState(*(array.copy() for array in (self.episode_indices, *arrays)))

    def restore_state(self, state: CollectorState) -> None:
        group, rng = self.group, np.random.default_rng(0)  # its sensor noise is overwritten
        self.episode_indices = state.episode_indices.copy()
        self._start_episodes(self.indices, rng)
        for step in range(state.steps.max() + 1):
            group.observations[:, step] = state.observations[:, step]
            if len(running := self.indices[state.steps > step]):
                group.step(running, state.actions[running, step], rng)

    def _copy_transitions(self, indices: np.ndarray, first_steps: np.ndarray) -> Dataset:
        parts = [self.group.get_transitions(index, first_steps[index]) for index in indices]
        return concatenate_datasets(parts, succeeded=self.group.succeeded[indices].tolist())

    def _start_episodes(self, indices: np.ndarray, rng: np.random.Generator) -> None:
        scenarios: list[Scenario] = []
        seeds = []
        for index in indices:
            episode_rng = np.random.default_rng(
                [*self.seed, 2, int(index), int(self.episode_indices[index])]
            )
            scenarios.append(self.distribution.sample(episode_rng))
            seeds.append(int(episode_rng.integers(2**31)))
        self.group.reset(indices, scenarios, seeds, rng)
