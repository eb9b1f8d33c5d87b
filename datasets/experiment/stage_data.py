"""The episodes that each stage trains on, and those that it holds out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.curriculum import Curriculum
from uarl.datasets.experiment.inputs import Inputs
from uarl.datasets.experiment.policy_files import find_policy_file
from uarl.datasets.simulation.distribution import ParameterDistribution, ScenarioDistribution
from uarl.datasets.simulation.policy import NoisyPolicy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import collect_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset, concatenate_datasets

EXPLORATION_STD = 0.1  # action noise when the learner collects


class Stream(IntEnum):
    """Each use has its own random stream, so that no episode is both trained on and held out."""

    TRAINING = 101
    REPULSIVE = 102
    LEARNER = 103
    STAND_IN = 104
    CALIBRATION = 105
    IN_RANGE = 106
    SHIFTED = 107
    EVALUATION = 108
    WINDOW = 109
    ONLINE = 110
    VALIDATION = 111


@dataclass
class StageData:
    """`levels` arguments list the curriculum level of every stage so far, the current one last."""

    config: TaskConfig
    inputs: Inputs
    curriculum: Curriculum
    output_directory: Path
    target_distribution: ScenarioDistribution | None = None  # what a retry collects from
    step_counts: dict[tuple[int, ...], int] = field(default_factory=dict)  # of this stage's data

    def get_first_dataset(self, level: int) -> Dataset:
        distribution = self.curriculum.get_distribution(level)
        return self.inputs.dataset or self._collect_stage_dataset(distribution, 0)

    def iterate_nominal_datasets(self, levels: Sequence[int]) -> Iterator[Dataset]:
        """Each stage's data, the newest last."""
        self.step_counts.clear()
        for stage, level in enumerate(levels):
            if not stage:
                data = self.get_first_dataset(level)
            elif level > levels[stage - 1]:
                data = self._collect_repulsive_dataset(levels[:stage])
            else:
                assert self.target_distribution is not None
                data = self._collect_stage_dataset(self.target_distribution, stage)
            if self.config.window and self.inputs.randomizes:
                # Every repulsive row is an initial step, so a third of the nominal rows must be.
                # They precede the newest dataset, in which Eq. 6 would rarely sample them.
                distribution = self.curriculum.get_distribution(level)
                windows = self._collect_windows(distribution, Stream.TRAINING, level)
                yield from [windows] * math.ceil(len(data) / len(windows) / 2)
            yield data

    def get_repulsive_dataset(self, levels: Sequence[int]) -> Dataset:
        if not self.config.window:
            return self._collect_repulsive_dataset(levels)
        distribution = self.curriculum.get_repulsive_distribution(levels[-1])
        return self._collect_windows(distribution, Stream.REPULSIVE, levels[-1])

    def get_calibration_dataset(self, level: int) -> Dataset:
        """Held-out episodes from the range of `level`, on which the threshold is set."""
        count = 2 * self.config.eval_episodes
        if not self.inputs.behavior:  # training episodes bias the threshold down, which is safe
            assert self.inputs.dataset is not None
            return self.inputs.dataset.sample_episodes(count)
        distribution = self.curriculum.get_distribution(level)
        return self.collect_behavior_episodes(distribution, count, Stream.CALIBRATION, level)

    def get_detection_datasets(self, level: int) -> tuple[Dataset, Dataset]:
        """Held-out episodes from the range of `level`, and from the next level."""
        count, in_range = self.config.eval_episodes, self.curriculum.get_distribution(level)
        shifted = self.curriculum.get_shifted_distribution(level)
        return (
            self.collect_behavior_episodes(in_range, count, Stream.IN_RANGE, level),
            self.collect_behavior_episodes(shifted, count, Stream.SHIFTED, level),
        )

    def collect_behavior_episodes(
        self,
        distribution: ScenarioDistribution,
        count: int,
        *stream: int,
        max_steps: int | None = None,
    ) -> Dataset:
        config, behavior = self.config, self.inputs.behavior
        assert behavior is not None
        seed, threads = [config.seed, *map(int, stream)], config.simulation_threads
        return collect_episodes(
            config.env, behavior, distribution, count, seed, threads, None, max_steps
        )

    def _collect_windows(self, distribution: ParameterDistribution, *stream: int) -> Dataset:
        """Many episodes truncated at `window` steps: the critics would overfit a small number."""
        episodes, window = self.config.episodes, self.config.window
        count = max(episodes, math.ceil(100 * episodes / (window or 1)))
        data = self.collect_behavior_episodes(
            distribution, count, Stream.WINDOW, *stream, max_steps=window
        )
        self.step_counts[Stream.WINDOW, *stream] = len(data)
        return data

    def _collect_stage_dataset(
        self, distribution: ScenarioDistribution, stage: int, stream: int = Stream.TRAINING
    ) -> Dataset:
        """After stage 0 the learner collects half. If it collected all, as in Algorithm 2, the
        critics could discriminate between the two policies instead of the two dynamics. An online
        learner has its own replay, so these datasets then hold the behaviour policy's alone."""
        config = self.config
        learner_count = config.episodes // 2 if stage and not config.online else 0
        behavior_count = config.episodes - learner_count
        data = self.collect_behavior_episodes(distribution, behavior_count, stream, stage)
        if learner_count:
            simulator = get_simulator(config.env)
            path = find_policy_file(self.output_directory, f"policy_{stage - 1}")
            learner = load_policy(
                path or self.output_directory / f"policy_{stage - 1}.npz", simulator
            )
            learner_data = collect_episodes(
                config.env,
                NoisyPolicy(learner, EXPLORATION_STD, simulator.low, simulator.high),
                distribution,
                learner_count,
                [config.seed, int(Stream.LEARNER), int(stream), stage],
                config.simulation_threads,
                self.output_directory / "data",
            )
            physics = data.metadata["physics"] + learner_data.metadata["physics"]
            data = concatenate_datasets([data, learner_data], physics=physics)
        self.step_counts[stream, stage] = len(data)
        return data

    def _collect_repulsive_dataset(self, levels: Sequence[int]) -> Dataset:
        """Episodes beyond the last of `levels`, as collected by the first stage at that level."""
        distribution = self.curriculum.get_repulsive_distribution(levels[-1])
        return self._collect_stage_dataset(distribution, levels.index(levels[-1]), Stream.REPULSIVE)
