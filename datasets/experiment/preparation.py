"""Everything that precedes training: inputs, run directory, target, curriculum, normalization."""

import math
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from filelock import BaseFileLock

from uarl.datasets.experiment.code_versions import compute_code_version
from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.curriculum import Curriculum, get_hull
from uarl.datasets.experiment.inputs import Inputs, load_inputs
from uarl.datasets.experiment.run_directory import claim_run_directory
from uarl.datasets.experiment.stage_data import StageData, Stream
from uarl.datasets.gate.consistency import get_required_transitions
from uarl.datasets.gate.target import Target
from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.identification.target_log import TargetLog
from uarl.datasets.simulation.distribution import (
    ParameterDistribution,
    ScenarioDistribution,
    format_ranges,
)
from uarl.datasets.simulation.log_replay import apply_recorded_options
from uarl.datasets.simulation.recipes import get_score_references
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import require

STAND_IN_EPISODES = 10


@dataclass(frozen=True)
class Experiment:
    config: TaskConfig
    inputs: Inputs
    output_directory: Path
    lock: BaseFileLock
    code_version: dict[str, str]
    curriculum: Curriculum
    data: StageData
    target: Target | None
    nominal_return: float  # the mean return of D_0
    reward_scale: float  # the mean absolute reward of the first stage's data
    reward_multiplier: float  # of the rewards that are trained on
    score_references: tuple[float, float, str] | None
    normalization: dict[str, np.ndarray]  # observation `mean` and `std`; action `low` and `high`

    def has_model_mismatch(self) -> bool:
        """True if no parameter values explain the target, so that training cannot reach it."""
        identification = self.target and self.target.identification
        is_unexplained = identification and identification.has_run and identification.problem
        return bool(is_unexplained) and self.config.gate == "full"

    def is_at_target(self, level: int) -> bool:
        """Whether an online stage at `level` trains in the identified system."""
        if not (self.target and self.config.gate == "full"):
            return False
        trained = self.curriculum.get_trained_ranges(level)
        return not self.target.identification.get_coverage_violations(trained)

    def get_online_distribution(self, level: int) -> ScenarioDistribution:
        scenarios = self.target and self.target.identification.scenarios
        is_at_target = self.is_at_target(level)
        return scenarios if scenarios and is_at_target else self.curriculum.get_distribution(level)


def prepare_experiment(config: TaskConfig) -> Experiment:
    require(not config.seeds, "train takes one seed: call generate.train_seeds(train, config)")
    config.env = apply_recorded_options(config.env, config.target, config.dataset)
    code_version, inputs = compute_code_version(type(config)), load_inputs(config)
    output_directory, lock = claim_run_directory(config, inputs.compute_digest())
    if inputs.behavior:
        inputs.behavior.store(output_directory / "behavior")
    curriculum = _build_curriculum(config, inputs)
    data = StageData(config, inputs, curriculum, output_directory)

    steers = config.steer and config.gate == "full" and inputs.randomizes
    # With no ladder or dataset, stage 0 trains on the whole steered range, unless an online run has
    # several levels to widen by. The nominal return still comes from nominal physics,
    # where the behaviour policy is known to work.
    starts_at_last_level = steers and not (config.ladder or inputs.dataset)
    nominal = data.get_calibration_dataset(0) if starts_at_last_level else data.get_first_dataset(0)
    nominal_return = float(nominal.get_returns().mean())
    score_references = get_score_references(config.env, nominal)

    target = _prepare_target(config, inputs, data, nominal_return)
    if target:
        bounds = ParameterDistribution(target.identification.get_bounds())
        data.target_distribution = (config.online and target.identification.scenarios) or bounds
        if steers and (message := curriculum.steer(target.identification)):
            print(message)
    if starts_at_last_level:
        widens_by_stages = config.online and len(curriculum.levels) > 2
        curriculum.first_level = 0 if widens_by_stages else len(curriculum.levels) - 1
        nominal = data.get_first_dataset(curriculum.first_level)
    return Experiment(
        config,
        inputs,
        output_directory,
        lock,
        code_version,
        curriculum,
        data,
        target,
        nominal_return,
        float(np.abs(nominal.rewards).mean()),
        _compute_reward_multiplier(config, nominal),
        score_references,
        _compute_normalization(config, nominal),
    )


def _prepare_target(
    config: TaskConfig, inputs: Inputs, data: StageData, nominal_return: float
) -> Target | None:
    log = inputs.target_log
    if config.stand_in and not log:
        physics = format_ranges(config.stand_in)
        print(f"No target file was given, so a stand-in is simulated at {physics}.")
        distribution = ParameterDistribution(config.stand_in)
        episodes = data.collect_behavior_episodes(distribution, STAND_IN_EPISODES, Stream.STAND_IN)
        if (ratio := get_required_transitions(get_simulator(config.env)) / len(episodes)) > 1:
            count = math.ceil(1.5 * ratio * STAND_IN_EPISODES)  # its episodes end early
            episodes = data.collect_behavior_episodes(distribution, count, Stream.STAND_IN)
        log = TargetLog(episodes)
    if not log:
        return None
    identification = log.identify(config.env, config.simulation_threads)
    print(f"Target: {identification}", flush=True)
    settings = config.get_gate_settings()
    return Target(
        config.env, log.transitions, identification, settings, nominal_return, inputs.behavior
    )


def _build_curriculum(config: TaskConfig, inputs: Inputs) -> Curriculum:
    """The config's ladder. With a user's dataset, level 0 is that dataset's identified physics."""
    simulator, ladder = get_simulator(config.env), config.get_ladder_levels()
    nominal, is_first_range_known = simulator.get_nominal_ranges(*config.ladder), True
    first = nominal | (ladder[0] if ladder and not inputs.is_recipe else {})
    if inputs.dataset and not inputs.is_recipe:
        sample = inputs.dataset.sample_episodes(10)
        identification = identify_physics(config.env, sample, config.simulation_threads)
        is_first_range_known = not identification.problem
        for name, estimate in identification.estimates.items() if is_first_range_known else ():
            low, high = first.setdefault(name, [estimate.parameter.nominal] * 2)
            if not estimate.bounds[0] <= low <= high <= estimate.bounds[1]:
                first[name] = estimate.range
        for name in first.keys() - identification.estimates.keys() - {"noise"}:
            first[name] = nominal[
                name
            ]  # the dataset shows no change in it, whatever the ladder says
    levels = list(accumulate(ladder[1:], get_hull, initial=first))
    return Curriculum(levels, simulator.parameters, is_first_range_known)


def _compute_reward_multiplier(config: TaskConfig, dataset: Dataset) -> float:
    if not config.normalize_reward:
        return 1.0
    spread = float(np.ptp(dataset.get_returns()))
    require(spread > 0, "normalize_reward needs a dataset whose episodes differ in return")
    return get_simulator(config.env).horizon / spread


def _compute_normalization(config: TaskConfig, dataset: Dataset) -> dict[str, np.ndarray]:
    """Observation statistics and action bounds. Unbounded actions take the data's own range."""
    observations = dataset.observations[:: 1 + len(dataset) // 1_000_000]
    low, high = get_simulator(config.env).low, get_simulator(config.env).high
    low = np.where(np.isfinite(low), low, dataset.actions.min(0))
    high = np.where(np.isfinite(high), high, dataset.actions.max(0))
    mean, std = observations.mean(0, np.float64), observations.std(0, np.float64) + 1e-3
    if not config.normalize:
        mean, std = np.zeros_like(mean), np.ones_like(std)
    arrays = {"mean": mean, "std": std, "low": low, "high": np.maximum(high, low + 1e-3)}
    return {name: array.astype(np.float32) for name, array in arrays.items()}
