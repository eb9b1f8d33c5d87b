"""Identify parameters from hardware recordings, where one step's signal is below the noise."""

from dataclasses import replace

import numpy as np

from uarl.datasets.identification.estimates import make_estimates
from uarl.datasets.identification.estimator import Estimator
from uarl.datasets.identification.fitting import (
    RESIDUAL_FLOOR,
    Fit,
    drop_ineffective,
    list_candidates,
)
from uarl.datasets.identification.predictor import Rows
from uarl.datasets.identification.recorded_scenarios import (
    RecordedScenarios,
    estimate_disturbances,
    estimate_sensors,
)
from uarl.datasets.identification.result import HeldOutWindows, Identification
from uarl.datasets.identification.uncertainty import (
    compute_model_error_factor,
    estimate_uncertainty,
)
from uarl.datasets.identification.windows import CHECKPOINT_COUNT, WindowPredictor, WindowStart
from uarl.datasets.simulation.recordings import Recording, get_coordinate_names
from uarl.datasets.simulation.rollout import THREAD_POOLS

MAX_WINDOWS = 240  # that are fitted, and that are held out
MIN_WINDOWS = 12
HELD_OUT_PERIOD = 5  # every fifth window is held out
MAX_ITERATIONS = 6
MAX_RELATIVE_ERROR = 0.2  # held-out error, as a fraction of the motion within a window
MAX_STALE_ERROR_RATIO = 0.75  # of the errors with and without a delay of one sample
PLOTTED_WINDOWS, PLOTTED_POINTS = 4, 20


def identify_recordings(
    env_id: str, recordings: list[Recording], thread_count: int = 1, with_scenarios: bool = False
) -> Identification:
    """`with_scenarios` also estimates what the gate simulates, which reads the whole log."""
    predictor = WindowPredictor(env_id, thread_count, MAX_WINDOWS)
    starts = predictor.list_starts(recordings, predictor.seconds)
    if len(starts) < MIN_WINDOWS:
        return Identification(
            f"the recordings have {len(starts)} windows of {predictor.seconds:.2g} s with no gap; "
            f"log at least {MIN_WINDOWS}",
            has_run=False,
        )
    notes = []
    with THREAD_POOLS.limit(limits=1, user_api="blas"):
        starts, held_out = _split_starts(predictor, starts)
        fit = _fit_windows(predictor, predictor.read_windows(starts))
        if _has_stale_readings(predictor, starts, fit.offsets):
            intervals = np.concatenate([np.diff(each.times) for each in recordings])
            period = predictor.period if with_scenarios else float(np.median(intervals))
            recordings = [_set_loop_period(each, period) for each in recordings]
            starts = predictor.list_starts(recordings, predictor.seconds)
            starts, held_out = _split_starts(predictor, starts)
            fit = _fit_windows(predictor, predictor.read_windows(starts))
            notes.append(f"the delay grows with the loop's period, and is given for {period:.2g} s")
        uncertainty = estimate_uncertainty(fit)
        errors = _measure_errors(predictor, held_out, fit.offsets)
    problem = None
    if not errors.identified_rmse < MAX_RELATIVE_ERROR * errors.motion_rms:
        problem = (
            f"the best fit misses held-out positions by {errors.identified_rmse:.3g} after "
            f"{errors.seconds:.2g} s, in which they move by {errors.motion_rms:.3g}. Check the "
            "order, signs and units of the columns, that the robot moves in the log, and that "
            "nothing outside the model touches it"
        )
    scenarios = None
    if with_scenarios and not problem:
        sensors = estimate_sensors(predictor, starts)
        sequences = estimate_disturbances(env_id, recordings, fit.offsets, thread_count)
        ends = np.cumsum([*map(len, sequences)])
        scenarios = RecordedScenarios(
            parameters=predictor.parameters,
            offsets=fit.offsets,
            offset_factor=compute_model_error_factor(fit, uncertainty),
            sensors=sensors,
            horizon=predictor.simulator.horizon,
            episode_rows=np.split(np.arange(ends[-1]), ends[:-1]),
            velocity_offsets=np.concatenate(sequences),
        )
        notes += [f"velocities lag by {sensors.velocity_lag:.2g} s"] * (sensors.velocity_lag > 5e-4)
        notes.append("the task's own resets are assumed")
    return Identification(
        problem=problem,
        episode_count=len(recordings),
        estimates=make_estimates(fit, uncertainty),
        unidentifiable=uncertainty.unidentifiable,
        notes=notes,
        scenarios=scenarios,
        held_out=errors,
    )


def _split_starts(
    predictor: WindowPredictor, starts: list[WindowStart]
) -> tuple[list[WindowStart], list[WindowStart]]:
    """Those to fit, and those to hold out."""
    fitted = [each for index, each in enumerate(starts) if index % HELD_OUT_PERIOD != 2]
    return _sample_starts(predictor, fitted), _sample_starts(predictor, starts[2::HELD_OUT_PERIOD])


def _set_loop_period(recording: Recording, period: float) -> Recording:
    """Make the model's delay that of a loop at `period`, if readings are one sample old."""
    return replace(recording, control_lag=recording.sample_interval - period)


def _has_stale_readings(
    predictor: WindowPredictor, starts: list[WindowStart], offsets: np.ndarray
) -> bool:
    """Whether readings are one sample old, as where a motor replies to each command with its state.

    Only recordings at different rates can tell that from a fixed delay.
    """
    recordings = {id(start.recording): start.recording for start in starts}
    intervals = {key: each.sample_interval for key, each in recordings.items()}
    period = float(np.median([intervals[id(start.recording)] for start in starts]))
    lagged = {
        key: _set_loop_period(each, period)
        for key, each in recordings.items()
        if abs(intervals[key] - period) > 2 * predictor.model.opt.timestep
    }
    plain = [start for start in starts if id(start.recording) in lagged]
    if len(plain) < MIN_WINDOWS // 3:
        return False
    errors = []
    for each in (plain, [replace(x, recording=lagged[id(x.recording)]) for x in plain]):
        windows = predictor.read_windows(each)
        errors.append(np.abs(predictor.predict(windows, offsets) - windows.next_states).mean())
    return bool(errors[1] < MAX_STALE_ERROR_RATIO * errors[0])


def _sample_starts(predictor: WindowPredictor, starts: list[WindowStart]) -> list[WindowStart]:
    """At most MAX_WINDOWS, in time order, favouring those in which the robot moves."""

    def measure_motion(start: WindowStart) -> float:
        times = start.recording.times
        last = np.searchsorted(times, times[start.index] + predictor.seconds)
        return float(np.linalg.norm(np.ptp(start.recording.qpos[start.index : last + 1], axis=0)))

    motions = np.array([measure_motion(start) for start in starts])
    moving = np.flatnonzero(motions >= 0.1 * np.quantile(motions, 0.95))
    indices = np.random.default_rng(0).permutation(moving)[:MAX_WINDOWS]
    return [starts[index] for index in np.sort(indices)]


def _get_displacements(windows: Rows) -> np.ndarray:
    position_count = windows.next_states.shape[1] // CHECKPOINT_COUNT
    return windows.next_states - np.tile(windows.states[:, :position_count], CHECKPOINT_COUNT)


def _fit_windows(predictor: WindowPredictor, windows: Rows) -> Fit:
    floor = RESIDUAL_FLOOR * (np.sqrt(np.square(_get_displacements(windows)).mean(0)) + 1e-6)
    estimator = Estimator(predictor, windows, floor)
    # Hardware is under the model's gravity. A free multiplier would only stand in for inertias.
    candidates = np.setdiff1d(list_candidates(predictor), predictor.names.index("gravity"))
    offsets, free = estimator.search_multipliers(["action_delay"]), candidates
    error = estimator.compute_error(offsets)
    for _ in range(MAX_ITERATIONS):
        linearization, previous, previous_error = estimator.linearize(offsets, free), offsets, error
        offsets = estimator.update_changes(linearization)
        free, error = (
            drop_ineffective(predictor, free, linearization),
            estimator.compute_error(offsets),
        )
        if previous_error - error < (0.03 if np.array_equal(offsets != 0, previous != 0) else 0.01):
            break
    precise = estimator.linearize(offsets, np.flatnonzero(offsets))
    residuals = estimator.compute_residuals(offsets)
    return Fit(
        predictor, windows, residuals, offsets, None, candidates, estimator, linearization, precise
    )


def _measure_errors(
    predictor: WindowPredictor, starts: list[WindowStart], offsets: np.ndarray
) -> HeldOutWindows:
    windows, position_count = predictor.read_windows(starts), predictor.model.nq
    steps = np.unique(np.linspace(0, predictor.step_count, PLOTTED_POINTS + 1).round().astype(int))[
        1:
    ]
    logged = np.array([predictor.interpolate_positions(start, steps) for start in starts])
    nominal, identified = (
        predictor.simulate(windows, each, steps) for each in (0 * offsets, offsets)
    )
    shown = np.unique(np.linspace(0, len(starts) - 1, PLOTTED_WINDOWS).astype(int))
    curves = {"logged": logged, "nominal": nominal, "identified": identified}

    def compute_rmse(positions: np.ndarray) -> float:
        return float(np.sqrt(np.square(positions - logged[:, -1]).mean()))

    return HeldOutWindows(
        seconds=predictor.seconds,
        count=len(starts),
        motion_rms=compute_rmse(windows.states[:, :position_count]),
        nominal_rmse=compute_rmse(nominal[:, -1]),
        identified_rmse=compute_rmse(identified[:, -1]),
        names=get_coordinate_names(predictor.model, "qpos"),
        times=(steps * predictor.model.opt.timestep).tolist(),
        examples={label: values[shown].round(5).tolist() for label, values in curves.items()},
    )
