"""Step a group of episodes together, through `env.step` or on `mujoco.batch.Batch`.

The batch applies the rules of Gymnasium's five locomotion tasks to arrays. It is used only where it
has reproduced `env.step` for the task at hand.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import mujoco
import numpy as np
from mujoco.batch import Batch

from uarl.datasets.simulation.delay import DelayLine
from uarl.datasets.simulation.distribution import Scenario
from uarl.datasets.simulation.parameters import Physics, get_field
from uarl.datasets.simulation.simulator import Simulator, get_simulator
from uarl.datasets.storage.dataset import flatten_observation

LOCOMOTION_MODULE = r"gymnasium\.envs\.mujoco\.(ant|half_cheetah|hopper|swimmer|walker2d)_v([45])"
DIVERGENCE_WARNINGS = {
    name: int(getattr(mujoco.mjtWarning, f"mjWARN_{name}"))
    for name in ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL")
}
THREAD_POOL = ThreadPoolExecutor()


class Transitions(NamedTuple):
    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    succeeded: np.ndarray  # the task's info has a true `is_success` or `success`


class Stepper(Protocol):
    """`indices` arguments select among the simulations that `allocate` made."""

    max_episode_count: int

    def allocate(self, count: int, is_shared: bool = True) -> None:
        """With `is_shared`, the next stepper that allocates may take over these simulations."""

    def reset(self, indices: np.ndarray, scenarios: list[Scenario], seeds: list[int]) -> np.ndarray:
        """Start an episode in each of `indices`, and leave the other simulations as they are."""

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Transitions: ...

    def set_physics(self, index: int, physics: Physics) -> None: ...

    def add_state_offsets(self, indices: np.ndarray, offsets: np.ndarray) -> None:
        """Add each row of `offsets` to an episode's [qpos, qvel]."""

    def get_warning_counts(self, index: int) -> np.ndarray: ...


def is_success(info: dict[str, object]) -> bool:
    return bool(info.get("is_success") or info.get("success"))


def _get_max_delay(scenario: Scenario) -> float:
    schedule = [scenario.physics, *scenario.physics_changes.values()]
    return max(physics.get("action_delay", 0.0) for physics in schedule)


@cache
def _count_useful_threads(env_id: str) -> int:
    """The Python part of a step runs on one thread at a time, and takes about 50 microseconds."""
    simulator = get_simulator(env_id)
    if not simulator.space:
        return 1
    simulator.reset({}, seed=0)
    start_time = time.thread_time()
    mujoco.mj_step(simulator.core.model, simulator.core.data, 50 * simulator.substep_count)
    return max(round((time.thread_time() - start_time) / 50 / 50e-6), 1)


class GymnasiumStepper:
    """MuJoCo releases the interpreter lock, so threads help where physics dominates a step."""

    max_episode_count = 32

    def __init__(self, env_id: str, thread_count: int = 1) -> None:
        self.env_id = env_id
        self.thread_count = min(thread_count, _count_useful_threads(env_id))

    def allocate(self, count: int, is_shared: bool = True) -> None:
        self.simulators = [
            get_simulator(self.env_id, index) if is_shared else Simulator(self.env_id)
            for index in range(count)
        ]

    def reset(self, indices: np.ndarray, scenarios: list[Scenario], seeds: list[int]) -> np.ndarray:
        return np.array(
            [
                self.simulators[index].reset(scenario.physics, seed, _get_max_delay(scenario))
                for index, scenario, seed in zip(indices, scenarios, seeds)
            ]
        )

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Transitions:
        def step_rows(rows: np.ndarray) -> list[Any]:
            return [self.simulators[indices[row]].step(actions[row]) for row in rows]

        first, *others = np.array_split(
            np.arange(len(indices)), min(self.thread_count, len(indices))
        )
        futures = [THREAD_POOL.submit(step_rows, rows) for rows in others]
        results = step_rows(first) + [result for future in futures for result in future.result()]
        observations, rewards, terminated, truncated, infos = zip(*results)
        flags = np.array([terminated, truncated, [*map(is_success, infos)]], bool)
        flat = np.array([flatten_observation(observation) for observation in observations], float)
        return Transitions(flat, np.array(rewards), *flags)

    def set_physics(self, index: int, physics: Physics) -> None:
        self.simulators[index].set_physics(physics)

    def add_state_offsets(self, indices: np.ndarray, offsets: np.ndarray) -> None:
        for index, offset in zip(indices, offsets):
            data = self.simulators[index].core.data
            data.qpos[:] += offset[: len(data.qpos)]
            data.qvel[:] += offset[len(data.qpos) :]

    def get_warning_counts(self, index: int) -> np.ndarray:
        simulator = self.simulators[index]
        if not simulator.space:
            return np.zeros(int(mujoco.mjtWarning.mjNWARNING))
        return simulator.core.data.warning.number


class BatchStepper:
    max_episode_count = 128

    def __init__(self, env_id: str, task: str, version: int, thread_count: int) -> None:
        self.simulator, self.task, self.thread_count = get_simulator(env_id), task, thread_count
        assert self.simulator.space is not None
        core, self.model = self.simulator.core, self.simulator.space.nominal_model
        size = self.model.nq + self.model.nv
        self.unobserved_count = size - self.simulator.observation_size
        self.pays_on_termination = version == 4  # the healthy reward
        self.healthy_reward = getattr(core, "_healthy_reward", 0.0)
        self.forward_weight = getattr(core, "_forward_reward_weight", 1.0)
        # The state is healthy strictly between these bounds.
        self.lower, self.upper = np.full((2, size), [[-np.inf], [np.inf]])
        if task == "hopper":
            self.lower[2:], self.upper[2:] = core._healthy_state_range
        if task in ("hopper", "walker2d"):
            self.lower[1:3], self.upper[1:3] = zip(core._healthy_z_range, core._healthy_angle_range)
        if task == "ant":
            self.lower[2], self.upper[2] = core._healthy_z_range

    def allocate(self, count: int, is_shared: bool = True) -> None:
        if not is_shared:
            self.simulator = Simulator(self.simulator.env_id)
        self.batch = batch = Batch(self.model, count, min(self.thread_count, count))
        self.qpos, self.qvel, self.ctrl = batch.bind("qpos"), batch.bind("qvel"), batch.bind("ctrl")
        # Ant is rewarded on its torso's xpos, which lags qpos by a substep.
        self.root_x = batch.bind("xpos")[:, 1, 0] if self.task == "ant" else self.qpos[:, 0]
        self.previous_x, self.delays = np.zeros((2, count))
        self.expanded_fields: set[str] = set()
        self.delay_line = DelayLine(self.ctrl, 0)

    def reset(self, indices: np.ndarray, scenarios: list[Scenario], seeds: list[int]) -> np.ndarray:
        observations, core = [], self.simulator.core
        for index, scenario, seed in zip(indices, scenarios, seeds):
            observations.append(self.simulator.reset(scenario.physics, seed))  # the task's own
            state_spec = mujoco.mjtState.mjSTATE_INTEGRATION
            mujoco.mj_getState(core.model, core.data, self.batch.state[index], state_spec)
            self.previous_x[index] = core.data.qpos[0]
            self._copy_physics(index, scenario.physics)
        if self.expanded_fields:
            self.batch.set_const(indices)
        max_delay = max(map(_get_max_delay, scenarios)) / self.model.opt.timestep
        self.delay_line.reset_rows(indices, self.ctrl[indices], max_delay)
        return np.array(observations)

    def _copy_physics(self, index: int, physics: Physics) -> None:
        self.expanded_fields |= self.simulator.get_modified_fields().keys()
        for field in self.expanded_fields:
            self.batch.expand(field)[index] = get_field(self.simulator.core.model, field)
        self.delays[index] = physics.get("action_delay", 0.0) / self.model.opt.timestep

    def set_physics(self, index: int, physics: Physics) -> None:
        self.simulator.set_physics(physics)
        self._copy_physics(index, physics)
        self.batch.set_const([index])

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Transitions:
        core = self.simulator.core
        if self.delay_line.max_delay:
            delays = self.delays[indices]
            controls = self.delay_line.push_controls(indices, actions, delays, core.frame_skip)
            self.batch.rollout(core.frame_skip, controls, record=(), ids=indices)
        else:
            self.ctrl[indices] = actions
            self.batch.step(indices, core.frame_skip)
        state, root_x = np.hstack([self.qpos[indices], self.qvel[indices]]), self.root_x[indices]
        velocity, self.previous_x[indices] = (root_x - self.previous_x[indices]) / core.dt, root_x
        is_healthy = ((self.lower < state) & (state < self.upper)).all(1)
        rewards = self.forward_weight * velocity - core._ctrl_cost_weight * np.square(actions).sum(
            1
        )
        rewards += self.healthy_reward * (is_healthy | self.pays_on_termination)
        if self.task in ("hopper", "walker2d"):
            state[:, self.model.nq :].clip(-10, 10, out=state[:, self.model.nq :])
        never = np.zeros(len(indices), bool)
        return Transitions(state[:, self.unobserved_count :], rewards, ~is_healthy, never, never)

    def add_state_offsets(self, indices: np.ndarray, offsets: np.ndarray) -> None:
        self.qpos[indices] += offsets[:, : self.model.nq]
        self.qvel[indices] += offsets[:, self.model.nq :]

    def get_warning_counts(self, index: int) -> np.ndarray:
        return self.batch.warning[index, :, 1]


def make_stepper(env_id: str, thread_count: int) -> Stepper:
    rules = _get_verified_rules(env_id)
    return (
        BatchStepper(env_id, *rules, thread_count)
        if rules
        else GymnasiumStepper(env_id, thread_count)
    )


@cache
def _get_verified_rules(env_id: str) -> tuple[str, int] | None:
    """The locomotion task and version whose rules `env_id` follows, or None."""
    simulator = get_simulator(env_id)
    core, layer = simulator.core, simulator.env
    while type(layer) in (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing):
        layer = layer.env  # type: ignore[attr-defined]
    match = re.fullmatch(LOCOMOTION_MODULE, type(core).__module__)
    is_patched = any(callable(value) and hasattr(type(core), k) for k, value in vars(core).items())
    if not match or isinstance(layer, gym.Wrapper) or is_patched:
        return None
    # Contact terms may be zero throughout the comparison below, so they are excluded here.
    has_contact_terms = getattr(core, "_use_contact_forces", None) or (
        match[2] == "5" and getattr(core, "_contact_cost_weight", 0)
    )
    is_state_only = simulator.observation_size <= core.model.nq + core.model.nv
    if has_contact_terms or not (
        is_state_only and getattr(core, "_terminate_when_unhealthy", True)
    ):
        return None

    rules, indices = (match[1], int(match[2])), np.arange(1)
    scenario = Scenario(
        {"mass": 1.1, "friction": 0.9, "action_delay": simulator.control_period / 2}
    )
    actions = np.random.default_rng(0).uniform(
        simulator.low, simulator.high, (40, 1, core.model.nu)
    )
    trajectories = []
    for stepper in (BatchStepper(env_id, *rules, 1), GymnasiumStepper(env_id)):
        stepper.allocate(1)
        stepper.reset(indices, [scenario], [0])
        trajectories.append([np.column_stack(stepper.step(indices, each)[:3]) for each in actions])
    return rules if np.allclose(trajectories[0], trajectories[1], rtol=1e-5, atol=1e-6) else None
