"""The system behind hardware recordings as a distribution: physics, sensors and disturbances."""

from dataclasses import dataclass

import mujoco
import numpy as np

from uarl.datasets.identification.logged_scenarios import MAX_DISTURBANCE_GAIN, sample_logged_rows
from uarl.datasets.identification.windows import WindowPredictor, WindowStart
from uarl.datasets.simulation.distribution import Scenario
from uarl.datasets.simulation.parameters import Parameter
from uarl.datasets.simulation.recording_replay import step_to_state
from uarl.datasets.simulation.recordings import Recording

DISTURBANCE_SECONDS = 0.02  # the resolution of the estimated forces, unless samples are sparser
BATCH_SIZE = 1024
ONE_SIGMA_QUANTILE = 0.683  # of the magnitude of a normal variable


@dataclass(frozen=True)
class SensorModel:
    noise_std: np.ndarray  # for each observation column
    velocity_lag: float  # seconds by which logged velocities trail the positions


@dataclass(frozen=True)
class RecordedScenarios:
    """Each sampled episode takes the disturbances of recordings, joined until it is long enough."""

    parameters: list[Parameter]
    offsets: np.ndarray
    offset_factor: np.ndarray  # as `Uncertainty.factor`, widened for the model's error
    sensors: SensorModel
    horizon: int
    episode_rows: list[np.ndarray]
    velocity_offsets: np.ndarray  # (control steps of all recordings, nv)
    correction = None  # the spread of the parameters stands for error that depends on the state

    def sample(self, rng: np.random.Generator) -> Scenario:
        deviations = self.offset_factor @ rng.standard_normal(self.offset_factor.shape[1])
        pairs = zip(self.parameters, self.offsets + deviations)
        physics = {each.name: each.decode(offset) for each, offset in pairs if offset}
        if self.sensors.velocity_lag:  # to a feedback loop, a late reading is a late action
            lag = rng.uniform(0, self.sensors.velocity_lag)
            physics["action_delay"] = physics.get("action_delay", 0.0) + lag
        rows, _ = sample_logged_rows(self.episode_rows, self.horizon, rng)
        return Scenario(
            physics,
            sensor_noise_std=self.sensors.noise_std,
            velocity_offsets=rng.uniform(1, MAX_DISTURBANCE_GAIN) * self.velocity_offsets[rows],
        )


def estimate_disturbances(
    env_id: str, recordings: list[Recording], offsets: np.ndarray, thread_count: int
) -> list[np.ndarray]:
    """For each recording, the change of velocity in each control step that the model misses.

    It is the second difference of a short window's position errors, in which an error of the
    initial velocity cancels. The windows overlap by half, so each push is counted once.
    """
    predictors: dict[float, WindowPredictor] = {}
    sequences = []
    for recording in recordings:
        interval = round(recording.sample_interval, 3)
        if (seconds := 2 * max(interval, DISTURBANCE_SECONDS)) not in predictors:
            predictors[seconds] = WindowPredictor(env_id, thread_count, BATCH_SIZE, seconds)
        predictor = predictors[seconds]
        steps = predictor.step_count // 2 * np.array([1, 2])
        stride = steps[0] * predictor.model.opt.timestep
        if len(starts := predictor.list_starts([recording], stride)) < 2:
            continue
        errors = np.concatenate(
            [
                _compute_position_errors(predictor, starts[i : i + BATCH_SIZE], offsets, steps)
                for i in range(0, len(starts), BATCH_SIZE)
            ]
        )
        accelerations = (errors[:, 1] - 2 * errors[:, 0]) / stride**2
        centers = recording.times[[start.index for start in starts]] + stride
        centers = np.r_[centers[0] - stride, centers, centers[-1] + stride]
        times = (centers[1:] + centers[:-1]) / 2
        impulses = np.cumsum(np.diff(times)[:, None] * accelerations, axis=0)
        grid = np.arange(recording.times[0], times[-1] + predictor.period, predictor.period)
        sequences.append(
            np.column_stack([np.diff(np.interp(grid, times, np.r_[0, x])) for x in impulses.T])
        )
    return sequences


def _compute_position_errors(
    predictor: WindowPredictor, starts: list[WindowStart], offsets: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """(windows, steps, nv): the displacement from each predicted position to the logged one."""
    predicted = predictor.simulate(predictor.read_windows(starts), offsets, steps)
    errors = np.zeros((len(starts), len(steps), predictor.model.nv))
    for start, window_errors, positions in zip(starts, errors, predicted):
        logged = predictor.interpolate_positions(start, steps)
        for error, source, target in zip(window_errors, positions, logged):
            mujoco.mj_differentiatePos(predictor.model, error, 1, source, target.copy())
    return errors


def estimate_sensors(predictor: WindowPredictor, starts: list[WindowStart]) -> SensorModel:
    """Compare the readings at `starts` with a smooth curve through the nearby positions."""
    curves = np.array([predictor.fit_local_curve(start) for start in starts])
    position_std = np.quantile(np.abs(curves[:, 0]), ONE_SIGMA_QUANTILE, axis=0)
    position_std *= 1.5  # the curve follows part of the noise
    velocity_std, lag = position_std * np.sqrt(2) / predictor.period, 0.0
    readings = [start.recording.qvel for start in starts]
    if logged := [
        (i, qvel[starts[i].index]) for i, qvel in enumerate(readings) if qvel is not None
    ]:
        indices, velocities = map(np.array, zip(*logged))
        errors, accelerations = velocities - curves[indices, 1], curves[indices, 2]
        lag = -np.sum(errors * accelerations) / (np.square(accelerations).sum() + 1e-12)
        lag = float(np.clip(lag, 0, predictor.max_delay))
        velocity_std = np.quantile(np.abs(errors + lag * accelerations), ONE_SIGMA_QUANTILE, axis=0)

    # The task's own step converts noise in the state to noise in the observation.
    simulator, rng, differences = predictor.simulator, np.random.default_rng(0), []
    action = np.clip(0.0, simulator.low, simulator.high)
    for start, curve in zip(starts, curves):
        qpos, observations = start.recording.qpos[start.index], []
        noisy_qpos, noisy_qvel = qpos.copy(), rng.normal(curve[1], velocity_std)
        mujoco.mj_integratePos(predictor.model, noisy_qpos, rng.normal(0, position_std), 1)
        for state in (np.r_[qpos, curve[1]], np.r_[noisy_qpos, noisy_qvel]):
            simulator.reset({}, seed=0)
            observations.append(step_to_state(simulator, action, state)[0])
        differences.append(observations[1] - observations[0])
    return SensorModel(np.quantile(np.abs(differences), ONE_SIGMA_QUANTILE, axis=0), lag)
