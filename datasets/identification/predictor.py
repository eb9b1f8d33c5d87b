"""Predict each logged transition: set the logged state, apply the logged action, and step."""

import copy
import math
from dataclasses import dataclass, fields, replace
from functools import cache

import mujoco
import numpy as np
from mujoco.batch import Batch

from uarl.datasets.identification.geometry import GEOMETRY_FIELDS, make_geometry_parameters
from uarl.datasets.simulation.delay import delay_controls
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.log_replay import set_logged_state
from uarl.datasets.simulation.parameters import Physics, get_field
from uarl.datasets.simulation.policy_loading import make_uniform_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.simulation.state_map import StateMap, get_state_map
from uarl.datasets.storage.dataset import Dataset

BATCH_SIZE = 2048
MAX_DELAY_STEPS, MAX_DELAY_SECONDS = 3, 0.04  # the larger of the two bounds the identified delay


@dataclass(frozen=True)
class Rows:
    """Logged transitions. A state has the columns of the task's StateMap."""

    states: np.ndarray  # a clipped velocity is replaced by its prediction from the previous row
    next_states: np.ndarray
    controls: np.ndarray  # (rows, history, actuators), the row's own control last
    is_clipped: np.ndarray  # (rows, 2, columns), for `states` and `next_states`
    is_valid: np.ndarray  # `next_states` is known
    is_continued: np.ndarray  # the following row starts at `next_states`
    episodes: np.ndarray
    steps: np.ndarray
    local_offsets: np.ndarray  # (rows, varying parameters), added to the shared offsets
    simulator_states: np.ndarray  # what the log lacks: delay buffers, activations and warm starts
    forces: np.ndarray  # of each actuator

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(getattr(self, field.name)[index] for field in fields(self)))

    @property
    def is_usable(self) -> np.ndarray:
        return self.is_valid & ~self.is_clipped.any((1, 2))


class Predictor:
    """An `offsets` argument has one `Parameter.encode` value for each of `parameters`."""

    state_map: StateMap

    def __init__(self, env_id: str, thread_count: int, batch_size: int) -> None:
        self.simulator = get_simulator(env_id)
        assert self.simulator.space is not None
        self.space = self.simulator.space
        self.model = model = copy.copy(self.space.nominal_model)
        self.geometry = make_geometry_parameters(model)
        self.parameters = [*self.space.parameters.values(), *self.geometry]
        self.names = [parameter.name for parameter in self.parameters]
        self.varying: list[int] = []  # the parameter of each column of `Rows.local_offsets`
        self.period, self.substep_count = (
            self.simulator.control_period,
            self.simulator.substep_count,
        )
        self.max_delay = max(MAX_DELAY_STEPS * self.period, MAX_DELAY_SECONDS)
        self.batch = Batch(model, batch_size, thread_count)
        self.forces = self.batch.bind("actuator_force")
        self.simulator.reset({}, seed=0)
        core, self.initial_state = self.simulator.core, np.zeros(self.batch.nstate)
        mujoco.mj_getState(
            core.model, core.data, self.initial_state, mujoco.mjtState.mjSTATE_INTEGRATION
        )
        self.initial_control = core.data.ctrl.copy()

    def get_physics(self, offsets: np.ndarray, local_offsets: np.ndarray | None = None) -> Physics:
        offsets = offsets.copy()
        if local_offsets is not None:
            offsets[self.varying] += local_offsets
        return {
            self.names[i]: self.parameters[i].decode(offsets[i]) for i in np.flatnonzero(offsets)
        }

    def _apply_offsets(self, offsets: np.ndarray, local_offsets: np.ndarray) -> float:
        """Set the model's parameters, and return the action delay in substeps."""
        physics = self.get_physics(offsets, local_offsets)
        for field in GEOMETRY_FIELDS:
            get_field(self.model, field)[:] = get_field(self.space.nominal_model, field)
        for parameter in self.geometry:
            if parameter.modifier and parameter.name in physics:
                parameter.modifier(self.model, physics[parameter.name])
        self.space.apply_physics(self.model, physics)
        self.batch.set_models(self.model)
        return min(physics.get("action_delay", 0.0), self.max_delay) / self.model.opt.timestep

    def predict(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        """The model's value of `rows.next_states`."""
        raise NotImplementedError


class OneStepPredictor(Predictor):
    def __init__(self, env_id: str, thread_count: int) -> None:
        super().__init__(env_id, thread_count, BATCH_SIZE)
        state_map = get_state_map(env_id)
        assert state_map is not None
        self.state_map = state_map
        self.state_columns = 1 + state_map.indices  # a state row is [time, qpos, qvel, ...]

    def read_rows(self, log: Dataset, replays_controls: bool) -> Rows:
        """With `replays_controls`, the task's `step` converts each action to MuJoCo's controls."""
        states = log.observations[:, self.state_map.columns].astype(float)
        next_states = log.next_observations[:, self.state_map.columns].astype(float)
        episode_rows = log.get_episode_rows()
        episodes = np.repeat(np.arange(len(episode_rows)), [*map(len, episode_rows)])
        steps = np.arange(len(log)) - log.get_episode_start_indices()[episodes]
        # Where a log holds two readings of one instant, use the same one on both sides of it.
        gaps = np.abs(next_states[:-1] - states[1:]).sum(1)
        max_gap = np.abs(next_states - states).sum(1).mean() / 2
        is_continued = np.r_[(gaps <= max_gap) & (steps[1:] > 0), False]
        next_states[is_continued] = states[1:][is_continued[:-1]]

        magnitudes, limits = np.abs(np.stack([states, next_states], 1)), self.state_map.limits
        is_log_clipped = not (magnitudes > 1.1 * limits).any()
        controls = self._replay_controls(log) if replays_controls else log.actions.astype(float)
        lags = np.arange(math.ceil(self.max_delay / self.period) + 1, -1, -1)
        history = controls[np.maximum(np.arange(len(log))[:, None] - lags, 0)]
        history[steps[:, None] < lags] = self.initial_control
        return Rows(
            states=states,
            next_states=next_states,
            controls=history,
            is_clipped=(magnitudes > 0.98 * limits) & is_log_clipped,
            is_valid=log.get_valid_transition_mask(),
            is_continued=is_continued,
            episodes=episodes,
            steps=steps,
            local_offsets=np.zeros((len(log), 0)),
            simulator_states=np.broadcast_to(self.initial_state, (len(log), self.batch.nstate)),
            forces=np.zeros((len(log), self.forces.shape[1])),
        )

    def _replay_controls(self, log: Dataset) -> np.ndarray:
        controls = np.empty((len(log), self.model.nu))
        for episode in log.get_episode_rows():
            self.simulator.reset({}, seed=0)
            for row in episode:
                set_logged_state(self.simulator, log.observations[row])
                self.simulator.step(log.actions[row])
                controls[row] = self.simulator.core.data.ctrl
        return controls

    def predict(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        predictions = np.empty_like(rows.states)
        for local_offsets, group in self._group_rows(rows.local_offsets):
            delay = self._apply_offsets(offsets, local_offsets)
            for start in range(0, len(group), BATCH_SIZE):
                indices = group[start : start + BATCH_SIZE]
                states = rows.simulator_states[indices]
                states[:, self.state_columns] = rows.states[indices]
                states = self._step(states, rows.controls[indices], delay)
                predictions[indices] = states[:, self.state_columns]
        return predictions

    def replay(self, rows: Rows, offsets: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Predict a whole log in time order, carrying unobserved state from each row to the next.

        Returns the rows with that state filled in, and their residuals.
        """
        states, predictions = rows.states.copy(), np.empty_like(rows.states)
        simulator_states, forces = rows.simulator_states.copy(), np.empty_like(rows.forces)
        for local_offsets, group in self._group_rows(rows.local_offsets):
            delay = self._apply_offsets(offsets, local_offsets)
            # Sequences advance in parallel. They are cut every 250 rows to occupy all threads, so
            # a row after a cut starts from the state that the previous call stored for it.
            is_linked = np.zeros(len(rows) + 1, bool)
            is_linked[group[1:]] = (np.diff(group) == 1) & rows.is_continued[group[:-1]]
            is_linked[:-1] &= rows.steps % 250 > 0
            heads = group[~is_linked[group]]
            for start in range(0, len(heads), BATCH_SIZE):
                indices = heads[start : start + BATCH_SIZE]
                while len(indices):
                    current = simulator_states[indices]
                    current[:, self.state_columns] = states[indices]
                    current = self._step(current, rows.controls[indices], delay)
                    predictions[indices] = current[:, self.state_columns]
                    forces[indices] = self.forces[: len(indices)]
                    has_next = rows.is_continued[indices]
                    indices = indices[has_next] + 1
                    simulator_states[indices] = current[has_next]
                    is_clipped, previous = rows.is_clipped[indices, 0], predictions[indices - 1]
                    states[indices] = np.where(is_clipped, previous, states[indices])
                    indices = indices[is_linked[indices]]
        residuals = (rows.next_states - predictions) * (
            rows.is_valid[:, None] & ~rows.is_clipped[:, 1]
        )
        return replace(
            rows, states=states, simulator_states=simulator_states, forces=forces
        ), residuals

    def _group_rows(self, local_offsets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each distinct row of `local_offsets`, with the indices at which it occurs."""
        if not local_offsets.any():
            return [(np.zeros(len(self.varying)), np.arange(len(local_offsets)))]
        values, labels = np.unique(local_offsets, axis=0, return_inverse=True)
        return [(value, np.flatnonzero(labels == label)) for label, value in enumerate(values)]

    def _step(self, states: np.ndarray, controls: np.ndarray, delay: float) -> np.ndarray:
        count, batch = len(states), self.batch
        batch.state[:count] = states
        if delay:
            timeline = np.repeat(controls, self.substep_count, axis=1)
            delayed = delay_controls(timeline, np.full(count, delay), self.substep_count)
            batch.rollout(self.substep_count, delayed, record=(), ids=np.arange(count))
        else:
            batch.bind("ctrl")[:count] = controls[:, -1]
            batch.step(np.arange(count), self.substep_count)
        return np.nan_to_num(batch.state[:count]).clip(-1e6, 1e6)


def compute_step_spread(rows: Rows) -> np.ndarray:
    """The standard deviation of each column's change in one step."""
    return (rows.next_states - rows.states)[rows.is_valid].std(0) + 1e-9


@cache
def find_control_mode(env_id: str) -> str | None:
    """How the predictor reproduces the task's own episodes, or None if it cannot.

    "direct" passes actions to MuJoCo unchanged; "replayed" has `env.step` convert them.
    """
    simulator, predictor = get_simulator(env_id), OneStepPredictor(env_id, 1)
    log = run_episodes(
        env_id, make_uniform_policy(simulator), ParameterDistribution({}), 6, [0], 1, 30
    )
    for mode in ("direct", "replayed")[len(simulator.low) != predictor.model.nu :]:
        rows = predictor.read_rows(log, mode == "replayed")
        errors = np.abs(predictor.replay(rows, np.zeros(len(predictor.names)))[1])
        if np.quantile((errors / compute_step_spread(rows)).max(1), 0.75) < 1e-3:
            return mode
    return None
