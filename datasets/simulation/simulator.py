"""One instance of a Gymnasium task, whose parameters can be set for each episode."""

import contextlib
import difflib
import importlib.util
import io
import sys
import warnings
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.registration import EnvSpec

from uarl.datasets.simulation.delay import DelayLine
from uarl.datasets.simulation.distribution import Ranges
from uarl.datasets.simulation.model_task import EPISODE_STEPS, ModelTask
from uarl.datasets.simulation.parameters import (
    MODEL_FIELDS,
    MULTIPLIERS,
    Parameter,
    ParameterSpace,
    Physics,
    get_field,
)
from uarl.datasets.simulation.task_options import split_options
from uarl.datasets.storage.dataset import flatten_observation
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.files import compute_digest

# The default handler writes MUJOCO_LOG.TXT in the working directory. Steppers read the counters.
mujoco.set_mju_user_warning(lambda message: None)


def is_model_file(env_id: str) -> bool:
    return split_options(env_id)[0].lower().endswith((".xml", ".mjcf"))


def _find_file(env_id: str, name: str) -> Path:
    path = Path(name).expanduser().resolve()
    require(path.is_file(), f"env {env_id}: no such file")
    return path


def _check_model(env_id: str, path: str) -> None:
    try:
        model = mujoco.MjModel.from_xml_path(path)
    except ValueError as error:
        raise InputError(f"env {env_id}: {error}") from None
    require(model.nu, f"env {env_id} has no actuators")


@cache
def _run_task_file(path: Path) -> None:
    """Import a file that registers a task. Like a script, it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"uarl_task_{compute_digest(str(path))}", path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    env_id, options = split_options(env_id)
    if env_id.startswith(("Adroit", "PointMaze", "AntMaze")):
        is_installed = importlib.util.find_spec("gymnasium_robotics")
        require(
            is_installed, f"env {env_id} needs an extra: pip install '.[minari]' in the checkout"
        )
        with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice on every import
            importlib.import_module("gymnasium_robotics")
    spec: str | EnvSpec = env_id
    source, _, name = env_id.rpartition(":")
    if is_model_file(env_id):
        kwargs["model_path"] = str(_find_file(env_id, env_id))
        with warnings.catch_warnings(action="ignore"):
            _check_model(env_id, kwargs["model_path"])
        spec = EnvSpec(
            "Model-v0", f"{ModelTask.__module__}:ModelTask", max_episode_steps=EPISODE_STEPS
        )
    elif source.endswith(".py"):
        spec = name
        _run_task_file(_find_file(env_id, source))
    try:
        with warnings.catch_warnings(action="ignore"):  # the paper's v4 tasks are deprecated
            return gym.make(spec, disable_env_checker=True, **options | kwargs)
    except (gym.error.Error, ImportError, TypeError, OSError) as error:
        raise InputError(f"env {env_id}: {error}") from None


class Simulator:
    def __init__(self, env_id: str, **kwargs: Any) -> None:
        self.env_id, self.env = env_id, make_env(env_id, **kwargs)
        actions, spec = self.env.action_space, self.env.spec
        if not isinstance(actions, gym.spaces.Box) or len(actions.shape) != 1:
            raise InputError(f"env {env_id} has actions {actions}; only a flat Box is supported")
        if spec is None or not spec.max_episode_steps:
            raise InputError(f"env {env_id} has no time limit: register it with max_episode_steps")
        self.low, self.high, self.horizon = actions.low, actions.high, spec.max_episode_steps
        self.observation_size = len(flatten_observation(self.env.reset(seed=0)[0]))
        self.core = cast(Any, self.env.unwrapped)
        self.space: ParameterSpace | None = None  # None for a task that is not a MuJoCo model
        self.parameters: dict[str, Parameter] = {}
        self.control_period = 1.0  # seconds
        self._delay_line: DelayLine | None = None
        self._delay, self._has_delayed = 0.0, False
        if isinstance(getattr(self.core, "model", None), mujoco.MjModel):
            start_time, model = self.core.data.time, self.core.model.__copy__()
            self.env.step(np.clip(0 * self.low.clip(-1, 1), self.low, self.high))
            self.control_period = self.core.data.time - start_time or model.opt.timestep
            self.space = ParameterSpace(model, self.control_period)
            self.parameters |= self.space.parameters
        if hasattr(self.core, "_reset_noise_scale"):
            noise = float(self.core._reset_noise_scale)
            self.parameters["noise"] = Parameter("noise", noise, noise or 1, is_logarithmic=False)

    @property
    def substep_count(self) -> int:
        return round(self.control_period / self.core.model.opt.timestep)

    def get_nominal_ranges(self, *names: str) -> Ranges:
        """Ranges of zero width for `names`, and for mass, friction, gravity and noise."""
        defaults = [name for name in (*MULTIPLIERS, "noise") if name in self.parameters]
        return {name: [float(self.parameters[name].nominal)] * 2 for name in (*defaults, *names)}

    def check_ranges(self, ranges: Ranges) -> None:
        """Refuse a parameter that this task lacks or overrides, and a value that is invalid."""
        for name, (low, high) in ranges.items():
            if name not in self.parameters:
                matches = " or ".join(difflib.get_close_matches(name, self.parameters, n=3))
                hint = f"; did you mean {matches}?" if matches else ""
                raise InputError(f"env {self.env_id} has no {name} to randomize{hint}")
            parameter = self.parameters[name]
            is_too_low = low < parameter.lower or (low == 0 and parameter.is_logarithmic)
            relation = "above" if parameter.is_logarithmic else "at least"
            require(not is_too_low, f"{name} must be {relation} {parameter.lower:g}, not {low:g}")
            require(high <= parameter.upper, f"{name} must be at most {parameter.upper:g}")
        if ranges:
            self.reset({name: high for name, (_, high) in ranges.items()}, seed=0)

    def reset(self, physics: Physics, seed: int, max_delay: float = 0.0) -> np.ndarray:
        """Start an episode. `max_delay` bounds any `action_delay` that `set_physics` sets in it."""
        self.set_physics(physics)
        modified = self.get_modified_fields()
        observation = flatten_observation(self.env.reset(seed=seed)[0])
        for field, expected in modified.items():
            require(
                np.array_equal(get_field(self.core.model, field), expected),
                f"env {self.env_id} overwrites model.{field} in reset(), so it cannot be "
                "randomized or identified. Remove that assignment, or the reloading of the model",
            )
        self._delay_line = None
        if max_delay := max(max_delay, self._delay):
            controls = self.core.data.ctrl[None].copy()
            self._delay_line = DelayLine(controls, max_delay / self.core.model.opt.timestep)
        return observation

    def set_physics(self, physics: Physics) -> None:
        for name in physics:
            require(name in self.parameters, f"env {self.env_id} has no {name} to randomize")
        if "noise" in self.parameters:
            self.core._reset_noise_scale = physics.get("noise", self.parameters["noise"].nominal)
        if self.space:
            self.space.apply_physics(self.core.model, physics)
        self._delay = physics.get("action_delay", 0.0)

    def get_modified_fields(self) -> dict[str, np.ndarray]:
        if not self.space:
            return {}
        fields = {field: get_field(self.core.model, field).copy() for field in MODEL_FIELDS}
        nominal = self.space.nominal_model
        return {k: value for k, value in fields.items() if (value != get_field(nominal, k)).any()}

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """`env.step`, with the controls that it sends to MuJoCo delayed by `action_delay`."""
        if self._delay_line is None:
            return self.env.step(action)
        self._has_delayed, self.core._step_mujoco_simulation = False, self._step_delayed
        try:
            result = self.env.step(action)
        finally:
            del self.core._step_mujoco_simulation
        message = "does not call do_simulation() in step(), so action_delay cannot be applied"
        require(self._has_delayed, f"env {self.env_id} {message}")
        return result

    def _step_delayed(self, control: np.ndarray, substep_count: int) -> None:
        assert self._delay_line is not None
        self._has_delayed, delays = True, np.array([self._delay / self.core.model.opt.timestep])
        controls = np.asarray(control, float)[None]
        for each in self._delay_line.push_controls(np.arange(1), controls, delays, substep_count)[
            0
        ]:
            type(self.core)._step_mujoco_simulation(self.core, each, 1)
        self.core.data.ctrl[:] = control

    def get_rest_pose(self) -> np.ndarray:
        """The first observation when there is no reset noise."""
        return self.reset({"noise": 0.0}, seed=0).astype(np.float32)

    @cached_property
    def digest(self) -> str:
        """Changes with the task's model, its options, and the source of its classes and module."""
        layers, spec = [self.env], self.env.spec
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        names = {base.__module__ for layer in layers for base in type(layer).__mro__}
        names.add(self.env_id.partition(":")[0])
        paths = [getattr(sys.modules.get(name), "__file__", None) for name in sorted(names)]
        sources = [np.frombuffer(Path(path).read_bytes(), np.uint8) for path in paths if path]
        if self.space:
            sources.append(np.zeros(mujoco.mj_sizeModel(self.space.nominal_model), np.uint8))
            mujoco.mj_saveModel(self.space.nominal_model, None, sources[-1])
        # One transition also covers the modules that those import.
        self.reset({}, seed=0)
        observation, reward, *_ = self.step(np.clip(0.1, self.low, self.high))
        transition = np.r_[flatten_observation(observation), reward]
        return compute_digest(self.env_id, repr(spec and spec.kwargs), transition, *sources)


@cache
def get_simulator(env_id: str, index: int = 0) -> Simulator:
    """Instances are cached, since building one costs as much as a short episode."""
    return Simulator(env_id)
