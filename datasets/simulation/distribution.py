"""Ranges of parameter values, and the conditions of one episode that are sampled from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from uarl.datasets.simulation.parameters import ELEMENT_FIELDS, GLOBAL_NAMES, MULTIPLIERS, Physics
from uarl.datasets.storage.errors import InputError, require

Ranges = dict[str, list[float]]  # [low, high] for each parameter


@dataclass(frozen=True)
class Scenario:
    """The conditions of one simulated episode."""

    physics: Physics
    physics_changes: dict[int, Physics] = field(default_factory=dict)  # by the step they start at
    sensor_noise_std: np.ndarray | None = None  # for each observation column
    state_offsets: np.ndarray | None = None  # (horizon, StateMap columns), added after each step
    dropouts: np.ndarray | None = None  # (horizon,), true where the action is replaced by zeros
    # (observations, actions, previous actions) -> further state offsets; one for all episodes
    correction: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None
    correction_gain: float = 1.0
    velocity_offsets: np.ndarray | None = None  # (horizon, nv), added before each step


class ScenarioDistribution(Protocol):
    def sample(self, rng: np.random.Generator) -> Scenario: ...


@dataclass(frozen=True)
class ParameterDistribution:
    """Uniform over the physics inside `outer` and outside `inner`."""

    outer: Ranges
    inner: Ranges | None = None

    def sample(self, rng: np.random.Generator) -> Scenario:
        # Rejection sampling. If `inner` equals `outer`, the last sample is accepted.
        for _ in range(1000 if self.inner else 1):
            physics = {name: rng.uniform(a, b) for name, (a, b) in sorted(self.outer.items())}
            inner = self.inner or {}
            if not all(low <= physics[name] <= high for name, (low, high) in inner.items()):
                break
        return Scenario(physics)


def parse_range(value: Any, name: str) -> list[float]:
    """Parse a number or [low, high]. `Simulator.check_ranges` then checks it against a model."""
    prefix, _, element = name.partition("/")
    require(
        name in GLOBAL_NAMES or (element and prefix in ELEMENT_FIELDS),
        f"unknown parameter '{name}': use {', '.join(GLOBAL_NAMES)}, or FIELD/ELEMENT with a "
        f"field from {', '.join(ELEMENT_FIELDS)}",
    )
    kind = "positive number" if name in MULTIPLIERS else "number"
    message = f"{name} must be a {kind} or [low, high], not {value}"
    try:
        low, high = map(float, value if isinstance(value, list | tuple) else (value, value))
    except (TypeError, ValueError):
        raise InputError(message) from None
    require(-math.inf < low <= high < math.inf and (low > 0 or name not in MULTIPLIERS), message)
    return [low, high]


def format_ranges(ranges: Ranges, digits: int = 3) -> str:
    parts = []
    for name, bounds in ranges.items():
        low, high = (f"{bound:.{digits}g}" for bound in bounds)
        parts.append(f"{name} {low}" if low == high else f"{name} {low} to {high}")
    return ", ".join(parts) or "stock physics"
