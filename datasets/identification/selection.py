"""Best-subset selection in a linear model: the fewest parameters that explain a log."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SubsetProblem:
    """Minimize x' hessian x - 2 gradient' x, plus a penalty for each nonzero entry of x."""

    hessian: np.ndarray
    gradient: np.ndarray
    penalties: np.ndarray  # in units of chi-squared; infinity excludes a parameter
    is_non_negative: np.ndarray

    def solve_subset(self, subset: Iterable[int]) -> tuple[float, np.ndarray]:
        """The penalized cost and the solution with only `subset` free."""
        indices, solution = sorted(subset), np.zeros(len(self.gradient))
        solution[indices] = np.linalg.solve(
            self.hessian[np.ix_(indices, indices)], self.gradient[indices]
        )
        if (violations := self.is_non_negative & (solution < 0)).any():
            return self.solve_subset(set(indices) - set(np.flatnonzero(violations)))
        return self.penalties[indices].sum() - self.gradient @ solution, solution

    def compute_gains(self, subset: Iterable[int]) -> np.ndarray:
        """The decrease in chi-squared from adding each parameter to `subset`."""
        indices = sorted(subset)
        projection = np.linalg.solve(self.hessian[np.ix_(indices, indices)], self.hessian[indices])
        scores = self.gradient - self.gradient[indices] @ projection
        curvature = self.hessian.diagonal() - (self.hessian[indices] * projection).sum(0)
        gains = scores**2 / np.maximum(curvature, 1e-12 * self.hessian.diagonal())
        gains[indices] = 0
        return np.where(self.is_non_negative & (scores < 0), 0, gains)

    def select_subset(self, *starts: Iterable[int]) -> np.ndarray:
        """The best solution that additions, removals and exchanges reach from any of `starts`."""
        return min((self._search(set(start)) for start in starts), key=lambda result: result[0])[1]

    def _search(self, subset: set[int]) -> tuple[float, np.ndarray]:
        best = self.solve_subset(index for index in subset if self.penalties[index] < np.inf)
        while True:
            subset = set(np.flatnonzero(best[1]).tolist())
            smaller = [subset - {index} for index in subset]
            candidates = smaller + [self._extend(each) for each in (subset, *smaller)]
            result = min(map(self.solve_subset, candidates), key=lambda each: each[0])
            if not result[0] < best[0] - 1e-3 - 1e-12 * abs(best[0]):
                return best
            best = result

    def _extend(self, subset: set[int]) -> set[int]:
        net_gains = self.compute_gains(subset) - self.penalties
        return subset | {int(net_gains.argmax())} if net_gains.max() > 0 else subset
