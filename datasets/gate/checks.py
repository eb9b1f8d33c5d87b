"""Evaluate the gate: `deploy` needs every check that applies to pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import comb

from uarl.datasets.gate.consistency import check_consistency, check_data_size, match_controller
from uarl.datasets.gate.statistics import Limits, Performance, get_error_rate, measure_performance
from uarl.datasets.gate.target import GateStream, Target
from uarl.datasets.gate.verdict import Check, PolicyFile, Verdict
from uarl.datasets.identification.logged_scenarios import LoggedScenarios
from uarl.datasets.simulation.distribution import Ranges, ScenarioDistribution
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.storage.dataset import Dataset

SCORED_EPISODES = 10  # of the behaviour policy, where the log cannot be scored itself
MIN_SCORED_EPISODES = 5


@dataclass(frozen=True)
class TrainingRecord:
    """What the gate knows of a policy that UARL trained."""

    trained: Ranges | None
    score_episodes: Callable[[Dataset], np.ndarray]  # the critics' variance on each episode
    calibration_scores: list[float]
    threshold: float


def evaluate_gate(
    policy: Policy,
    policy_file: PolicyFile,
    target: Target,
    training: TrainingRecord | None = None,
    attempt: int | None = None,
) -> Verdict:
    """`policy` is judged without its sampling noise.

    In a training run, `attempt` counts the earlier stages whose performance was measured.
    """
    checks = {"enough data": check_data_size(target)}
    if training:
        scores, threshold = training.score_episodes(target.log), training.threshold
        if not np.isfinite([*scores, *training.calibration_scores]).all():
            checks = {"finite": Check(False, "a critic variance is NaN or infinite")}
            return Verdict(checks, policy_file)
        if target.settings.gate == "variance":  # Algorithm 2, line 8
            detail = f"mean variance {scores.mean():.3g}, threshold {threshold:.3g}"
            checks["familiar"] = Check(bool(scores.mean() <= threshold), detail)
            return Verdict(checks, policy_file)

    checks["consistent"] = check_consistency(target, policy)
    checks["familiar"] = checks["covered"] = Check(None, "it applies only to a UARL run")
    if training:
        checks["familiar"] = _check_familiarity(target, training)
        violations = target.identification.get_coverage_violations(training.trained)
        detail = "; ".join(violations) or "the target lies in the trained range"
        checks["covered"] = Check(not violations, detail)
    performance = None
    if attempt is not None and checks["covered"].passed is False:
        checks["competent"] = Check(None, "this stage does not cover the target")
    elif target.identification.problem and checks["consistent"].passed is False:
        checks["competent"] = Check(False, "not tested: the target's physics is unknown")
    else:
        checks["competent"], performance = check_performance(
            policy.make_deterministic(), target, attempt
        )
    behavior = None
    if rollouts := target.behavior_rollouts:
        behavior = {"return": float(rollouts.get_returns().mean())}
        behavior["termination_rate"] = float(target.get_failures(rollouts).mean())
    return Verdict(checks, policy_file, performance, behavior)


def _check_familiarity(target: Target, training: TrainingRecord) -> Check:
    """The critics react to a change of controller, so they only read the behaviour policy."""
    if not (target.behavior and (rollouts := target.behavior_rollouts)):
        return Check(None, "it needs the behaviour policy and an identified model")
    log, identification = target.log, target.identification
    is_comparable = (
        identification.initial_states.episode_count == log.episode_count >= MIN_SCORED_EPISODES
    )
    if is_comparable and match_controller(log, target.behavior) is target.behavior:
        return check_in_distribution(training.score_episodes(log), training, "target episodes")
    scores = training.score_episodes(rollouts.sample_episodes(SCORED_EPISODES))
    return check_in_distribution(scores, training, "behaviour episodes in the identified model")


def check_in_distribution(scores: np.ndarray, training: TrainingRecord, source: str) -> Check:
    """Under exchangeability, the count of `scores` above the threshold is beta-binomial."""
    flagged_count, count = int(np.sum(scores > training.threshold)), len(scores)
    rank = sum(score >= training.threshold for score in training.calibration_scores)
    below, counts = len(training.calibration_scores) - rank, np.arange(count + 1)
    orderings = comb(counts + rank - 1, counts) * comb(count - counts + below, below)
    passed = bool(orderings[flagged_count:].sum() / orderings.sum() > 0.02)
    return Check(passed, f"the critics flag {flagged_count} of {count} {source}")


def get_limits(target: Target) -> Limits:
    idle, gain = target.idle_return, target.reference_return - target.idle_return
    settings = target.settings
    return Limits(
        settings.max_termination_rate, idle + settings.competence * gain, min(idle, 0) - 0.1 * gain
    )


def check_performance(
    policy: Policy, target: Target, attempt: int | None = None
) -> tuple[Check, Performance | None]:
    scenarios = target.identification.scenarios
    if not scenarios:
        return Check(False, f"not tested: {target.identification.problem}"), None
    idle, reference = target.idle_return, target.reference_return
    if not reference - idle > 0.1 * abs(reference):
        message = (
            f"the reference return {reference:.4g} must exceed the idle return {idle:.4g} by 10%"
        )
        return Check(False, f"{message}: set --reference_return"), None

    def measure_in(distribution: ScenarioDistribution) -> Performance:
        def sample_outcomes(look: int, count: int) -> tuple[np.ndarray, np.ndarray]:
            stream = GateStream.PERFORMANCE, 0 if attempt is None else attempt + 1, look
            rollouts = target.simulate(policy, count, *stream, scenarios=distribution)
            return rollouts.get_returns(), target.get_failures(rollouts)

        return measure_performance(sample_outcomes, get_limits(target), get_error_rate(attempt))

    result, model = measure_in(scenarios), "the identified model"
    if isinstance(scenarios, LoggedScenarios) and scenarios.correction and result.passed:
        uncorrected = measure_in(replace(scenarios, correction=None))
        result = min(result, uncorrected, key=lambda each: (each.passed, each.return_bound))
        model = "the worse of the models with and without the correction"
    verb = "times out" if target.settings.termination == "success" else "falls"
    detail = (
        f"in {result.episodes} episodes of {model} the policy {verb} in "
        f"{result.termination_rate:.0%} (upper bound {result.termination_rate_bound:.1%}, limit "
        f"{result.max_termination_rate:.1%}) and earns {result.mean_return:.4g} (lower bound "
        f"{result.return_bound:.4g}, limit {result.min_return:.4g}; reference {reference:.4g})"
    )
    return Check(result.passed, detail), result
