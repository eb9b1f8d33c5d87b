import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uarl.datasets.identification.residual_model import estimate_sensor_noise
from uarl.datasets.identification.selection import SubsetProblem


@given(st.integers(0, 9999))
def test_selected_subset_is_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    matrix, truth = rng.normal(size=(60, 6)), rng.normal(0, 3, 6) * (rng.random(6) < 0.4)
    targets = matrix @ truth + rng.normal(size=60)
    problem = SubsetProblem(
        matrix.T @ matrix, matrix.T @ targets, np.full(6, 25.0), np.zeros(6, bool)
    )

    def compute_cost(subset):
        columns = matrix[:, list(subset)]
        return np.square(targets - columns @ np.linalg.lstsq(columns, targets)[0]).sum() + 25 * len(
            subset
        )

    subsets = [each for size in range(7) for each in itertools.combinations(range(6), size)]
    assert tuple(np.flatnonzero(problem.select_subset([], range(6)))) == min(
        subsets, key=compute_cost
    )


def test_excluded_and_non_negative_parameters_stay_zero():
    penalties, is_non_negative = np.array([1, 1, np.inf]), np.array([False, True, False])
    problem = SubsetProblem(np.eye(3), np.array([-5.0, -5, 5]), penalties, is_non_negative)
    assert [*problem.select_subset([0, 1, 2])] == [-5, 0, 0]


def test_sensor_noise_is_recovered_through_a_stiff_linear_system():
    rng, noise_std = np.random.default_rng(0), np.array([0.001, 0.05])
    jacobian = np.array([[1, 0.01], [-300, 0.9]]) * rng.uniform(0.5, 1, (3000, 1, 2))
    start, end = noise_std * rng.standard_normal((2, 3000, 2))
    residuals = end - (jacobian @ start[..., None])[..., 0]
    assert estimate_sensor_noise(jacobian, residuals, np.full(2, 1e-9)) == pytest.approx(
        noise_std, 0.2
    )
