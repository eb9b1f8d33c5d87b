"""Test for common mistakes in how a log was written."""

from dataclasses import replace

import mujoco
import numpy as np

from uarl.datasets.identification.diagnostics import get_column_names
from uarl.datasets.identification.estimator import Estimator
from uarl.datasets.identification.fitting import Fit
from uarl.datasets.identification.predictor import OneStepPredictor, Rows

MIN_IMPROVEMENT = 1.0  # of the mean log residual, so a factor of e


def find_column_error(predictor: OneStepPredictor, rows: Rows) -> str | None:
    """Check that each joint's position changes as its logged velocity says. This needs no fit."""
    model, indices = predictor.model, predictor.state_map.indices.tolist()
    names, rows = get_column_names(predictor), rows[rows.is_usable]
    if len(rows) < 50:
        return None

    def compute_motion(next_states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (next_states - rows.states) / predictor.period, (rows.states + next_states) / 2

    rates, velocities = compute_motion(rows.next_states)
    ratios = {}
    for joint in np.flatnonzero(model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)):
        if model.jnt_qposadr[joint] not in indices:
            continue
        position = indices.index(model.jnt_qposadr[joint])
        velocity = indices.index(model.nq + model.jnt_dofadr[joint])
        standardized = (velocities - velocities.mean(0)) / (velocities.std(0) + 1e-12)
        correlations = (
            standardized.T @ rates[:, position] / (len(rows) * rates[:, position].std() + 1e-12)
        )
        best = int(np.abs(correlations).argmax())
        if abs(correlations[best]) > 0.8 and correlations[velocity] < abs(correlations[best]) - 0.3:
            column = predictor.state_map.columns[best]
            relation = "its negative" if best == velocity else f"observation column {column}"
            return (
                "the observation columns appear to be in another order or sign: the rate of "
                f"change of {names[position]} should match {names[velocity]}, not {relation}"
            )
        if correlations[velocity] > 0.8:
            ratios[position, velocity] = rates[:, position].std() / velocities[:, velocity].std()
        span = np.ptp(rows.states[:, position])
        if model.jnt_limited[joint] and span > 5 * np.ptp(model.jnt_range[joint]):
            return (
                f"{names[position]} spans {span:.3g}, far beyond its joint's range: it may be in "
                "degrees, not radians"
            )
    outlying = {columns: ratio for columns, ratio in ratios.items() if not 0.55 < ratio < 1.5}
    if not outlying:
        return None
    # Impacts within a period also move a ratio from 1, but they do so in the simulator too.
    rates, velocities = compute_motion(predictor.predict(rows, np.zeros(len(predictor.names))))
    for (position, velocity), ratio in outlying.items():
        if not 0.7 < ratio * velocities[:, velocity].std() / rates[:, position].std() < 1.4:
            return (
                f"{names[position]} changes {ratio:.3g} times as fast as its logged velocity: the "
                f"two may have different units, or the log's period is not {predictor.period:g} s"
            )
    return None


def find_action_error(fit: Fit) -> str | None:
    """Test whether the actions fit better from a later row, or in another order."""
    predictor, rows, floor = fit.predictor, fit.rows, fit.estimator.floor
    indices = np.random.default_rng(0).permutation(np.flatnonzero(rows.is_usable[:-2]))[:150]
    sample = rows[indices]

    def compute_error(controls: np.ndarray) -> float:
        estimator = Estimator(predictor, replace(sample, controls=controls), floor)
        return estimator.compute_error(estimator.search_multipliers())

    # A rearrangement must beat the log as it is by a margin, and also the fit of every parameter.
    unchanged = Estimator(predictor, sample, floor)
    max_error = min(
        compute_error(sample.controls) - MIN_IMPROVEMENT, unchanged.compute_error(fit.offsets)
    )
    for shift in (1, 2):
        if compute_error(rows.controls[indices + shift]) < max_error:
            return (
                f"the actions appear to be logged {shift} row{'s' * (shift > 1)} late: action "
                f"t + {shift} explains the transition from observation t. Shift the actions up"
            )
    # Regress the controls that would explain each transition on the logged ones.
    nominal, axes = 0 * fit.offsets, np.eye(sample.controls.shape[2])
    predictions = predictor.predict(sample, nominal)
    effects = [
        predictor.predict(replace(sample, controls=0.99 * sample.controls + 0.01 * axis), nominal)
        for axis in (0 * axes[0], *axes)
    ]
    jacobian = np.stack([(each - effects[0]) / fit.spread / 0.01 for each in effects[1:]], -1)
    corrections = (
        np.linalg.pinv(jacobian, 1e-3)
        @ ((sample.next_states - predictions) / fit.spread)[..., None]
    )
    logged = sample.controls[:, -1]
    inferred = logged + corrections[..., 0].clip(-2 * np.ptp(logged), 2 * np.ptp(logged))
    mixing = np.linalg.lstsq(np.c_[logged, np.ones(len(logged))], inferred)[0][:-1]
    order = np.abs(mixing).argmax(0)
    signs = np.sign(mixing[order, np.arange(len(order))])
    is_permutation = len(set(order)) == len(order)
    if is_permutation and compute_error(sample.controls[..., order] * signs) < max_error:
        columns = ", ".join(f"{'-' * int(sign < 0)}a{index}" for index, sign in zip(order, signs))
        return (
            f"the action columns appear to be in another order or sign: the log fits as [{columns}]"
        )
    return None


def find_dropped_frames(fit: Fit, is_outlier: np.ndarray) -> str | None:
    """Test whether the outlying rows span two control periods."""
    rows, positions = (
        fit.rows[is_outlier & fit.rows.is_usable],
        slice(fit.predictor.state_map.position_count),
    )
    if len(rows) < 5:
        return None
    once = fit.predictor.predict(rows, fit.offsets)
    twice = fit.predictor.predict(replace(rows, states=once), fit.offsets)
    errors = [
        np.abs((rows.next_states - each) / fit.spread)[:, positions].mean(1)
        for each in (once, twice)
    ]
    if np.mean(errors[1] < 0.6 * errors[0]) < 0.5:
        return None
    return (
        f"frames appear to be dropped: {len(rows) / fit.rows.is_usable.sum():.1%} of "
        "transitions span more than one control period. Remove the rows whose next observation is "
        "not the next frame"
    )
