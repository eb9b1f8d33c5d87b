"""The identified system as a distribution: the log's physics, sensor noise and disturbances."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import binary_dilation

from uarl.datasets.identification.correction import Correction
from uarl.datasets.identification.diagnostics import Diagnosis
from uarl.datasets.identification.fitting import Fit
from uarl.datasets.simulation.distribution import Scenario
from uarl.datasets.simulation.parameters import Parameter, Physics

MAX_DISTURBANCE_GAIN = 1.25  # a few logged episodes underestimate the largest disturbance
MAX_CORRECTION_GAIN = 2.0  # and a regression underestimates the model error


@dataclass(frozen=True)
class LoggedScenarios:
    """Each sampled episode follows logged ones, joined end to end until it reaches `horizon`."""

    parameters: list[Parameter]
    offsets: np.ndarray
    offset_factor: np.ndarray  # as `Uncertainty.factor`
    varying: list[int]
    reset_noise: Physics
    sensor_noise_std: np.ndarray | None  # for each observation column
    horizon: int
    episode_rows: list[np.ndarray]
    local_offsets: np.ndarray  # this and the next two have one entry for each logged row
    state_offsets: np.ndarray
    dropouts: np.ndarray
    correction: Correction | None = None  # for model error that depends on the state

    def sample(self, rng: np.random.Generator) -> Scenario:
        offsets = self.offsets + self.offset_factor @ rng.standard_normal(
            self.offset_factor.shape[1]
        )
        rows, first_length = sample_logged_rows(self.episode_rows, self.horizon, rng)
        schedule = self._extend_schedule(self.local_offsets[rows[:first_length]], rng)
        steps = 1 + np.flatnonzero(np.diff(schedule, axis=0).any(1))
        gain = rng.uniform(1, MAX_DISTURBANCE_GAIN)
        return Scenario(
            physics=self._get_physics(offsets, schedule[0]),
            physics_changes={
                int(step): self._get_physics(offsets, schedule[step]) for step in steps
            },
            sensor_noise_std=self.sensor_noise_std,
            state_offsets=gain * self.state_offsets[rows] if self.state_offsets.any() else None,
            dropouts=self.dropouts[rows] if self.dropouts.any() else None,
            correction=self.correction,
            correction_gain=rng.uniform(1, MAX_CORRECTION_GAIN),
        )

    def _extend_schedule(self, schedule: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An episode that ended early would have met the changes that longer ones show."""
        while len(schedule) < self.horizon:
            longer = [rows for rows in self.episode_rows if len(rows) > len(schedule)]
            if not longer:
                break
            other = self.local_offsets[longer[rng.integers(len(longer))][: self.horizon]]
            has_changed = (other != other[0]).any(1, keepdims=True)
            is_pending = (schedule[-1] == schedule[0]).all()
            continuation = np.where(has_changed & is_pending, other, schedule[-1])
            schedule = np.r_[schedule, continuation[len(schedule) :]]
        return schedule

    def _get_physics(self, offsets: np.ndarray, local_offsets: np.ndarray) -> Physics:
        offsets = offsets.copy()
        offsets[self.varying] += local_offsets
        pairs = zip(self.parameters, offsets)
        return {
            each.name: each.decode(offset) for each, offset in pairs if offset
        } | self.reset_noise


def sample_logged_rows(
    episode_rows: list[np.ndarray], horizon: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """`horizon` rows of random episodes joined end to end, and the first episode's length."""
    episodes = [episode_rows[rng.integers(len(episode_rows))]]
    while sum(map(len, episodes)) < horizon:
        episodes.append(episode_rows[rng.integers(len(episode_rows))])
    start = rng.integers(max(len(episodes[0]) - horizon, 0) + 1)  # in a long recording
    return np.concatenate(episodes)[start : start + horizon], len(episodes[0])


def make_logged_scenarios(
    fit: Fit, diagnosis: Diagnosis, offset_factor: np.ndarray, reset_noise: Physics
) -> LoggedScenarios:
    predictor, rows, sensor_noise_std = fit.predictor, fit.rows, None
    is_dropout = diagnosis.is_dropout | _find_logged_dropouts(rows.controls[:, -1])
    is_excluded = binary_dilation(diagnosis.is_dropout, iterations=2)
    if fit.noise_std is None:  # all that is above rounding error
        state_offsets = fit.residuals * (np.abs(fit.residuals) > 10 * fit.estimator.floor)
    else:  # the rows beside an outlier may hold the weaker part of the same event
        is_event = binary_dilation(
            diagnosis.is_disturbed, iterations=2 * (predictor.period < 0.02) or 1
        )
        state_offsets = fit.residuals * is_event[:, None]
        sensor_noise_std = np.zeros(predictor.simulator.observation_size)
        sensor_noise_std[predictor.state_map.columns] = fit.noise_std
    return LoggedScenarios(
        parameters=predictor.parameters,
        offsets=fit.offsets,
        offset_factor=offset_factor,
        varying=predictor.varying,
        reset_noise=reset_noise,
        sensor_noise_std=sensor_noise_std,
        horizon=predictor.simulator.horizon,
        episode_rows=np.split(np.arange(len(rows)), np.flatnonzero(rows.steps == 0)[1:]),
        local_offsets=rows.local_offsets,
        state_offsets=state_offsets * ~is_excluded[:, None],
        dropouts=is_dropout,
    )


def _find_logged_dropouts(controls: np.ndarray) -> np.ndarray:
    """Rows of exact zeros, from a controller that otherwise never commands an exact zero."""
    is_zero = ~controls.any(1)
    is_isolated = 0 < is_zero.mean() < 0.25 and np.mean(controls[~is_zero] == 0) < 0.01
    is_continuous = len(np.unique(controls[:, 0])) > 20
    return is_zero & is_isolated & is_continuous
