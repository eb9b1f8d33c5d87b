"""Policies given as Python code: `module:function` or `path/to/file.py:function`.

The name is either `function(observation) -> action`, or a class or function with no required
argument that returns such a callable. A stateful one gets a separate instance for each episode.
"""

import importlib.util
import inspect
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.simulation.policy import Controller
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.storage.dataset import flatten_observation
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.files import compute_digest

FUNCTION_PATTERN = r"([\w.]+|.+\.py):[\w.]+"
ActionFunction = Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class FunctionPolicy:
    name: str
    source_path: Path
    make_function: Callable[[], ActionFunction]
    action_size: int
    digest: str = ""

    def start_episodes(self, episode_count: int, rng: np.random.Generator) -> Controller:
        functions = [self.make_function() for _ in range(episode_count)]
        return lambda observations, indices: np.array(
            [self.compute_action(functions[i], row) for i, row in zip(indices, observations)]
        )

    def compute_action(self, function: ActionFunction, observation: np.ndarray) -> np.ndarray:
        try:
            action = np.array(function(observation.astype(float)), np.float32).ravel()
        except Exception as error:  # from the user's code
            raise InputError(f"{self.name} raised {type(error).__name__}: {error}") from None
        message = f"{self.name} returned {action.size} values, not an action of {self.action_size}"
        require(action.size == self.action_size, message)
        require(np.isfinite(action).all(), f"{self.name} returned a NaN or infinite action")
        return action

    def make_deterministic(self) -> "FunctionPolicy":
        return self

    def compute_digest(self) -> str:
        return self.digest

    def store(self, stem: Path) -> None:
        return None


def load_function_policy(name: str, simulator: Simulator) -> FunctionPolicy:
    module_name, _, attribute = name.rpartition(":")
    path = _find_source(module_name)

    def execute_module() -> Any:
        """`attribute` from a new execution of the module, so with its own global variables."""
        package = "" if module_name.endswith(".py") else module_name.rpartition(".")[0]
        unique_name = f"{package}.policy_{uuid.uuid4().hex}".lstrip(".")
        spec = importlib.util.spec_from_file_location(unique_name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[unique_name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            return attrgetter(attribute)(module)
        except Exception as error:  # from the user's code
            raise InputError(f"importing it raised {type(error).__name__}: {error}") from None
        finally:
            del sys.modules[unique_name]

    shared = execute_module()
    require(callable(shared), f"{attribute} is not callable")
    candidates = [lambda: _instantiate(shared), lambda: _instantiate(execute_module())]
    observations = _sample_observations(simulator)
    for make_function in candidates:  # the first is faster, and valid without module-level state
        policy = FunctionPolicy(name, path, make_function, len(simulator.low))
        function = make_function()
        alone = np.array([policy.compute_action(function, row) for row in observations])
        first, second, interleaved = make_function(), make_function(), []
        for row, other_row in zip(observations, observations[::-1]):
            policy.compute_action(second, other_row)
            interleaved.append(policy.compute_action(first, row))
        if np.array_equal(alone, interleaved):
            # The actions also cover any weights that the module reads from other files.
            digest = compute_digest(attribute, np.frombuffer(path.read_bytes(), np.uint8), alone)
            return FunctionPolicy(name, path, make_function, len(simulator.low), digest)
    raise InputError(
        "the same observations gave different actions, so it samples or keeps state in another "
        "module. Make it deterministic, and keep its state in a class with __call__(observation)"
    )


def _find_source(module_name: str) -> Path:
    """The working directory is searched too, and a file can import those beside it."""
    is_file = module_name.endswith(".py")
    directory = Path(module_name).expanduser().resolve().parent if is_file else Path.cwd()
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    if is_file:
        path = Path(module_name).expanduser()
    else:
        try:
            spec = importlib.util.find_spec(module_name)
        except ImportError:
            spec = None
        path = Path(spec.origin if spec and spec.origin else "")
    require(path.is_file(), f"no Python module {module_name}")
    return path


def _instantiate(target: Any) -> ActionFunction:
    parameters = inspect.signature(target).parameters.values()
    takes_observation = any(parameter.default is parameter.empty for parameter in parameters)
    function = target if takes_observation else target()
    if callable(getattr(function, "reset", None)):
        function.reset()
    return function


def _sample_observations(simulator: Simulator) -> list[np.ndarray]:
    """As many as an episode has, under random actions."""
    rng, observations = np.random.default_rng(0), [simulator.reset({}, 0)]
    low, high = np.nan_to_num([simulator.low, simulator.high], neginf=-1, posinf=1)
    while len(observations) < simulator.horizon:
        observation, _, terminated, truncated, _ = simulator.step(rng.uniform(low, high, len(low)))
        if terminated or truncated:
            observation = simulator.reset({}, len(observations))
        observations.append(flatten_observation(observation))
    return observations
