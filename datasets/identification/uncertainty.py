"""Intervals for the fitted parameters, and the directions that a log does not determine."""

from dataclasses import dataclass

import numpy as np

from uarl.datasets.identification.estimator import CHANGE_PENALTY, PRIOR_STD
from uarl.datasets.identification.fitting import Fit
from uarl.datasets.simulation.parameters import GLOBAL_NAMES, MULTIPLIERS

MIN_STD = 2.5e-4  # of an offset; it covers rounding and the solver's tolerance
STD_INFLATION = 1.2  # for the selection, and for sensor noise in the Jacobian
UNCHANGED_PRIOR_STD = 0.03  # of an offset that was not selected
MULTIPLIER_PRIOR_STD = 0.3  # likewise, for mass, friction and gravity
MODEL_ERROR_PRIOR_STD = 0.2  # of a changed offset, in `compute_model_error_factor`
MODEL_ERROR_FRACTION = 0.5  # replayed disturbances and sensor noise stand for the rest


@dataclass(frozen=True)
class Uncertainty:
    std: np.ndarray  # of each offset, given which parameters are changed
    is_ambiguous: np.ndarray  # one other parameter explains the log as well as this changed one
    factor: np.ndarray  # `factor @ standard normal` samples every offset's error, changed or not
    unidentifiable: list[list[str]]  # each group can change together with no effect on the log


def estimate_uncertainty(fit: Fit) -> Uncertainty:
    predictor, estimator, changed = fit.predictor, fit.estimator, np.flatnonzero(fit.offsets)
    linearization = estimator.reweigh(fit.linearization, fit.offsets)
    hessian, problem = linearization.get_hessian(), estimator.make_subset_problem(linearization)
    std = (hessian.diagonal() + PRIOR_STD**-2) ** -0.5
    is_ambiguous = np.zeros(len(std), bool)
    if len(changed):
        precise = fit.precise_linearization
        inverse = precise.get_covariance(changed)
        # A sandwich estimate over blocks of neighbouring rows allows for correlated residuals.
        scores = precise.get_row_scores()[:, changed]
        blocks = np.add.reduceat(scores, np.arange(0, len(scores), max(len(scores) // 60, 1)))
        std[changed] = np.sqrt(np.maximum(inverse.diagonal(), np.square(blocks @ inverse).sum(0)))
        # A global parameter is by definition preferred to an equivalent change of one element.
        is_global = np.isin(predictor.names, GLOBAL_NAMES)
        for index in changed[~is_global[changed]]:
            gains = problem.compute_gains(changed[changed != index])
            is_ambiguous[index] = gains[index] - np.delete(gains, index).max() < 4

    factor = _compute_factor(fit, hessian / STD_INFLATION**2, 2 * std)
    groups = _find_unidentifiable_groups(fit, linearization.jacobian.reshape(-1, len(std)))
    return Uncertainty(np.maximum(STD_INFLATION * std, MIN_STD), is_ambiguous, factor, groups)


def compute_model_error_factor(fit: Fit, uncertainty: Uncertainty) -> np.ndarray:
    """A factor whose draws vary the predictions by MODEL_ERROR_FRACTION of the residual variance.

    Standard errors vanish as a log grows, but the error of a model that lacks an effect does not.
    """
    linearization = fit.estimator.reweigh(fit.linearization, fit.offsets)
    hessian = linearization.get_hessian()
    prior_std = np.maximum(2 * uncertainty.std, MODEL_ERROR_PRIOR_STD)
    for inflation in np.geomspace(STD_INFLATION**2, 1e4, 60):
        factor = _compute_factor(fit, hessian / inflation, prior_std)
        if np.sum(factor * (hessian @ factor)) >= MODEL_ERROR_FRACTION * fit.residuals.size:
            break
    return factor


def _compute_factor(fit: Fit, hessian: np.ndarray, changed_prior_std: np.ndarray) -> np.ndarray:
    names, is_changed = fit.predictor.names, fit.offsets != 0
    is_multiplier = np.isin(names, MULTIPLIERS)
    is_smooth = np.array([not each.is_limit for each in fit.predictor.parameters])
    prior_std = np.where(is_multiplier, MULTIPLIER_PRIOR_STD, UNCHANGED_PRIOR_STD)
    prior_std[names.index("mass")] = UNCHANGED_PRIOR_STD  # gains can compensate for it
    prior_std[is_changed] = np.maximum(prior_std, changed_prior_std)[is_changed]
    is_sampled = is_changed | is_multiplier | (is_smooth & (hessian.diagonal() > 0))
    is_sampled[names.index("gravity")] &= names.index("gravity") in fit.candidates
    sampled = np.flatnonzero(is_sampled)
    precision = hessian[np.ix_(sampled, sampled)] + np.diag(prior_std[sampled] ** -2)
    factor = np.zeros((len(names), len(sampled)))
    factor[sampled] = np.linalg.inv(np.linalg.cholesky(precision)).T
    return factor


def _find_unidentifiable_groups(fit: Fit, jacobian: np.ndarray) -> list[list[str]]:
    """Express each linearly dependent column through earlier ones, with changed ones first."""
    names, candidates = fit.predictor.names, fit.candidates
    order = sorted(candidates.tolist(), key=lambda index: fit.offsets[index] == 0)
    columns = np.asarray(np.linalg.qr(jacobian, mode="r"))
    basis: list[int] = []
    groups = []
    for index in order:
        column = columns[:, index]
        coefficients = np.linalg.lstsq(columns[:, basis], column)[0]
        # A change of 100% that the other parameters can hide, to within numerical error.
        remainder = np.square(column - columns[:, basis] @ coefficients).sum()
        if column @ column < CHANGE_PENALTY:
            groups.append([names[index]])
        elif remainder < 1e-7 * (column @ column):
            effects = np.abs(coefficients) * np.linalg.norm(columns[:, basis], axis=0)
            partners = np.array(basis)[effects > 1e-3 * np.linalg.norm(column)]
            groups.append([names[each] for each in (*partners, index)])
        else:
            basis.append(index)
    return groups
