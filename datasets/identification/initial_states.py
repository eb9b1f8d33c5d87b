"""Compare a log's first observations with the task's own resets."""

from dataclasses import dataclass

import numpy as np

from uarl.datasets.identification.predictor import OneStepPredictor, Rows

RESET_SAMPLES = 200
MAX_RESET_NOISE = 1.0


@dataclass(frozen=True)
class InitialStates:
    episode_count: int  # that start at a reset, and not in mid-motion
    noise: float | None = None  # the reset noise scale; None if the log does not determine it
    noise_bounds: list[float] | None = None  # None if the task has no such parameter
    problem: str | None = None  # the logged starts lie outside the task's own


def analyze_initial_states(
    predictor: OneStepPredictor, rows: Rows, sensor_noise_std: np.ndarray
) -> InitialStates:
    simulator, state_map = predictor.simulator, predictor.state_map

    def sample_resets(physics: dict[str, float]) -> np.ndarray:
        return np.array(
            [simulator.reset(physics, seed)[state_map.columns] for seed in range(RESET_SAMPLES)]
        )

    resets, starts = sample_resets({}), rows.states[rows.steps == 0]
    speeds = [
        np.linalg.norm(each[:, state_map.position_count :], axis=1)
        for each in (starts, resets, rows.states)
    ]
    is_moving = speeds[0] > max(1.5 * speeds[1].max(), 0.35 * np.median(speeds[2]))
    is_cut = np.r_[False, (rows.next_states[:-1] == rows.states[1:]).all(1)][rows.steps == 0]
    # If most episodes start in mid-motion, the slow starts among them are not resets either.
    starts = starts[~(is_moving | is_cut) & (is_moving[~is_cut].mean() <= 0.5)]
    if not len(starts):
        return InitialStates(0)
    tolerance, noise, bounds = 4 * sensor_noise_std + 2e-7 * (1 + np.abs(resets).max(0)), None, None
    if "noise" in simulator.parameters:
        rest_pose = simulator.reset({"noise": 0.0}, 0)[state_map.columns]
        unit_deviations = (sample_resets({"noise": 0.01}) - rest_pose) / 0.01
        noise, bounds = _estimate_reset_noise(
            np.abs(starts - rest_pose), unit_deviations, tolerance
        )
        if bounds[0] > simulator.parameters["noise"].nominal:
            resets = sample_resets({"noise": bounds[0]})
    margin = tolerance + 0.3 * np.ptp(resets, axis=0)
    excess = np.maximum(resets.min(0) - margin - starts, starts - resets.max(0) - margin).max(0)
    problem = None
    if excess.max() > 0:
        column = int(excess.argmax())
        logged = f"{starts[:, column].min():.3g} to {starts[:, column].max():.3g}"
        own = f"{resets[:, column].min():.3g} to {resets[:, column].max():.3g}"
        problem = (
            f"observation column {state_map.columns[column]} starts at {logged} in the log, and at "
            f"{own} in the task. Make the task's reset cover the logged starts"
        )
    return InitialStates(len(starts), noise, bounds, problem)


def _estimate_reset_noise(
    deviations: np.ndarray, unit_deviations: np.ndarray, tolerance: np.ndarray
) -> tuple[float | None, list[float]]:
    """`unit_deviations` are the task's own, from its rest pose, at a reset noise of 1."""
    spread, extent = unit_deviations.std(0), np.abs(unit_deviations).max(0)
    is_bounded = (spread > 0.5) & (extent <= 1 + 1e-6)
    if is_bounded.any():  # uniform noise: the largest deviation is just below the scale
        largest, count = deviations.max(0)[is_bounded], len(deviations) * is_bounded.sum()
        low = max(float((largest - tolerance[is_bounded]).max()), 0)
        # Two upper bounds: from all columns together, and from the least noisy column alone.
        upper = largest + tolerance[is_bounded]
        single_column_factor = (is_bounded.sum() / 0.05) ** (1 / len(deviations))
        high = min(upper.max() * (1 + 3 / count), upper.min() * single_column_factor)
        value, high = low * (1 + 1 / count), max(high, low * (1 + 3 / count))
    else:  # Gaussian noise: match the variance
        is_noisy = spread > 0
        power = np.square(deviations[:, is_noisy] / spread[is_noisy]).mean()
        value = max(power - np.square(tolerance[is_noisy] / spread[is_noisy] / 4).mean(), 0) ** 0.5
        relative_error = 2 / (2 * len(deviations) * is_noisy.sum()) ** 0.5
        low, high = value * max(1 - relative_error, 0), power**0.5 * (1 + relative_error)
    is_determined = high <= (1.25 if is_bounded.any() else 1.5) * low
    return float(value) if is_determined else None, [
        min(float(x), MAX_RESET_NOISE) for x in (low, high)
    ]
