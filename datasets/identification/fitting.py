"""Fit a whole log: alternate subset selection on sampled rows with a replay of every row."""

from dataclasses import dataclass

import numpy as np

from uarl.datasets.identification.estimator import Estimator, Linearization
from uarl.datasets.identification.predictor import (
    OneStepPredictor,
    Predictor,
    Rows,
    compute_step_spread,
)
from uarl.datasets.identification.residual_model import (
    compute_noise_scores,
    compute_noise_whitening,
    compute_state_jacobian,
    estimate_sensor_noise,
)
from uarl.datasets.identification.variation import fit_variation
from uarl.datasets.simulation.parameters import MULTIPLIERS

RESIDUAL_FLOOR = 1e-4  # as a fraction of a step's spread; float32 rounding is below it
EXACT_RESIDUAL = 1e-2  # likewise; a log with no larger residual needs no further iteration
MAX_ITERATIONS, MAX_NOISY_ITERATIONS = 8, 2
CLEAN_ROWS = 200  # sampled for each iteration on a log without sensor noise
NOISY_PREDICTIONS = 50_000  # rows times parameters, for each iteration on a log with it


@dataclass(frozen=True)
class Fit:
    predictor: Predictor
    rows: Rows  # the whole log
    residuals: np.ndarray  # of `rows`
    offsets: np.ndarray
    noise_std: np.ndarray | None  # of each state column; None if the residuals are not sensor noise
    candidates: np.ndarray  # the parameters that were searched
    estimator: Estimator  # on the last iteration's sample
    linearization: Linearization  # of `estimator`, in every parameter
    precise_linearization: Linearization  # in the changed parameters, on the largest sample

    @property
    def spread(self) -> np.ndarray:
        return self.estimator.floor / RESIDUAL_FLOOR


def fit_rows(predictor: OneStepPredictor, rows: Rows) -> Fit:
    rng, spread = np.random.default_rng(0), compute_step_spread(rows)
    floor, usable = RESIDUAL_FLOOR * spread, np.flatnonzero(rows.is_usable)

    def sample_rows(count: int) -> np.ndarray:
        return np.sort(rng.permutation(usable)[:count])

    def get_sizes(residuals: np.ndarray) -> np.ndarray:
        return np.abs(residuals[usable] / spread).max(1)

    offsets = Estimator(predictor, rows[sample_rows(80)], floor).search_multipliers()
    candidates = list_candidates(predictor)
    rows, residuals = predictor.replay(rows, offsets)
    free, noise_std, may_vary, noisy_count = candidates, None, True, 0
    outliers = np.arange(0)
    for iteration in range(MAX_ITERATIONS):
        previous, previous_sizes = offsets, get_sizes(residuals)
        if noise_std is None:  # oversample large residuals, since a limit may act on few rows
            threshold = max(EXACT_RESIDUAL, np.quantile(previous_sizes, 0.9))
            new_outliers = rng.permutation(usable[previous_sizes > threshold])[:40]
            outliers = np.r_[new_outliers, outliers][:80]  # earlier ones support a selected limit
            indices = np.union1d(sample_rows(CLEAN_ROWS), outliers)
            estimator = Estimator(predictor, rows[indices], floor)
        else:
            sample = rows[sample_rows(NOISY_PREDICTIONS // len(free))]
            estimator, noise_std = make_noise_estimator(predictor, sample, offsets, floor)
        linearization = estimator.linearize(offsets, free)
        offsets = estimator.update_changes(linearization)
        free = drop_ineffective(predictor, free, linearization)
        if np.abs(offsets - previous).max() > 1e-5 or not iteration:
            rows, residuals = predictor.replay(rows, offsets)
        sizes = get_sizes(residuals)

        is_same_subset = np.array_equal(offsets != 0, previous != 0)
        if np.quantile(sizes, 0.998) < EXACT_RESIDUAL:
            if is_same_subset:  # otherwise an equivalent, smaller subset may exist
                break
            continue
        if noise_std is None and np.quantile(sizes, 0.25) > EXACT_RESIDUAL / 5:
            noise_std = detect_sensor_noise(predictor, rows, offsets, floor)
            if noise_std is not None:
                continue
        improvement = _compute_log_ratios(previous_sizes, sizes).mean()
        # A varying parameter could absorb a constant change that selection has yet to find.
        has_stalled = is_same_subset or (iteration and improvement < 0.3) or noise_std is not None
        if may_vary and has_stalled:
            varying, accepted = predictor.varying, None
            # If refitting a parameter that already varies does not help, a new one is tried.
            for excluded in ([], varying)[: 1 + bool(varying)]:
                varied = fit_variation(estimator, linearization, rows, offsets, noise_std, excluded)
                if varied:
                    varied_rows, varied_residuals = predictor.replay(*varied)
                    gains = _compute_log_ratios(sizes, get_sizes(varied_residuals))
                    # Without sensor noise, a true variation removes most of its rows' residual.
                    if gains.mean() > 0 and (noise_std is not None or np.quantile(gains, 0.99) > 2):
                        accepted = varied_rows, varied[1], varied_residuals
                        break
                    may_vary = False
                is_new, predictor.varying = predictor.varying != varying, varying
                if is_new or not varied:
                    break
            if accepted:
                (rows, offsets, residuals), may_vary = accepted, gains.mean() > 0.05
                continue
        if iteration and improvement < (0.1 if iteration > 1 else 0.02):
            break
        if noise_std is not None:
            problem = estimator.make_subset_problem(estimator.reweigh(linearization, offsets))
            gains, noisy_count = problem.compute_gains(np.flatnonzero(offsets)), noisy_count + 1
            if (gains < problem.penalties).all() or noisy_count == MAX_NOISY_ITERATIONS:
                break

    offsets = _distribute_mass(predictor, offsets)
    changed = np.flatnonzero(offsets)
    precise = estimator.linearize(offsets, changed)
    # More rows, with only the changed parameters free, narrow any wide interval.
    row_count = min(NOISY_PREDICTIONS // (len(spread) + 3 * len(changed) + 6), len(usable))
    is_imprecise = precise.get_covariance(changed).diagonal().max(initial=0) > 0.005**2
    if noise_std is not None and is_imprecise and row_count > 1.5 * len(estimator.rows):
        larger, noise_std = make_noise_estimator(
            predictor, rows[sample_rows(row_count)], offsets, floor
        )
        offsets = larger.refine(offsets, changed, 1)
        precise = larger.linearize(offsets, np.flatnonzero(offsets))
    return Fit(
        predictor,
        rows,
        residuals,
        offsets,
        noise_std,
        candidates,
        estimator,
        linearization,
        precise,
    )


def _compute_log_ratios(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.log((before + EXACT_RESIDUAL / 10) / (after + EXACT_RESIDUAL / 10))


def _distribute_mass(predictor: OneStepPredictor, offsets: np.ndarray) -> np.ndarray:
    """Report each link in place of `mass` if nearly every link differs from that multiplier."""
    is_link = np.array(
        [each.field in ("body_mass", "body_inertia") for each in predictor.parameters]
    )
    mass = predictor.names.index("mass")
    is_shared = (
        mass not in predictor.varying
        and 0 < np.sum(offsets[is_link] == 0) + 1 <= 0.4 * is_link.sum()
    )
    if not is_shared:
        return offsets
    return (offsets + is_link * offsets[mass]) * (np.arange(len(offsets)) != mass)


def make_noise_estimator(
    predictor: OneStepPredictor, sample: Rows, offsets: np.ndarray, floor: np.ndarray
) -> tuple[Estimator, np.ndarray]:
    """An estimator that weighs each row by its propagated sensor noise, and that noise."""
    residuals, jacobian = compute_state_jacobian(predictor, sample, offsets)
    noise_std = estimate_sensor_noise(jacobian, residuals, floor)
    return Estimator(
        predictor, sample, floor, compute_noise_whitening(jacobian, noise_std)
    ), noise_std


def detect_sensor_noise(
    predictor: OneStepPredictor, rows: Rows, offsets: np.ndarray, floor: np.ndarray
) -> np.ndarray | None:
    """The standard deviation of the sensor noise, or None if the residuals have another cause.

    One reading ends a row and starts the next. With sensor noise, the two rows' estimates of its
    error are positively correlated. With model error they are negatively correlated.
    """
    is_pair = rows.is_continued[:-1] & rows.is_usable[:-1] & rows.is_usable[1:]
    firsts = np.random.default_rng(0).permutation(np.flatnonzero(is_pair))[:100]
    if len(firsts) < 5:
        return None
    residuals, jacobian = compute_state_jacobian(
        predictor, rows[np.r_[firsts, firsts + 1]], offsets
    )
    noise_std = estimate_sensor_noise(jacobian, residuals, floor)
    scores = compute_noise_scores(jacobian, residuals, noise_std)[0]
    agreement = np.sign(scores[: len(firsts), 1] * scores[len(firsts) :, 0]).mean(0)
    # Model error shows mostly in velocities, so it does not hide noise in the positions.
    is_position = np.arange(len(floor)) < predictor.state_map.position_count
    groups = [
        agreement[(noise_std > 2 * floor) & is_member] for is_member in (is_position, ~is_position)
    ]
    return noise_std if any(len(group) and group.mean() > 0.08 for group in groups) else None


def list_candidates(predictor: Predictor) -> np.ndarray:
    """Every parameter but the ground's own friction, which `friction` stands for."""
    model = predictor.model
    ground = {
        f"geom_friction/{model.geom(i).name or i}" for i in np.flatnonzero(model.geom_bodyid == 0)
    }
    return np.flatnonzero([name not in ground for name in predictor.space.parameters])


def drop_ineffective(
    predictor: Predictor, free: np.ndarray, linearization: Linearization
) -> np.ndarray:
    """Drop the parameters that no row can depend on, such as a planar robot's lateral offsets."""
    has_effect = linearization.get_hessian().diagonal() > 1e-3
    is_conditional = np.array(
        [each.is_limit or each.name in MULTIPLIERS for each in predictor.parameters]
    )
    return free[(has_effect | is_conditional | (linearization.offsets != 0))[free]]
