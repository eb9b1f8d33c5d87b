"""Pass recordings through a task's own `step`, for its observations, rewards and terminations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from uarl.datasets.simulation.recordings import Recording
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.simulation.stepping import is_success
from uarl.datasets.storage.dataset import Dataset, concatenate_datasets, flatten_observation
from uarl.datasets.storage.errors import require


@dataclass(frozen=True)
class ControlMap:
    """controls = actions @ matrix + offset, as measured in the task's first state."""

    matrix: np.ndarray
    offset: np.ndarray


def step_to_state(
    simulator: Simulator, action: np.ndarray, state: np.ndarray
) -> tuple[np.ndarray, float, bool, bool]:
    """`env.step`, with the physics replaced by a jump to `state`, which is [qpos, qvel].

    Returns the observation, the reward, and whether the episode terminated and succeeded.
    """
    core, controls = simulator.core, []

    def set_state(control: np.ndarray, substep_count: int) -> None:
        controls.append(control)
        core.data.ctrl[:], core.data.time = control, core.data.time + substep_count * timestep
        core.data.qpos[:], core.data.qvel[:] = state[: core.model.nq], state[core.model.nq :]
        mujoco.mj_forward(core.model, core.data)

    timestep, core._step_mujoco_simulation = core.model.opt.timestep, set_state
    try:
        observation, reward, terminated, _, info = simulator.env.step(action)
    finally:
        del core._step_mujoco_simulation
    message = "does not call do_simulation() in step(), so recordings cannot be replayed in it"
    require(controls, f"env {simulator.env_id} {message}")
    return flatten_observation(observation), float(reward), terminated, is_success(info)


def measure_control_map(simulator: Simulator) -> ControlMap:
    low, high = np.nan_to_num([simulator.low, simulator.high], neginf=-1, posinf=1)
    middle, steps, controls = (low + high) / 2, (high - low) / 8, []
    for action in middle + np.r_[[0 * steps], np.diag(steps)]:
        simulator.reset({}, seed=0)
        data = simulator.core.data
        step_to_state(simulator, action, np.r_[data.qpos, data.qvel])
        controls.append(data.ctrl.copy())
    matrix = (np.array(controls[1:]) - controls[0]) / steps[:, None]
    return ControlMap(matrix, controls[0] - middle @ matrix)


def resample_recording(simulator: Simulator, recording: Recording) -> tuple[np.ndarray, np.ndarray]:
    """[qpos, qvel] and the controls, at the task's rate. A missing velocity is a difference."""
    model, period, times = simulator.core.model, simulator.control_period, recording.times
    grid = np.arange(times[0], times[-1] + 1e-6 * period, period)

    def interpolate(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.interp(grid, times, column) for column in values.T])

    qpos = np.ascontiguousarray(interpolate(recording.qpos))
    if recording.qvel is None:
        qvel = np.zeros((len(grid), model.nv))
        for velocity, previous, current in zip(qvel[1:], qpos, qpos[1:]):
            mujoco.mj_differentiatePos(model, velocity, period, previous, current)
    else:
        qvel = interpolate(recording.qvel)
    held = np.searchsorted(times, grid + 1e-6 * period, "right") - 1
    return np.hstack([qpos, qvel]), recording.ctrl[held]


def replay_recordings(simulator: Simulator, recordings: list[Recording]) -> Dataset:
    """The transitions that the task would have reported. Its rules decide where episodes end."""
    control_map = measure_control_map(simulator)
    episodes: list[Dataset] = []
    for recording in recordings:
        states, controls = resample_recording(simulator, recording)
        actions = (controls - control_map.offset) @ np.linalg.pinv(control_map.matrix)
        episodes += _replay_episodes(simulator, states, actions.clip(simulator.low, simulator.high))
    require(
        episodes,
        f"no recording lasts two steps of env {simulator.env_id} without meeting its termination "
        "rule: check the order, signs and zero positions of the columns",
    )
    succeeded = [each.metadata["succeeded"] for each in episodes]
    return concatenate_datasets(episodes, succeeded=succeeded, is_replayed=True)


def _replay_episodes(
    simulator: Simulator, states: np.ndarray, actions: np.ndarray
) -> Iterator[Dataset]:
    """After a termination, a new episode starts at the first state that is not terminal."""
    first = 0
    while first + 1 < len(states):
        simulator.reset({}, seed=0)
        # A step may read the previous state, so the first one only moves to the start.
        steps: list[tuple[Any, ...]] = [step_to_state(simulator, actions[first], states[first])]
        simulator.core.data.time = 0
        while not steps[-1][2] and (row := first + len(steps)) < len(states):
            steps.append(step_to_state(simulator, actions[row - 1], states[row]))
        observations, rewards, terminals, successes = map(np.array, zip(*steps))
        if count := len(steps) - 1:
            yield Dataset(
                observations=observations[:-1].astype(np.float32),
                actions=actions[first : first + count].astype(np.float32),
                rewards=rewards[1:].astype(np.float32),
                next_observations=observations[1:].astype(np.float32),
                terminals=terminals[1:],
                timeouts=(np.arange(count) == count - 1) & ~terminals[1:],
                metadata={"succeeded": bool(successes[-1])},
            )
        first += len(steps)
