"""The command-line fields that set physical parameters, for the scripts that simulate."""

from dataclasses import dataclass, field
from typing import Any

from uarl.datasets.simulation.distribution import ParameterDistribution, parse_range
from uarl.datasets.simulation.parameters import GLOBAL_NAMES
from uarl.datasets.simulation.simulator import get_simulator


@dataclass(kw_only=True)
class PhysicsOptions:
    """Each value is a number or [low, high]."""

    mass: Any = None  # multiple of the stock model's
    friction: Any = None  # multiple of the stock model's; Swimmer's is viscosity
    gravity: Any = None  # multiple of the stock model's
    noise: Any = None  # the reset noise scale itself
    action_delay: Any = None  # seconds
    contact_margin: Any = None  # multiple of the stock model's
    parameters: dict[str, Any] = field(default_factory=dict)  # set as --body_mass/torso 5

    def make_distribution(self, env_id: str) -> ParameterDistribution:
        values = {name: getattr(self, name) for name in GLOBAL_NAMES}
        values = {name: value for name, value in values.items() if value is not None}
        ranges = {k: parse_range(value, k) for k, value in (values | self.parameters).items()}
        get_simulator(env_id).check_ranges(ranges)
        return ParameterDistribution(ranges)
