"""Identify a task's parameters from a log. docs/identification.md gives the reasoning."""

from dataclasses import replace

import numpy as np

from uarl.datasets.identification.correction import fit_correction
from uarl.datasets.identification.diagnostics import diagnose_residuals, get_column_names
from uarl.datasets.identification.estimates import make_estimates, make_noise_estimate
from uarl.datasets.identification.fitting import Fit, fit_rows
from uarl.datasets.identification.initial_states import analyze_initial_states
from uarl.datasets.identification.log_errors import (
    find_action_error,
    find_column_error,
    find_dropped_frames,
)
from uarl.datasets.identification.logged_scenarios import LoggedScenarios, make_logged_scenarios
from uarl.datasets.identification.predictor import (
    OneStepPredictor,
    find_control_mode,
)
from uarl.datasets.identification.result import Identification
from uarl.datasets.identification.screening import screen_episodes
from uarl.datasets.identification.uncertainty import estimate_uncertainty
from uarl.datasets.simulation.rollout import THREAD_POOLS
from uarl.datasets.simulation.state_map import get_state_map
from uarl.datasets.storage.dataset import Dataset

MIN_USABLE_ROWS = 10


def identify_physics(env_id: str, log: Dataset, thread_count: int = 1) -> Identification:
    reason = f"the state of {env_id} cannot be rebuilt from its observations"
    if get_state_map(env_id):
        reason = f"replaying {env_id}'s own episodes from their states does not reproduce them"
        if mode := find_control_mode(env_id):
            with THREAD_POOLS.limit(limits=1, user_api="blas"):
                return _identify(OneStepPredictor(env_id, thread_count), log, mode == "replayed")
    return Identification(f"the physics check did not run: {reason}", has_run=False)


def _identify(predictor: OneStepPredictor, log: Dataset, replays_controls: bool) -> Identification:
    log = screen_episodes(predictor, log, replays_controls)
    rows = predictor.read_rows(log, replays_controls)
    if rows.is_usable.sum() < MIN_USABLE_ROWS:
        reason = f"the log has under {MIN_USABLE_ROWS} transitions with no clipped velocity"
        unclipped = replace(rows, is_clipped=np.zeros_like(rows.is_clipped))
        problem = find_column_error(predictor, unclipped)
        return Identification(problem or f"the physics check did not run: {reason}", has_run=False)
    if problem := find_column_error(predictor, rows):
        return Identification(problem, episode_count=log.episode_count)

    fit = fit_rows(predictor, rows)
    diagnosis, uncertainty = diagnose_residuals(fit), estimate_uncertainty(fit)
    problem = find_dropped_frames(fit, diagnosis.is_disturbed)
    if diagnosis.mismatch and not problem:
        problem = find_action_error(fit) or diagnosis.mismatch
    noise_std = np.zeros(len(fit.spread)) if fit.noise_std is None else fit.noise_std
    initial_states = analyze_initial_states(predictor, rows, noise_std)
    estimates = make_estimates(fit, uncertainty) | make_noise_estimate(predictor, initial_states)

    notes, reset_noise = [], {}
    if "noise" in estimates:  # an upper bound that only reflects sensor noise is not used
        noise = estimates["noise"]
        reset_noise["noise"] = min(
            noise.bounds[1], max(1.25 * noise.bounds[0], noise.parameter.nominal)
        )
    delay_steps = (
        estimates["action_delay"].value / predictor.period if "action_delay" in estimates else 0
    )
    if delay_steps > 0.5 and abs(delay_steps - round(delay_steps)) < 0.01:
        notes.append(
            "the delay is a whole number of steps: check that actions are not logged early"
        )
    if not initial_states.episode_count:
        notes.append("episodes start in mid-motion, so the task's own resets are assumed")
    scenarios: LoggedScenarios | None = None
    is_correctable = problem == diagnosis.mismatch and not diagnosis.has_wrong_limb
    if not problem:
        scenarios = make_logged_scenarios(fit, diagnosis, uncertainty.factor, reset_noise)
    elif is_correctable and (corrected := fit_correction(fit, log)):
        # The remaining residuals are replayed in full, and they include the sensor noise.
        scenarios = make_logged_scenarios(fit, diagnosis, uncertainty.factor, reset_noise)
        scenarios = replace(
            scenarios, correction=corrected[0], state_offsets=corrected[1], sensor_noise_std=None
        )
    return Identification(
        problem=problem,
        episode_count=log.episode_count,
        estimates=estimates,
        unidentifiable=uncertainty.unidentifiable,
        sensor_noise=float(np.median(noise_std / (rows.states.std(0) + 1e-9))),
        disturbed_fraction=float(np.mean(diagnosis.is_disturbed | diagnosis.is_dropout)),
        residuals=_summarize_residuals(fit),
        initial_states=initial_states,
        notes=notes,
        scenarios=scenarios,
    )


def _summarize_residuals(fit: Fit) -> dict[str, list[float]]:
    """Each column's median residual as a fraction of a step's spread: nominal, then identified."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(fit.rows.is_usable))[:500]
    rows = fit.rows[indices]
    nominal = fit.predictor.predict(
        replace(rows, local_offsets=0 * rows.local_offsets), 0 * fit.offsets
    )
    medians = (
        np.median(np.abs([rows.next_states - nominal, fit.residuals[indices]]), 1) / fit.spread
    )
    return dict(zip(get_column_names(fit.predictor), medians.T.tolist()))
