"""The distribution of one-step residuals: a Student t, with a pooled or a per-row covariance.

With sensor noise of covariance D and state Jacobian A, a row's covariance is D + A D A'.
"""

from dataclasses import replace

import numpy as np

from uarl.datasets.identification.predictor import Predictor, Rows

DEGREES_OF_FREEDOM = 4
FINITE_DIFFERENCE_STEP = 1e-6  # a larger one too often crosses a change of contacts


def whiten(whitening: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """`whitening` is one matrix, or one for each row."""
    return (whitening @ residuals[..., None])[..., 0]


def compute_weights(whitened: np.ndarray) -> np.ndarray:
    return (DEGREES_OF_FREEDOM + whitened.shape[1]) / (
        DEGREES_OF_FREEDOM + np.square(whitened).sum(1)
    )


def compute_costs(whitened: np.ndarray) -> np.ndarray:
    """Twice each row's negative log-likelihood, up to a constant."""
    distances = np.square(whitened).sum(1)
    return (DEGREES_OF_FREEDOM + whitened.shape[1]) * np.log1p(distances / DEGREES_OF_FREEDOM)


def invert_cholesky(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(covariance))


def fit_pooled_whitening(residuals: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """`floor` is the smallest standard deviation of each column."""
    whitening = np.diag(1 / (1.5 * np.median(np.abs(residuals), 0) + floor))
    for _ in range(8 * (len(residuals) >= 5 * len(floor))):
        weights = compute_weights(whiten(whitening, residuals))
        covariance = (residuals.T * weights) @ residuals / weights.sum()
        whitening = invert_cholesky(covariance + np.diag(1e-3 * covariance.diagonal() + floor**2))
    return whitening


def compute_state_jacobian(
    predictor: Predictor, rows: Rows, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's residual, and the derivative of its prediction by its state."""
    predictions, step = predictor.predict(rows, offsets), FINITE_DIFFERENCE_STEP
    columns = [
        predictor.predict(replace(rows, states=rows.states + step * axis), offsets) - predictions
        for axis in np.eye(rows.states.shape[1])
    ]
    return rows.next_states - predictions, np.stack(columns, -1).clip(
        -1e4 * step, 1e4 * step
    ) / step


def compute_noise_covariance(jacobian: np.ndarray, noise_std: np.ndarray) -> np.ndarray:
    """`noise_std` is (columns,), or (rows, 2, columns) for the start and the end of each row."""
    variances = np.broadcast_to(noise_std**2, (len(jacobian), 2, jacobian.shape[1]))
    covariance = (jacobian * variances[:, :1]) @ jacobian.mT
    diagonal = variances[:, 1] + 1e-9 * np.diagonal(covariance, axis1=1, axis2=2)
    return covariance + diagonal[:, None] * np.eye(jacobian.shape[1])


def compute_noise_whitening(jacobian: np.ndarray, noise_std: np.ndarray) -> np.ndarray:
    return invert_cholesky(compute_noise_covariance(jacobian, noise_std))


def compute_noise_scores(
    jacobian: np.ndarray, residuals: np.ndarray, noise_std: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The posterior mean of each reading's noise in standard deviations, and its variance under
    the model: each (rows, 2, columns), for a row's start and end. Then the rows' weights."""
    whitening = compute_noise_whitening(jacobian, noise_std)
    whitened = whiten(whitening, residuals)
    loadings = np.stack([-whitening @ jacobian, whitening], 1) * noise_std
    scores = np.einsum("nd,nedc->nec", whitened, loadings)
    return scores, np.square(loadings).sum(2), compute_weights(whitened)


def estimate_sensor_noise(
    jacobian: np.ndarray, residuals: np.ndarray, floor: np.ndarray
) -> np.ndarray:
    """The maximum-likelihood standard deviation of each column, by fixed-point iteration."""
    noise_std = 0.5 * np.median(np.abs(residuals), 0) + floor
    for _ in range(20):
        scores, variances, weights = compute_noise_scores(jacobian, residuals, noise_std)
        ratios = np.average(np.square(scores).sum(1), 0, weights) / variances.sum(1).mean(0)
        noise_std = np.maximum(noise_std * np.sqrt(ratios), floor)
    return noise_std
