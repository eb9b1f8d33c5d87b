"""A regression of the residuals on observation and action, for a log that no parameters explain."""

from dataclasses import dataclass

import numpy as np

from uarl.datasets.identification.fitting import Fit
from uarl.datasets.storage.dataset import Dataset

FEATURE_COUNT = 300
MAX_CORRECTION = 0.15  # as a fraction of a step's spread, in any column at the 90th percentile
MIN_EXPLAINED_VARIANCE = 0.4  # of held-out residuals, in a log without sensor noise


@dataclass(frozen=True)
class Correction:
    """Ridge regression on random ReLU features. It is valid only near the logged rows."""

    mean: np.ndarray
    std: np.ndarray
    projection: np.ndarray
    coefficients: np.ndarray

    def __call__(
        self, observations: np.ndarray, actions: np.ndarray, previous_actions: np.ndarray
    ) -> np.ndarray:
        """The offsets to add to the next state."""
        inputs = (np.hstack([observations, actions, previous_actions]) - self.mean) / self.std
        return _expand_features(inputs, self.projection) @ self.coefficients


def fit_correction(fit: Fit, log: Dataset) -> tuple[Correction, np.ndarray] | None:
    """The correction, and each row's held-out residual after it.

    None if the model error is too large, or the regression does not predict it.
    """
    inputs = _get_inputs(log)
    mean, std = inputs.mean(0), inputs.std(0) + 1e-6
    inputs, rng = (inputs - mean) / std, np.random.default_rng(0)
    projection = rng.normal(0, inputs.shape[1] ** -0.5, (inputs.shape[1] + 1, FEATURE_COUNT))
    features, residuals = _expand_features(inputs, projection), fit.residuals

    def fit_coefficients(is_included: np.ndarray) -> np.ndarray:
        matrix = features[is_included & fit.rows.is_valid]
        gram = matrix.T @ matrix + (1e-3 * len(matrix) + 1) * np.eye(matrix.shape[1])
        return np.linalg.solve(gram, matrix.T @ residuals[is_included & fit.rows.is_valid])

    predictions, folds = np.empty_like(residuals), np.arange(len(log)) // 100 % 2
    for fold in (0, 1):
        predictions[folds == fold] = features[folds == fold] @ fit_coefficients(folds != fold)
    remainder = residuals - predictions
    errors = [
        np.square(each / fit.spread)[fit.rows.is_usable].mean() for each in (remainder, residuals)
    ]
    is_predicted = fit.noise_std is not None or errors[0] < (1 - MIN_EXPLAINED_VARIANCE) * errors[1]
    size = np.quantile(np.abs(predictions / fit.spread), 0.9, axis=0).max()
    if len(log) < 1000 or not is_predicted or size > MAX_CORRECTION:
        return None
    return Correction(mean, std, projection, fit_coefficients(folds >= 0)), remainder


def _get_inputs(dataset: Dataset) -> np.ndarray:
    previous_actions = np.roll(dataset.actions, 1, axis=0)
    previous_actions[dataset.get_episode_start_indices()] = 0
    return np.hstack([dataset.observations, dataset.actions, previous_actions]).astype(float)


def _expand_features(inputs: np.ndarray, projection: np.ndarray) -> np.ndarray:
    linear = np.c_[inputs.clip(-4, 4), np.ones(len(inputs))]  # the clip bounds extrapolation
    return np.c_[linear, np.maximum(linear @ projection, 0)]
