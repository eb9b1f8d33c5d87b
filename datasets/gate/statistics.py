"""A sequential test of a policy's failure rate and mean return.

A policy at either limit passes with probability at most `error_rate`. Both bounds must hold to
pass, so each can use the whole of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc, betaincinv

ERROR_RATE = 0.05  # over all of a run's evaluations
LOOK_MULTIPLES = (1, 3, 8)  # of the fewest episodes that can pass
RETURN_LOOK_MULTIPLE = 24  # one more look, if only the return is still undecided
BET_FRACTIONS = np.array([0.2, 0.5, 0.8, 0.98])
SCREENING_EPISODES = 12  # a first look that can only fail

# (look, episode count) -> the return of each new episode, and whether it failed
Sampler = Callable[[int, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Limits:
    max_termination_rate: float
    min_return: float
    return_floor: float  # the bound on return assumes that no episode earns less


@dataclass(frozen=True)
class Performance:
    episodes: int
    termination_rate: float  # the fraction of episodes that fail
    termination_rate_bound: float  # upper
    max_termination_rate: float
    mean_return: float
    return_bound: float  # lower
    min_return: float
    confidence: float

    @property
    def is_stable(self) -> bool:
        return self.termination_rate_bound <= self.max_termination_rate

    @property
    def passed(self) -> bool:
        return self.is_stable and self.return_bound >= self.min_return


def get_error_rate(attempt: int | None) -> float:
    """A run's attempts 0, 1, 2... get a half, a quarter, an eighth... None is a single test."""
    return ERROR_RATE if attempt is None else ERROR_RATE / 2 ** (attempt + 1)


def compute_rate_bound(failure_count: int, episode_count: int, error_rate: float) -> float:
    """The exact (Clopper-Pearson) upper confidence bound."""
    if failure_count == episode_count:
        return 1.0
    return float(betaincinv(failure_count + 1, episode_count - failure_count, 1 - error_rate))


def compute_return_bound(returns: np.ndarray, floor: float, error_rate: float) -> float:
    """A lower confidence bound on the mean, for any distribution above `floor`, at any sample size.

    If the mean is m, then the product of 1 + f (x - m) / (m - floor) is a non-negative martingale
    for each f in [0, 1]. By Ville's inequality their average rarely reaches 1 / `error_rate`.
    """
    low, high = floor, max(float(returns.mean()), floor)
    for _ in range(30):
        mean = (low + high) / 2
        factors = 1 + BET_FRACTIONS[:, None] * (returns - mean) / max(mean - floor, 1e-300)
        log_wealth = np.logaddexp.reduce(np.log(factors.clip(1e-300, 1e300)).sum(1)) - math.log(
            len(factors)
        )
        low, high = (mean, high) if log_wealth >= -math.log(error_rate) else (low, mean)
    return min(low, float(returns.mean()))


def measure_performance(sample: Sampler, limits: Limits, error_rate: float) -> Performance:
    max_rate, look_error_rate = limits.max_termination_rate, error_rate / len(LOOK_MULTIPLES)
    min_count = max(math.ceil(math.log(look_error_rate) / math.log1p(-max_rate)), 30)
    returns, failure_count = np.empty(0), 0
    counts = [min_count * multiple for multiple in (*LOOK_MULTIPLES, RETURN_LOOK_MULTIPLE)]
    for look, count in enumerate([SCREENING_EPISODES, *counts]):
        new_returns, failures = sample(look, count - len(returns))
        returns, failure_count = np.r_[returns, new_returns], failure_count + int(failures.sum())
        performance = Performance(
            episodes=count,
            termination_rate=failure_count / count,
            termination_rate_bound=compute_rate_bound(failure_count, count, look_error_rate),
            max_termination_rate=max_rate,
            mean_return=float(returns.mean()),
            return_bound=compute_return_bound(returns, limits.return_floor, error_rate),
            min_return=limits.min_return,
            confidence=1 - error_rate,
        )
        # Stopping early for futility cannot raise the rate of false passes.
        is_unstable = bdtrc(failure_count - 1, count, max_rate / 2) < 0.01
        margin, error = returns.mean() - limits.min_return, returns.std(ddof=1) / count**0.5
        if is_unstable or margin < -2.5 * error or (look and performance.passed):
            break
        # The failure rate has used its whole error rate, so it cannot pass at a later look.
        if look == len(LOOK_MULTIPLES) and not (performance.is_stable and margin > 1.5 * error):
            break
    return performance
