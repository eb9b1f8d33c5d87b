"""Checks of the log itself: that there is enough of it, and that the model accounts for it."""

import numpy as np
from scipy.special import bdtrc

from uarl.datasets.gate.target import BEHAVIOR_EPISODES, GateStream, Target
from uarl.datasets.gate.verdict import Check
from uarl.datasets.simulation.log_replay import replay_termination
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.storage.dataset import Dataset

MIN_TRANSITIONS = 100  # or the task's time limit, if that is longer
MAX_REWARD_ERROR = 0.1  # relative, beyond three standard errors


def get_required_transitions(simulator: Simulator) -> int:
    return max(simulator.horizon, MIN_TRANSITIONS)


def check_data_size(target: Target) -> Check:
    log, simulator = target.log, target.simulator
    distinct_count = len(np.unique(log.observations[:200_000], axis=0))
    required, period = get_required_transitions(simulator), simulator.control_period
    if distinct_count < required:
        return Check(
            False, f"the target has {distinct_count} distinct transitions; log at least {required}"
        )
    is_continued = (log.next_observations[:-1] == log.observations[1:]).all(1)
    is_break = (log.terminals | log.timeouts)[:-1] & ~is_continued
    longest = int(np.diff(np.flatnonzero(is_break), prepend=-1, append=len(log) - 1).max())

    def format_steps(count: int) -> str:
        return f"{count} steps" + (f" ({count * period:.3g} s)" if simulator.space else "")

    detail = f"{distinct_count} distinct transitions; the verdict covers "
    if longest >= simulator.horizon:
        return Check(True, f"{detail}episodes of {format_steps(simulator.horizon)}")
    return Check(
        True,
        f"{detail}only what occurs within {format_steps(longest)}, the longest recording, and "
        f"assumes the same conditions for the task's {format_steps(simulator.horizon)}",
    )


def match_controller(log: Dataset, policy: Policy) -> Policy | None:
    """`policy`, with or without its sampling noise, if that reproduces the logged actions."""
    episodes = [rows[:300] for rows in log.get_episode_rows()[:4]]
    logged = log.actions[np.concatenate(episodes)]

    def compute_actions(variant: Policy) -> np.ndarray:
        controller = variant.start_episodes(len(episodes), np.random.default_rng(0))
        steps = [(row, np.array([index])) for index, rows in enumerate(episodes) for row in rows]
        return np.concatenate([controller(log.observations[[row]], index) for row, index in steps])

    deterministic = policy.make_deterministic()
    means = compute_actions(deterministic)
    error, sampling_error, spread = (
        np.median(np.abs(difference).mean(1))
        for difference in (logged - means, compute_actions(policy) - means, logged - logged.mean(0))
    )
    if 0.75 * sampling_error < error < min(1.35 * sampling_error, 0.8 * spread):
        return policy
    return deterministic if error <= 0.05 * spread else None


def check_consistency(target: Target, policy: Policy) -> Check:
    identification, log = target.identification, target.log
    if not identification.has_run:
        return Check(None, "the physics was not identified")
    if not identification.scenarios or identification.initial_states.problem:
        return Check(False, str(identification.problem or identification.initial_states.problem))
    # A correction is valid only in the logged states, so only for the policy that visited them.
    has_failures = log.terminals.any() and target.settings.termination == "failure"
    if identification.problem and (has_failures or not match_controller(log, policy)):
        advice = "To be judged despite it, this policy must record a log with no failure"
        return Check(False, f"{identification.problem}. {advice}")
    if held_out := identification.held_out:  # the task's own rule has set the log's terminals
        failure_count = int(log.get_failure_mask().sum()) if has_failures else 0
        detail = (
            f"the model predicts held-out positions to {held_out.identified_rmse:.2g} after "
            f"{held_out.seconds:.2g} s, in which they move by {held_out.motion_rms:.2g}"
        )
    else:
        physics, rows = identification.get_changed_physics(), np.flatnonzero(log.terminals)
        outcomes = [replay_termination(target.simulator, log, row, physics) for row in rows[:1000]]
        if None in outcomes:
            return Check(
                False,
                f"{outcomes.count(None)} of {len(outcomes)} logged terminations do not meet the "
                f"task's rule, the first in row {rows[outcomes.index(None)]}. If they are "
                "failures, add their cause to the task's termination rule; otherwise flag them as "
                "`timeouts`",
            )
        failure_count = len(rows) - outcomes.count("success")
        correction = " with a correction fitted to its residuals" * bool(identification.problem)
        detail = f"the model{correction} reproduces the log and its {len(outcomes)} terminations"
    candidates = {"the behaviour policy": target.behavior, "this policy": policy}
    for name, candidate in candidates.items():
        if candidate and (controller := match_controller(log, candidate)):
            rollouts = target.behavior_rollouts if controller is target.behavior else None
            rollouts = rollouts or target.simulate(
                controller, BEHAVIOR_EPISODES, GateStream.CONTROLLER
            )
            if problem := _compare_outcomes(target, rollouts, failure_count):
                return Check(
                    False, f"{name} recorded the log, and {problem}: the model omits something"
                )
            return Check(True, f"{detail}; {name}, which recorded it, does alike in simulation")
    return Check(True, f"{detail}; its controller is unknown, so its return was not compared")


def _compare_outcomes(target: Target, rollouts: Dataset, failure_count: int) -> str | None:
    """Compare the log with its controller's simulated episodes, which must not look safer."""
    log, simulated_count = target.log, int(target.get_failures(rollouts).sum())
    lengths = np.diff(log.get_episode_start_indices(), append=len(log))
    exposure = len(log) / (len(log) + len(rollouts))
    if target.settings.termination == "success":  # a failure is a time-out at the full length
        is_timeout = log.timeouts[log.terminals | log.timeouts]
        failure_count = int(np.sum(is_timeout & (lengths >= target.simulator.horizon)))
        exposure = len(lengths) / (len(lengths) + rollouts.episode_count)
    # With equal rates, the log's part of all failures is binomial in its part of the exposure.
    if failure_count and bdtrc(failure_count - 1, failure_count + simulated_count, exposure) < 0.07:
        return (
            f"it fails {failure_count} times in {len(log)} logged steps but {simulated_count} "
            f"times in {len(rollouts)} simulated ones"
        )
    if failure_count or simulated_count or target.settings.termination == "success":
        return None  # failures dominate the return
    starts_at_reset = target.identification.initial_states.episode_count == len(lengths)
    rollouts = rollouts.truncate_episodes(int(lengths.max()) if starts_at_reset else None)
    means = np.array([rollouts.rewards[rows].mean() for rows in rollouts.get_episode_rows()])
    rewards = target.logged_rewards
    error = np.sqrt(
        means.var() * (1 / len(means) + 1 / len(lengths)) + rewards.var() / len(rewards)
    )
    is_comparable = starts_at_reset and lengths.max() <= target.simulator.horizon
    tolerance = MAX_REWARD_ERROR * (1 if is_comparable else 3) * np.abs(rewards).mean() + 3 * error
    if abs(means.mean() - rewards.mean()) > tolerance:
        return (
            f"it earns {rewards.mean():.3g} a step in the log but {means.mean():.3g} in simulation"
        )
    return None
