"""Predict short open-loop windows of hardware recordings, from their first logged state."""

import math
from dataclasses import dataclass, replace

import mujoco
import numpy as np
from numpy.polynomial import polynomial

from uarl.datasets.identification.predictor import Predictor, Rows
from uarl.datasets.simulation.delay import delay_controls
from uarl.datasets.simulation.recordings import Recording
from uarl.datasets.simulation.state_map import StateMap

WINDOW_SECONDS = 0.2
FLOATING_WINDOW_SECONDS = 0.06  # contacts make a floating robot's longer windows chaotic
CHECKPOINT_COUNT = 3  # times in a window at which positions are compared
VELOCITY_SAMPLES, VELOCITY_SECONDS = 2, 0.008  # on each side, to estimate a missing velocity


@dataclass(frozen=True)
class WindowStart:
    recording: Recording
    index: int


class WindowPredictor(Predictor):
    """One of its `Rows` is a window: `states` is [qpos, qvel] at the start, `next_states` has qpos
    at each checkpoint, and `controls` has one entry for each physics step."""

    def __init__(self, env_id: str, thread_count: int, batch_size: int, seconds: float = 0) -> None:
        super().__init__(env_id, thread_count, batch_size)
        model, timestep = self.model, self.model.opt.timestep
        indices = np.arange(model.nq + model.nv)
        self.state_map = StateMap(indices, indices, np.full(len(indices), np.inf), model.nq)
        is_floating = (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE).any()
        seconds = seconds or (FLOATING_WINDOW_SECONDS if is_floating else WINDOW_SECONDS)
        self.step_count = max(round(seconds / timestep), CHECKPOINT_COUNT)
        self.seconds = self.step_count * timestep
        fractions = np.arange(1, CHECKPOINT_COUNT + 1) / CHECKPOINT_COUNT
        self.checkpoints = np.round(fractions * self.step_count).astype(int)
        self.history_count = math.ceil(self.max_delay / timestep) + 1

    def list_starts(self, recordings: list[Recording], stride: float) -> list[WindowStart]:
        """Windows `stride` seconds apart, each with the earlier controls that a delay needs."""
        starts = []
        for recording in recordings:
            times = recording.times
            grid = np.arange(times[0] + self.max_delay, times[-1] - self.seconds, stride)
            indices = np.unique(np.searchsorted(times, grid).clip(VELOCITY_SAMPLES))
            indices = indices[indices < len(times) - VELOCITY_SAMPLES]
            fitting = indices[times[indices] + self.seconds <= times[-1]]
            starts += [WindowStart(recording, int(index)) for index in fitting]
        return starts

    def read_windows(self, starts: list[WindowStart]) -> Rows:
        states, targets, controls = map(np.array, zip(*map(self._read_window, starts)))
        count = len(starts)
        windows = Rows(
            states=states,
            next_states=targets,
            controls=controls,
            is_clipped=np.zeros((count, 2, 1), bool),
            is_valid=np.ones(count, bool),
            is_continued=np.zeros(count, bool),
            episodes=np.arange(count),
            steps=np.zeros(count, int),
            local_offsets=np.zeros((count, 0)),
            simulator_states=np.broadcast_to(self.initial_state, (count, self.batch.nstate)),
            forces=np.zeros((count, self.forces.shape[1])),
        )
        self.predict(windows, np.zeros(len(self.names)))
        return replace(windows, forces=self.forces[:count].copy())

    def predict(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        return self.simulate(rows, offsets, self.checkpoints).reshape(len(rows), -1)

    def simulate(self, rows: Rows, offsets: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """(windows, steps, nq): the positions after each of `steps`, which increase."""
        count, batch, nq = len(rows), self.batch, self.model.nq
        delays = np.full(count, self._apply_offsets(offsets, np.zeros(0)))
        controls = delay_controls(rows.controls, delays, self.step_count)
        batch.state[:count] = rows.simulator_states
        batch.state[:count, 1 : 1 + rows.states.shape[1]] = rows.states
        positions = []
        for first, last in zip([0, *steps], steps):
            segment = np.ascontiguousarray(controls[:, first:last])
            batch.rollout(int(last - first), segment, record=(), ids=np.arange(count))
            positions.append(batch.state[:count, 1 : 1 + nq].copy())
        return np.nan_to_num(np.stack(positions, 1)).clip(-1e3, 1e3)

    def interpolate_positions(self, start: WindowStart, steps: np.ndarray) -> np.ndarray:
        from scipy.interpolate import CubicSpline  # it adds 0.3 s to every command's start

        recording, time = start.recording, start.recording.times[start.index]
        rows = self._get_rows(recording, time, time + self.seconds, 2)
        spline = CubicSpline(recording.times[rows], recording.qpos[rows])
        return spline(time + steps * self.model.opt.timestep)

    def _read_window(self, start: WindowStart) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        recording, index, timestep = start.recording, start.index, self.model.opt.timestep
        steps = np.arange(-self.history_count, self.step_count + 1)
        edges = recording.times[index] + timestep * steps - recording.control_lag
        rows = self._get_rows(recording, edges[0], edges[-1], 1)
        # Each physics step gets the mean of the controls that were held during it.
        times, held = (
            np.r_[edges[0] - 1, recording.times[rows], edges[-1] + 1],
            recording.ctrl[rows],
        )
        impulses = np.cumsum(np.diff(times)[:, None] * np.r_[held[:1], held], axis=0)
        impulses = np.r_[0 * held[:1], impulses]
        controls = np.column_stack([np.diff(np.interp(edges, times, x)) for x in impulses.T])
        qvel = self.fit_local_curve(start)[1] if recording.qvel is None else recording.qvel[index]
        targets = self.interpolate_positions(start, self.checkpoints)
        return np.r_[recording.qpos[index], qvel], targets.ravel(), controls / timestep

    def fit_local_curve(self, start: WindowStart) -> np.ndarray:
        """(3, nv): the offset from the logged position, the velocity and the acceleration of a
        cubic fitted to the nearby positions."""
        recording, time = start.recording, start.recording.times[start.index]
        rows = self._get_rows(
            recording, time - VELOCITY_SECONDS, time + VELOCITY_SECONDS, VELOCITY_SAMPLES
        )
        displacements = np.zeros((len(recording.times[rows]), self.model.nv))
        for displacement, qpos in zip(displacements, recording.qpos[rows]):
            origin = recording.qpos[start.index].copy()
            mujoco.mj_differentiatePos(self.model, displacement, 1, origin, qpos.copy())
        cubic = polynomial.polyfit(recording.times[rows] - time, displacements, 3)
        # MuJoCo's Euler integrators move by the velocity at the end of a step.
        is_euler = self.model.opt.integrator != mujoco.mjtIntegrator.mjINT_RK4
        lag = is_euler * self.model.opt.timestep / 2
        velocity = polynomial.polyval(-lag, polynomial.polyder(cubic))
        return np.array([cubic[0], velocity, 2 * cubic[2]])

    @staticmethod
    def _get_rows(recording: Recording, first_time: float, last_time: float, margin: int) -> slice:
        first, last = np.searchsorted(recording.times, [first_time, last_time])
        return slice(max(first - margin, 0), last + margin + 1)
