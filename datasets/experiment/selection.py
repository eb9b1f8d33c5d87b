"""Select an online stage's best policy on validation episodes, and decide when the stage ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from uarl.datasets.experiment.progress import Validation

PLATEAU_VALIDATIONS = 4  # without a gain of MIN_GAIN; half as many on an easy target
MIN_GAIN = 0.02  # as a fraction of the return
SCREENING_FRACTION = 0.5  # of `episode_count`: a candidate's first look
FAILURE_RATE_MARGIN = 3  # the gate needs a rate this far under its limit to bound it there

# (step of the policy, episodes that it has had, new episodes) -> their returns and failures
Sampler = Callable[[int, int, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Criteria:
    episode_count: int
    max_failure_rate: float
    min_return: float
    easy_return: float  # a target is easy if the starting policy passes and earns this
    max_steps: int
    is_final: bool  # else the stage only widens the range, and ends at `max_steps`

    def is_passing(self, result: Validation) -> bool:
        is_stable = result.failure_rate <= self.max_failure_rate / FAILURE_RATE_MARGIN
        return is_stable and result.mean_return >= self.min_return

    def get_rank(self, result: Validation) -> tuple[bool, float, float]:
        """A policy that would pass the gate outranks any that would not."""
        penalty = abs(result.mean_return) * result.failure_rate
        return self.is_passing(result), result.mean_return - penalty, result.mean_return


@dataclass
class Selection:
    history: list[Validation] = field(default_factory=list)  # the starting policy's first
    best: Validation | None = None
    stop_reason: str | None = None

    def add_candidate(self, step: int, sample: Sampler, criteria: Criteria) -> bool:
        """Validate the policy of `step`, and return whether it is the best so far.

        It gets more episodes only while it leads, so a selection never rests on a short sample.
        """
        result, count = Validation(step, 0, 0.0, 0.0), criteria.episode_count
        for new_count in (max(round(SCREENING_FRACTION * count), 1), count, count):
            result = _pool_results(result, *sample(step, result.episodes, new_count))
            is_best = not self.best or criteria.get_rank(result) > criteria.get_rank(self.best)
            if not is_best or not criteria.is_passing(result) and result.episodes >= count:
                break
        if self.history and self.history[-1].step == step:  # the better of two starting policies
            self.history[-1] = result if is_best else self.history[-1]
        else:
            self.history.append(result)
        self.best = result if is_best else self.best
        if criteria.is_final and self._has_plateaued(criteria):
            self.stop_reason = "plateau"
        elif step >= criteria.max_steps:
            self.stop_reason = "budget" if criteria.is_final else "widening"
        return is_best

    def describe_latest(self) -> str:
        if not self.history:
            return ""
        latest = self.history[-1]
        return f"return {latest.mean_return:.0f}, falls {latest.failure_rate:.0%}"

    def _has_plateaued(self, criteria: Criteria) -> bool:
        start = self.history[0]
        is_easy = criteria.is_passing(start) and start.mean_return >= criteria.easy_return
        count = PLATEAU_VALIDATIONS // (2 if is_easy else 1)
        earlier = [each.mean_return for each in self.history[:-count] if criteria.is_passing(each)]
        if not earlier:
            return False
        recent = max(each.mean_return for each in self.history[-count:])
        return recent - max(earlier) < MIN_GAIN * abs(max(earlier))


def _pool_results(result: Validation, returns: np.ndarray, failures: np.ndarray) -> Validation:
    count = result.episodes + len(returns)
    return Validation(
        step=result.step,
        episodes=count,
        mean_return=float(result.mean_return * result.episodes + returns.sum()) / count,
        failure_rate=float(round(result.failure_rate * result.episodes) + failures.sum()) / count,
    )
