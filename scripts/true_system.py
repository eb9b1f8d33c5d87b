"""Stand-ins for real robots, for benchmarks and tests.

They are built with plain Gymnasium and MuJoCo, and import nothing of UARL, so that a fault in
UARL's simulator cannot cancel out.
"""

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

ActionFunction = Callable[[np.ndarray], np.ndarray]  # a batch of observations -> actions
KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
PARALLEL_EPISODES = 10


@dataclass(frozen=True)
class Edit:
    """`model.<field>[index] = model.<field>[index] * factor + shift`; None selects every entry."""

    field: str
    index: Any = None
    factor: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True)
class TrueSystem:
    env_id: str
    edits: tuple[Edit, ...] = ()
    late_edits: tuple[Edit, ...] = ()  # applied at a random step in 10% to 60% of the time limit
    delay_substeps: int = 0
    sensor_noise_std: np.ndarray = field(default_factory=lambda: np.zeros(1))
    push_force: float = 0.0  # newtons along x on the root body, forward or backward, for 40 ms
    dropout_steps: int = 0  # consecutive steps in which the actions are replaced by zeros
    event_period: int = 300  # steps between pushes or dropouts, with a random phase
    backlash: float = 0.0  # the action magnitude that is lost in the step after a sign reversal
    slope_degrees: float = 0.0  # states are measured relative to the floor
    reset_noise: float | None = None  # default: the task's
    limb: tuple[int, float] | None = None  # a body, and the factor on its length

    def run_episodes(self, act: ActionFunction, count: int, seed: int) -> dict[str, np.ndarray]:
        """A log with D4RL's keys. It has the commanded actions and the measured observations."""
        envs = [TrueEnv(self) for _ in range(min(count, PARALLEL_EPISODES))]
        seeds, log = iter(np.random.default_rng(seed).integers(2**31, size=count).tolist()), []
        running: list[tuple[TrueEnv, np.ndarray, list[Any]]] = [
            (env, env.reset(seed=next(seeds))[0], []) for env in envs
        ]
        while running:
            actions, previous, running = (
                act(np.array([each[1] for each in running], "f")),
                running,
                [],
            )
            for (env, observation, rows), action in zip(previous, actions):
                result, reward, terminated, truncated, _ = env.step(action)
                rows.append(
                    (observation, action, reward, result, terminated, truncated > terminated)
                )
                if not (terminated or truncated):
                    running.append((env, result, rows))
                    continue
                log += rows
                if (next_seed := next(seeds, None)) is not None:
                    running.append((env, env.reset(seed=next_seed)[0], []))
        return {key: np.array(column) for key, column in zip(KEYS, zip(*log))}


def make_plain_env(env_id: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # the v4 tasks are deprecated
        return gym.make(env_id, disable_env_checker=True)


def apply_edits(model: mujoco.MjModel, edits: tuple[Edit, ...]) -> None:
    for edit in edits:
        if edit.field == "viscosity":
            model.opt.viscosity *= edit.factor
            continue
        array = model.opt.gravity if edit.field == "gravity" else getattr(model, edit.field)
        index = ... if edit.index is None else edit.index
        array[index] = array[index] * edit.factor + edit.shift
    mujoco.mj_setConst(model, mujoco.MjData(model))


def stretch_limb(model: mujoco.MjModel, body: int, factor: float) -> None:
    """Scale `body` about its joint, with its mass unchanged."""
    anchor = model.jnt_pos[model.body_jntadr[body]] * (model.body_jntnum[body] > 0)
    for child in np.flatnonzero(model.body_parentid == body):
        child_anchor = model.jnt_pos[model.body_jntadr[child]] * (model.body_jntnum[child] > 0)
        model.body_pos[child] += (factor - 1) * (model.body_pos[child] + child_anchor - anchor)
    for geom in np.flatnonzero(model.geom_bodyid == body):
        model.geom_pos[geom] += (factor - 1) * (model.geom_pos[geom] - anchor)
        model.geom_size[geom, 1] *= factor
        model.geom_rbound[geom] *= max(factor, 1)
        model.geom_aabb[geom, 3:] *= max(factor, 1)
    model.body_ipos[body] += (factor - 1) * (model.body_ipos[body] - anchor)


class TrueEnv(gym.Wrapper):
    def __init__(self, system: TrueSystem) -> None:
        super().__init__(make_plain_env(system.env_id))
        self.system, self.core = system, self.env.unwrapped
        core: Any = self.core
        if system.reset_noise is not None:
            core._reset_noise_scale = system.reset_noise
        if system.limb:
            stretch_limb(core.model, *system.limb)
        apply_edits(core.model, system.edits)
        slope = np.radians(system.slope_degrees)
        core.model.opt.gravity[:] = (
            core.model.opt.gravity[2] * np.r_[np.sin(slope), 0, np.cos(slope)]
        )
        self.initial_model = core.model.__copy__()
        if system.delay_substeps:
            core.do_simulation = self._simulate_delayed

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        core: Any = self.core
        if self.system.late_edits:
            core.model = self.initial_model.__copy__()
        observation, info = self.env.reset(seed=seed)
        self.rng, self.step_index = np.random.default_rng(seed), 0
        horizon = self.env.spec.max_episode_steps if self.env.spec else None
        self.edit_step = int(self.rng.uniform(0.1, 0.6) * (horizon or 0))
        self.phase, self.direction = self.rng.integers(self.system.event_period), 1.0
        self.queue = deque([core.data.ctrl.copy()] * self.system.delay_substeps)
        self.previous_action = np.zeros(core.model.nu)
        return self._measure(observation), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, Any]:
        system = self.system
        core: Any = self.core
        if system.late_edits and self.step_index == self.edit_step:
            apply_edits(core.model, system.late_edits)
        event_age = (self.step_index - self.phase) % system.event_period
        if event_age == 0:
            self.direction = self.rng.choice([-1.0, 1.0])
        core.data.xfrc_applied[1, 0] = (
            system.push_force * self.direction * (event_age * core.dt < 0.039)
        )
        applied = action * (event_age >= system.dropout_steps)
        if system.backlash:
            loss = np.minimum(system.backlash, np.abs(applied)) * (
                action * self.previous_action < 0
            )
            applied, self.previous_action = applied - np.sign(applied) * loss, action
        self.step_index += 1
        observation, *rest = self.env.step(applied)
        return self._measure(observation), *rest  # type: ignore[return-value]

    def _simulate_delayed(self, control: np.ndarray, substep_count: int) -> None:
        core: Any = self.core
        for _ in range(substep_count):
            self.queue.append(np.array(control))
            core.data.ctrl[:] = self.queue.popleft()
            mujoco.mj_step(core.model, core.data)

    def _measure(self, observation: np.ndarray) -> np.ndarray:
        if not self.system.sensor_noise_std.any():
            return observation
        return observation + self.system.sensor_noise_std * self.rng.standard_normal(
            len(observation)
        )
