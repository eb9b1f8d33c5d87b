"""Classify the residuals that a fit leaves: sensor noise, disturbances or model mismatch."""

from dataclasses import dataclass, replace

import mujoco
import numpy as np
from scipy.ndimage import binary_dilation
from scipy.special import chdtri

from uarl.datasets.identification.fitting import Fit
from uarl.datasets.identification.predictor import Predictor, Rows
from uarl.datasets.identification.residual_model import (
    compute_noise_covariance,
    compute_state_jacobian,
    compute_weights,
    fit_pooled_whitening,
    invert_cholesky,
    whiten,
)
from uarl.datasets.simulation.parameters import get_joint_name

# Residual sizes are in units of the effect of mass: 0.01 is what a 1% error in mass would leave.
MAX_TYPICAL_RESIDUAL = 0.01  # without sensor noise, at the 75th percentile
MIN_DISTURBANCE = 0.03
MAX_DISTURBED_FRACTION = 0.25
MAX_PREDICTABLE_FRACTION = 0.008  # of the variance of residuals that are taken for sensor noise
MIN_GEOMETRY_GAIN = 40.0  # in chi-squared
CHUNK_ROWS = 150
NONLINEAR_SAMPLES = 24
CLIPPED_VELOCITY_STD = 3.0


@dataclass(frozen=True)
class Diagnosis:
    is_dropout: np.ndarray  # for each row: the actuators received zeros
    is_disturbed: np.ndarray  # for each row: any other residual that sensor noise does not explain
    mismatch: str | None  # a description of the model error, if there is any
    has_wrong_limb: bool = False


def get_column_names(predictor: Predictor) -> list[str]:
    model, names = predictor.model, []
    for index in predictor.state_map.indices:
        is_position = index < model.nq
        addresses, index = (
            (model.jnt_qposadr, index) if is_position else (model.jnt_dofadr, index - model.nq)
        )
        joint = int(np.searchsorted(addresses, index, "right")) - 1
        has_axes = model.jnt_type[joint] < int(mujoco.mjtJoint.mjJNT_SLIDE)  # free or ball
        suffix = f"[{index - addresses[joint]}]" if has_axes else ""
        names.append(f"{'qpos' if is_position else 'qvel'}/{get_joint_name(model, joint)}{suffix}")
    return names


def diagnose_residuals(fit: Fit) -> Diagnosis:
    estimator, rows = fit.estimator, fit.rows
    mass = np.array([fit.predictor.names.index("mass")])
    mass_effect = estimator.compute_jacobian(
        fit.offsets, mass, estimator.compute_residuals(fit.offsets)
    )
    unit = max(float(np.median(_compute_sizes(mass_effect.sum(2), fit))), 0.01)
    sizes = _compute_sizes(fit.residuals, fit) / unit
    is_exact = np.quantile(sizes[rows.is_usable], 0.98) < 1e-3
    # These two tests are cheap. If either finds model error, the outliers are not analyzed.
    limb = None if is_exact else _find_wrong_limb(fit)
    is_typical = rows.is_usable & (sizes < np.quantile(sizes[rows.is_usable], 0.75))
    if limb or (fit.noise_std is not None and _is_predictable(fit, is_typical, 0.05)):
        never = np.zeros(len(rows), bool)
        return Diagnosis(never, never, _describe_mismatch(fit, rows.is_usable, limb), bool(limb))
    if fit.noise_std is None:
        is_outlier = sizes > MIN_DISTURBANCE
    else:
        is_outlier = _find_noise_outliers(fit, fit.noise_std) & (sizes > MIN_DISTURBANCE)
    is_dropout = _find_dropouts(fit, is_outlier)
    is_disturbed = is_outlier & ~binary_dilation(is_dropout, iterations=2)

    is_regular = rows.is_usable & ~is_dropout
    if fit.noise_std is None:
        is_systematic = np.quantile(sizes[is_regular], 0.75) > MAX_TYPICAL_RESIDUAL
    else:
        is_systematic = _is_predictable(fit, is_regular & ~is_outlier, MAX_PREDICTABLE_FRACTION)
    mismatch = None
    if is_systematic or is_disturbed.mean() > MAX_DISTURBED_FRACTION:
        mismatch = _describe_mismatch(fit, is_regular, None)
    elif _recurs_in_same_states(rows, is_disturbed):
        mismatch = _describe_mismatch(fit, is_disturbed, None)
    return Diagnosis(is_dropout, is_disturbed, mismatch)


def _compute_sizes(residuals: np.ndarray, fit: Fit) -> np.ndarray:
    return np.sqrt(np.square(residuals / fit.spread).mean(1))


def _find_noise_outliers(fit: Fit, noise_std: np.ndarray) -> np.ndarray:
    """Rows whose residual exceeds their propagated sensor noise. The largest are tested first."""
    is_outlier = np.zeros(len(fit.rows), bool)
    for is_member in (fit.rows.is_usable, fit.rows.is_valid & ~fit.rows.is_usable):
        indices = np.flatnonzero(is_member)
        if not len(indices):
            continue
        whitening = fit_pooled_whitening(
            fit.residuals[indices], fit.estimator.floor + noise_std / 2
        )
        indices = indices[np.argsort(compute_weights(whiten(whitening, fit.residuals[indices])))]
        for start in range(0, min(len(indices), int(0.3 * len(fit.rows)) + 1), CHUNK_ROWS):
            chunk = indices[start : start + CHUNK_ROWS]
            is_outlier[chunk] = _exceeds_noise(fit, chunk, noise_std)
            if is_outlier[chunk].mean() < 0.05:
                break
    return is_outlier


def _exceeds_noise(fit: Fit, indices: np.ndarray, noise_std: np.ndarray) -> np.ndarray:
    rows, residuals, threshold = (
        fit.rows[indices],
        fit.residuals[indices],
        2 * chdtri(len(noise_std), 1e-4),
    )
    stds = np.where(rows.is_clipped, CLIPPED_VELOCITY_STD, noise_std)
    centres, jacobian = compute_state_jacobian(fit.predictor, rows, fit.offsets)
    covariance = compute_noise_covariance(jacobian, stds)
    exceeds = np.square(whiten(invert_cholesky(covariance), residuals)).sum(1) > threshold
    # Noise can also switch a contact or a joint limit, which the Jacobian does not show.
    rows, rng, covariance = rows[exceeds], np.random.default_rng(0), covariance[exceeds]
    for _ in range(NONLINEAR_SAMPLES * exceeds.any()):
        noise = 2 * stds[exceeds, 0] * rng.standard_normal(rows.states.shape)
        shifted = rows.next_states - fit.predictor.predict(
            replace(rows, states=rows.states + noise), fit.offsets
        )
        remainder = centres[exceeds] - shifted - whiten(jacobian[exceeds], noise)
        covariance += remainder[:, :, None] * remainder[:, None] / NONLINEAR_SAMPLES
    exceeds[exceeds] = (
        np.square(whiten(invert_cholesky(covariance), residuals[exceeds])).sum(1) > threshold
    )
    return exceeds


def _find_dropouts(fit: Fit, is_outlier: np.ndarray) -> np.ndarray:
    """Rows near an outlier that zero controls predict far better than the logged ones."""
    is_dropout = np.zeros(len(fit.rows), bool)
    is_motor = not fit.predictor.model.actuator_biasprm[:, 1:3].any()
    if is_motor and is_outlier.any():
        indices = np.flatnonzero(binary_dilation(is_outlier, iterations=3) & fit.rows.is_valid)
        rows = fit.rows[indices]
        residuals = rows.next_states - fit.predictor.predict(
            replace(rows, controls=0 * rows.controls), fit.offsets
        )
        sizes = _compute_sizes(residuals * ~rows.is_clipped[:, 1], fit)
        is_dropout[indices] = sizes < 0.3 * _compute_sizes(fit.residuals[indices], fit)
    # An error that only sometimes resembles a dropout, such as backlash, is not one.
    is_near = binary_dilation(is_dropout, iterations=2)
    return (
        is_dropout
        & (np.sum(is_outlier & is_near) > 0.5 * is_outlier.sum())
        & (is_dropout.mean() < 0.5)
    )


def _get_features(rows: Rows) -> np.ndarray:
    features = np.c_[rows.states, rows.controls[:, -1], rows.controls[:, -2]]
    return (features - features.mean(0)) / (features.std(0) + 1e-9)


def _is_predictable(fit: Fit, is_included: np.ndarray, fraction: float) -> bool:
    """Whether state and action predict `fraction` of the variance of held-out residuals."""
    rng, linear = np.random.default_rng(0), _get_features(fit.rows[is_included])
    projection = rng.normal(0, 1.5 / linear.shape[1] ** 0.5, (linear.shape[1], 60))
    features = np.c_[
        np.ones(len(linear)), linear, np.tanh(linear @ projection + rng.normal(size=60))
    ]
    residuals = fit.residuals[is_included]
    targets = whiten(fit_pooled_whitening(residuals, fit.estimator.floor), residuals)
    targets *= np.minimum(1, np.sqrt(compute_weights(targets)))[:, None]
    products = np.empty(len(targets))
    for fold in (0, 1):
        is_training = np.arange(len(targets)) // 20 % 2 == fold
        inputs = features[is_training]
        # The ridge removes directions in which the features vary no more than their own noise.
        gram = inputs.T @ inputs + (0.02 * len(inputs) + 1) * np.eye(features.shape[1])
        predictions = features @ np.linalg.solve(gram, inputs.T @ targets[is_training])
        products[~is_training] = (predictions * targets).sum(1)[~is_training]
    lower_bound = products.mean() - 3 * products.std() / len(products) ** 0.5
    return bool(lower_bound > fraction * np.square(targets).sum(1).mean())


def _recurs_in_same_states(rows: Rows, is_disturbed: np.ndarray) -> bool:
    """Whether the states most like the disturbed ones, at other times, are disturbed too."""
    is_recent = np.convolve(is_disturbed, [0, 1, 1, 1])[: len(rows)] > 0
    is_onset, features, rate = is_disturbed & ~is_recent, _get_features(rows), is_disturbed.mean()

    def compute_neighbour_rate(is_query: np.ndarray, is_match: np.ndarray) -> float:
        queries = np.random.default_rng(0).permutation(np.flatnonzero(is_query))[:200]
        distances = np.square(features).sum(1) - 2 * features[queries] @ features.T
        distances[np.abs(rows.steps - rows.steps[queries, None]) < 10] = np.inf  # timed events
        return float(is_match[distances.argmin(1)].mean())

    if is_onset.sum() < 5:
        return False
    threshold = 0.3 + 1.5 * rate
    if compute_neighbour_rate(is_onset, is_disturbed) > threshold:
        return True
    # An onset lies on the boundary of a long event, such as a contact that the model lacks, so its
    # neighbours lie near one. Pushed states also resemble each other, but their onsets do not.
    is_near = binary_dilation(is_disturbed, iterations=8)
    has_common_onset = compute_neighbour_rate(is_onset, is_near) > threshold
    return (
        rate > 0.02
        and has_common_onset
        and compute_neighbour_rate(is_disturbed, is_disturbed) > threshold
    )


def _find_wrong_limb(fit: Fit) -> str | None:
    """The name of a link whose length explains a significant part of the residuals."""
    predictor, changed = fit.predictor, np.flatnonzero(fit.offsets)
    geometry = np.arange(len(predictor.space.parameters), len(predictor.names))
    problem = fit.estimator.make_subset_problem(
        fit.estimator.linearize(fit.offsets, np.r_[changed, geometry])
    )
    gains = problem.compute_gains(changed)
    index = int(gains.argmax())
    length_error = problem.solve_subset([*changed, index])[1][index] if index not in changed else 0
    return (
        predictor.names[index]
        if gains[index] > MIN_GEOMETRY_GAIN and abs(length_error) > 0.002
        else None
    )


def _describe_mismatch(fit: Fit, is_included: np.ndarray, limb: str | None) -> str:
    predictor, rows = fit.predictor, fit.rows[is_included]
    names, first = get_column_names(predictor), predictor.state_map.position_count
    residuals = fit.residuals[is_included, first:] / fit.spread[first:]
    sizes = np.quantile(np.abs(residuals), 0.9, axis=0)
    columns = np.argsort(-sizes)[:2]
    signal = residuals[:, columns[0]].clip(-2 * sizes.max(), 2 * sizes.max())
    candidates = dict(zip(names, rows.states.T))
    for index, name in enumerate(names[first:]):
        candidates[f"the sign of {name}"] = np.sign(rows.states[:, first + index])
    for index in range(rows.controls.shape[2]):
        candidates[f"action {index}"] = rows.controls[:, -1, index]
        candidates[f"the change in action {index}"] = np.diff(rows.controls[:, -2:, index])[:, 0]
    correlations = {
        name: np.mean((values - values.mean()) * signal) / (values.std() * signal.std() + 1e-12)
        for name, values in candidates.items()
    }
    name = max(correlations, key=lambda each: abs(correlations[each]))
    cause = f"The first correlates most with {name} (r = {correlations[name]:.2f})"
    if abs(signal.mean()) > signal.std():
        cause = "The first has a constant sign, as from a slope or an external force"
    joints = " and ".join(f"{names[first + each]} ({sizes[each]:.1%})" for each in columns)
    hint = f". A limb's length appears to differ from the model's: check {limb}" if limb else ""
    return (
        "model mismatch: no parameter values reproduce the log. As a fraction of a step's spread, "
        f"residuals are largest at {joints}. {cause}{hint}"
    )
