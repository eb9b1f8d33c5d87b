"""Apply a task's own reward and termination rules to logged transitions."""

import inspect
import json
from dataclasses import replace
from typing import Any

import mujoco
import numpy as np

from uarl.datasets.simulation.parameters import Physics
from uarl.datasets.simulation.simulator import Simulator, get_simulator
from uarl.datasets.simulation.state_map import get_state_map
from uarl.datasets.simulation.stepping import is_success
from uarl.datasets.simulation.task_options import join_options
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.readers import find_minari_directory, load_dataset
from uarl.datasets.storage.tables import holds_recordings

MAX_RECORDED_HORIZON = 100_000
TERMINATION_TOLERANCE_STEPS = 4  # sensor noise can move a threshold crossing this many steps later


def set_logged_state(simulator: Simulator, observation: np.ndarray) -> None:
    """Overwrite the coordinates that `observation` holds. The task must have a StateMap."""
    state_map, data = get_state_map(simulator.env_id), simulator.core.data
    assert state_map is not None
    state = np.r_[data.qpos, data.qvel]
    state[state_map.indices] = observation[state_map.columns]
    data.qpos[:], data.qvel[:] = np.split(state, [len(data.qpos)])
    mujoco.mj_forward(simulator.core.model, data)


def replay_transition(
    simulator: Simulator, log: Dataset, row: int, physics: Physics
) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    simulator.reset(physics | {"action_delay": 0.0}, seed=0)
    set_logged_state(simulator, log.observations[row])
    return simulator.step(log.actions[row])


def replay_termination(
    simulator: Simulator, log: Dataset, row: int, physics: Physics
) -> str | None:
    """ "success" or "failure" if the task terminates at or just after `row`, else None."""
    _, _, terminated, _, info = replay_transition(simulator, log, row, physics)
    if not terminated:  # continue from the logged result, which includes any disturbance
        set_logged_state(simulator, log.next_observations[row])
    for _ in range(TERMINATION_TOLERANCE_STEPS):
        if not terminated:
            _, _, terminated, _, info = simulator.step(log.actions[row])
    return ("success" if is_success(info) else "failure") if terminated else None


def apply_recorded_options(env_id: str, *names: str | None) -> str:
    """`env_id` with the options of the first Minari set in `names`, unless it has its own.

    A set's evaluation task, as the mazes have, takes precedence over the one that recorded it.
    """
    for name in names:
        if "?" in env_id or not name or holds_recordings(name):
            continue
        try:
            directory = find_minari_directory(name)
            metadata = json.loads((directory / "metadata.json").read_bytes()) if directory else {}
            spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
        except (InputError, ValueError):  # `load_log` reports it
            continue
        if (own := get_simulator(env_id).env.spec) and spec.get("id") == own.id:
            parameters = inspect.signature(type(get_simulator(env_id).core)).parameters
            defaults = {key: each.default for key, each in parameters.items()} | own.kwargs
            defaults["max_episode_steps"] = own.max_episode_steps
            recorded = spec["kwargs"] | {"max_episode_steps": spec["max_episode_steps"]}
            require(
                (recorded["max_episode_steps"] or 0) <= MAX_RECORDED_HORIZON,
                f"{name} has a time limit of over {MAX_RECORDED_HORIZON:,} steps: give your own, "
                f'as in --env "{env_id}?max_episode_steps=1000"',
            )
            options = {
                key: value
                for key, value in recorded.items()
                if key != "render_mode"
                and value is not None
                and json.dumps(value) != json.dumps(defaults.get(key), default=repr)
            }
            if options:
                print(f"{name} sets options of {env_id}: {', '.join(options)}")
            return join_options(env_id, options)
    return env_id


def load_log(name: str, simulator: Simulator) -> Dataset:
    """Load a dataset, and correct it if it flags its time-outs as terminals.

    A terminal becomes a time-out if its episode has the full length and the task's rule does not
    terminate there. An earlier one stays a terminal: it may be a safety stop.
    """
    log = load_dataset(name, simulator)
    last_rows = np.flatnonzero(log.terminals | log.timeouts)
    lengths = np.diff(last_rows, prepend=-1)
    full_length = simulator.horizon if log.timeouts.any() else min(lengths.max(), simulator.horizon)
    candidates = last_rows[log.terminals[last_rows] & (lengths >= full_length)]
    if not (len(candidates) and get_state_map(simulator.env_id)):
        return log
    timeouts = log.timeouts.copy()
    timeouts[candidates] = [not replay_termination(simulator, log, row, {}) for row in candidates]
    return replace(log, terminals=log.terminals & ~timeouts, timeouts=timeouts)
