"""Which observation columns hold which coordinates of the MuJoCo state."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from uarl.datasets.simulation.simulator import Simulator, get_simulator
from uarl.datasets.storage.dataset import flatten_observation

PROBE_VELOCITY = 60.0  # above the limit of any task that clips the velocities it reports


@dataclass(frozen=True)
class StateMap:
    columns: np.ndarray  # of the observation
    indices: np.ndarray  # of the same values in [qpos, qvel]
    limits: np.ndarray  # the magnitude at which each column is clipped, or infinity
    position_count: int  # the columns before this index hold qpos


@cache
def get_state_map(env_id: str) -> StateMap | None:
    """None unless the observation holds every velocity, and all but two position coordinates."""
    simulator = get_simulator(env_id)
    if not simulator.space:
        return None
    observations, states = map(np.array, zip(*(_probe_step(simulator, seed) for seed in range(12))))
    is_equal = np.isclose(observations[:, None, :], states[:, :, None], rtol=1e-6, atol=1e-12)
    match_counts = is_equal.sum(0)  # (state coordinates, observation columns)
    indices = np.flatnonzero(match_counts.max(1) >= len(states) / 2)
    columns, model = match_counts[indices].argmax(1), simulator.core.model
    position_count = int(np.sum(indices < model.nq))
    if len(indices) - position_count < model.nv or position_count < model.nq - 2:
        return None
    limits = np.full(len(columns), np.inf)
    for dof in range(model.nv):
        observation, state = _probe_step(simulator, 0, dof)
        reported = np.abs(observation[columns])
        is_clipped = reported < np.abs(state[indices]) * (1 - 1e-5)
        limits[is_clipped] = reported[is_clipped]
    return StateMap(columns, indices, limits, position_count)


def _probe_step(simulator: Simulator, seed: int, fast_dof: int | None = None) -> list[np.ndarray]:
    """The observation and the state after a step from a perturbed initial state."""
    rng = np.random.default_rng(seed)
    simulator.reset({}, seed)
    data = simulator.core.data
    data.qpos[:] += rng.uniform(-0.01, 0.01, len(data.qpos))
    data.qvel[:] += rng.uniform(-0.1, 0.1, len(data.qvel))
    if fast_dof is not None:
        data.qvel[fast_dof] = PROBE_VELOCITY
    action = 0.1 * rng.uniform(simulator.low.clip(-1, 1), simulator.high.clip(-1, 1))
    observation = simulator.step(action.clip(simulator.low, simulator.high))[0]
    return [flatten_observation(observation), np.r_[data.qpos, data.qvel]]
