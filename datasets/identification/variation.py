"""Find parameters whose values differ between episodes, or change during one."""

from dataclasses import replace

import numpy as np

from uarl.datasets.identification.estimator import Estimator, Linearization
from uarl.datasets.identification.predictor import Rows
from uarl.datasets.identification.residual_model import (
    compute_costs,
    compute_noise_whitening,
    compute_state_jacobian,
    fit_pooled_whitening,
    whiten,
)
from uarl.datasets.simulation.parameters import GLOBAL_NAMES

SEGMENT_STEPS = 250  # episodes are fitted in segments of about this length
MIN_DIFFERENCE = 0.01  # between the offsets of two segments that are reported as different
MIN_Z_SCORE = 5.0
MAX_VARYING = 4
SWITCH_PENALTY = 200.0  # in chi-squared, for each change within an episode


def get_segment_labels(rows: Rows) -> np.ndarray:
    lengths = np.bincount(rows.episodes)
    counts = np.maximum(np.round(lengths / SEGMENT_STEPS), 1).astype(int)
    first_labels = np.cumsum(counts) - counts
    return (
        first_labels[rows.episodes] + rows.steps * counts[rows.episodes] // lengths[rows.episodes]
    )


def fit_variation(
    estimator: Estimator,
    linearization: Linearization,
    rows: Rows,
    offsets: np.ndarray,
    noise_std: np.ndarray | None,
    excluded: list[int],
) -> tuple[Rows, np.ndarray] | None:
    """Let one more parameter vary. Returns new rows and offsets, or None if none needs to.

    `rows` is the whole log. `estimator` and `linearization` are of a sample of it. This may extend
    `predictor.varying`, which the caller restores unless it accepts the result. A parameter that
    already varies may be chosen again, which refits it, unless it is in `excluded`.
    """
    predictor, labels = estimator.predictor, get_segment_labels(rows)
    sample_indices = np.searchsorted(rows.episodes, estimator.rows.episodes) + estimator.rows.steps
    candidate = _find_varying_parameter(
        estimator, linearization, offsets, labels[sample_indices], excluded
    )
    if candidate is None or len(predictor.varying) == MAX_VARYING:
        return None
    if predictor.names[candidate] == "friction":  # geom offsets may only compensate for it
        is_compensating = np.array([each.field == "geom_friction" for each in predictor.parameters])
        is_compensating[predictor.varying] = False
        offsets = offsets * ~is_compensating
    previous = predictor.varying
    predictor.varying = varying = list(dict.fromkeys([*previous, candidate]))
    local_offsets = np.pad(rows.local_offsets, ((0, 0), (0, len(varying) - len(previous))))
    rows = replace(rows, local_offsets=local_offsets)
    values, errors = _fit_segments(estimator, rows, labels, offsets, noise_std)
    segment_episodes = rows.episodes[np.searchsorted(labels, np.arange(len(values)))]
    values = np.column_stack(
        [_merge_segments(*each, segment_episodes) for each in zip(values.T, errors.T)]
    )
    is_constant = np.ptp(values[:, varying.index(candidate)]) < MIN_DIFFERENCE
    change = np.abs(values[labels] - offsets[varying] - local_offsets).max()
    if is_constant or (candidate in previous and change < MIN_DIFFERENCE / 10):
        return None
    offsets = offsets.copy()
    offsets[varying] = np.median(values, 0) + 1e-12  # nonzero, so that it counts as changed
    rows = replace(rows, local_offsets=(values - offsets[varying])[labels])
    rows = _locate_changes(estimator, rows, offsets)
    return (rows, offsets) if np.ptp(rows.local_offsets[:, varying.index(candidate)]) else None


def _find_varying_parameter(
    estimator: Estimator,
    linearization: Linearization,
    offsets: np.ndarray,
    labels: np.ndarray,
    excluded: list[int],
) -> int | None:
    """The parameter whose score differs most between segments, if that is significant."""
    # The derivatives are reused, with the residuals and weights of the present `offsets`.
    current = estimator.reweigh(linearization, offsets)
    scores, curvatures = current.get_row_scores(), np.square(current.jacobian).sum(1)
    membership = (labels == np.unique(labels)[:, None]).astype(float)
    scores, curvatures = membership @ scores, membership @ curvatures + 1
    statistics = (scores**2 / curvatures).sum(0) - scores.sum(0) ** 2 / curvatures.sum(0)
    statistics = np.maximum(statistics - len(scores), 0) / np.sqrt(2 * len(scores))
    statistics *= np.where(np.isin(estimator.predictor.names, GLOBAL_NAMES), 1.2, 1)
    statistics[[parameter.is_limit for parameter in estimator.predictor.parameters]] = 0
    statistics[excluded] = 0
    return int(statistics.argmax()) if statistics.max() > 7 else None


def _fit_segments(
    estimator: Estimator,
    rows: Rows,
    labels: np.ndarray,
    offsets: np.ndarray,
    noise_std: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the varying parameters in each segment, and their standard errors."""
    predictor, rng = estimator.predictor, np.random.default_rng(0)
    varying, results = np.array(predictor.varying), []
    for label in range(labels.max() + 1):
        indices = rng.permutation(np.flatnonzero((labels == label) & rows.is_usable))
        if len(indices) < 3:
            results.append((offsets[varying], np.full(len(varying), 1e3)))
            continue
        sample, start = rows[indices[: 24 if noise_std is None else 40]], offsets.copy()
        start[varying] += np.median(sample.local_offsets, 0)
        sample = replace(sample, local_offsets=0 * sample.local_offsets)
        whitening = None
        if noise_std is not None:
            whitening = compute_noise_whitening(
                compute_state_jacobian(predictor, sample, start)[1], noise_std
            )
        segment = Estimator(predictor, sample, estimator.floor, whitening)
        solution = segment.refine(start, varying, 10)
        covariance = segment.linearize(solution, varying).get_covariance(varying)
        results.append((solution[varying], covariance.diagonal() ** 0.5))
    values, errors = map(np.array, zip(*results))
    return values, errors


def _merge_segments(values: np.ndarray, errors: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Average the values that agree within their errors: in each episode, then overall."""

    def merge_groups(groups: list[list[int]]) -> list[list[int]]:
        merged: list[list[int]] = []
        for group in sorted(groups, key=lambda each: get_mean(each)[1]):  # the most precise first
            value, error = get_mean(group)
            for other in merged:
                other_value, other_error = get_mean(other)
                tolerance = max(MIN_Z_SCORE * np.hypot(error, other_error), MIN_DIFFERENCE / 10)
                if abs(value - other_value) < tolerance:
                    other += group
                    break
            else:
                merged.append(group)
        return merged

    def get_mean(group: list[int]) -> tuple[float, float]:
        weights = errors[group] ** -2
        return np.average(values[group], weights=weights), weights.sum() ** -0.5

    by_episode = [
        [[i] for i in np.flatnonzero(episodes == each).tolist()] for each in np.unique(episodes)
    ]
    result = np.empty_like(values)
    for group in merge_groups([group for groups in by_episode for group in merge_groups(groups)]):
        result[group] = get_mean(group)[0]
    return result


def _locate_changes(estimator: Estimator, rows: Rows, offsets: np.ndarray) -> Rows:
    """Where an episode's segments differ, assign one of their values to each row, by Viterbi."""
    predictor, local_offsets = estimator.predictor, rows.local_offsets.copy()
    for episode in np.unique(rows.episodes):
        indices = np.flatnonzero(rows.episodes == episode)
        options = np.unique(local_offsets[indices], axis=0)
        if not 1 < len(options) <= 8:
            continue
        part = rows[indices]
        residuals = [
            part.next_states
            - predictor.predict(
                replace(part, local_offsets=0 * part.local_offsets + option), offsets
            )
            for option in options
        ]
        smallest = np.choose(
            np.argmin(np.abs(np.divide(residuals, estimator.floor)).sum(2), 0)[:, None], residuals
        )
        whitening = fit_pooled_whitening(smallest, estimator.floor)
        costs = np.transpose([compute_costs(whiten(whitening, each)) for each in residuals])
        totals = costs * part.is_usable[:, None]
        for step in range(1, len(totals)):
            totals[step] += np.minimum(totals[step - 1], totals[step - 1].min() + SWITCH_PENALTY)
        choice = totals[-1].argmin()
        for row, total in zip(indices[::-1], totals[::-1]):
            choice = choice if total[choice] <= total.min() + SWITCH_PENALTY else total.argmin()
            local_offsets[row] = options[choice]
    return replace(rows, local_offsets=local_offsets)
