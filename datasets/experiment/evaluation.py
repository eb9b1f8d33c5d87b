"""Measure a stage: its return, its threshold and its detection of the next level."""

import numpy as np

from uarl.datasets.experiment.actor import Deployable, compute_critic_fingerprint
from uarl.datasets.experiment.preparation import Experiment
from uarl.datasets.experiment.progress import OnlineSummary, StageResult
from uarl.datasets.experiment.stage_data import Stream
from uarl.datasets.gate.checks import TrainingRecord
from uarl.datasets.simulation.distribution import ParameterDistribution, ScenarioDistribution
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.rollout import run_episodes


def evaluate_return(
    experiment: Experiment,
    policy: Policy,
    level: int,
    episode_count: int,
    scenarios: ScenarioDistribution | None = None,
) -> dict[str, float]:
    """The mean `return` in `scenarios` or the range of `level`, and any `normalized_score`."""
    config = experiment.config
    distribution = scenarios or experiment.curriculum.get_distribution(level)
    rollouts = run_episodes(
        config.env,
        policy,
        distribution if experiment.inputs.randomizes else ParameterDistribution({}),
        episode_count,
        [config.seed, int(Stream.EVALUATION)],
        config.simulation_threads,
    )
    metrics = {"return": float(rollouts.get_returns().mean())}
    if experiment.score_references:
        low, high, _ = experiment.score_references
        metrics["normalized_score"] = 100 * (metrics["return"] - low) / (high - low)
    return metrics


def get_training_record(deployed: Deployable, stage: StageResult) -> TrainingRecord:
    calibration_scores = stage.variance["calibration"]
    return TrainingRecord(
        stage.trained, deployed.score_episodes, calibration_scores, stage.threshold
    )


def evaluate_stage(
    experiment: Experiment,
    deployed: Deployable,
    policy: Policy,
    level: int,
    online: OnlineSummary | None,
) -> StageResult:
    """The result of a stage, without its verdict."""
    data = experiment.data
    calibration = data.get_calibration_dataset(level)
    scores = deployed.score_episodes(calibration)
    behavior_rollouts, scenarios = calibration, None
    if online and online.at_target and experiment.target:
        behavior_rollouts = experiment.target.behavior_rollouts or calibration
        scenarios = experiment.get_online_distribution(level)
    metrics = evaluate_return(experiment, policy, level, experiment.config.eval_episodes, scenarios)
    stage = StageResult(
        mean_return=metrics["return"],
        normalized_score=metrics.get("normalized_score"),
        level=level,
        trained=experiment.curriculum.get_trained_ranges(level),
        samples=sum(data.step_counts.values()),
        behavior_return=float(behavior_rollouts.get_returns().mean()),
        threshold=deployed.compute_threshold(scores),
        variance={"calibration": scores.tolist()},
        fingerprint=compute_critic_fingerprint(deployed),
        online=online,
    )
    if experiment.inputs.randomizes:
        in_range, shifted = map(deployed.score_episodes, data.get_detection_datasets(level))
        stage.variance |= {"inside": in_range.tolist(), "shifted": shifted.tolist()}
        stage.auroc = float(np.mean(np.sign(shifted[:, None] - in_range)) + 1) / 2
        stage.tpr, stage.fpr = (float(np.mean(x > stage.threshold)) for x in (shifted, in_range))
    if target := experiment.target:
        stage.variance["target"] = deployed.score_episodes(target.log).tolist()
    return stage
