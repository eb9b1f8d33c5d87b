"""What identification reports of a log."""

from dataclasses import asdict, dataclass, field
from typing import Any

from uarl.datasets.identification.initial_states import InitialStates
from uarl.datasets.identification.logged_scenarios import LoggedScenarios
from uarl.datasets.identification.recorded_scenarios import RecordedScenarios
from uarl.datasets.simulation.distribution import Ranges, format_ranges
from uarl.datasets.simulation.parameters import MULTIPLIERS, Parameter, Physics

# A target is covered unless it is surely, or possibly, this far outside the trained range.
COVERAGE_TOLERANCE, INCONCLUSIVE_TOLERANCE = 0.01, 0.05


@dataclass(frozen=True)
class Estimate:
    parameter: Parameter
    value: float  # the median, if it varies
    std: float  # one standard error, in the parameter's units
    interval: list[float]  # 95%
    range: list[float]  # from the lowest episode's value to the highest
    bounds: list[float]  # `range`, widened by three standard errors
    is_changed: bool
    is_determined: bool

    def to_json(self) -> dict[str, Any]:
        record = {"value": self.value, "interval": self.interval, "range": self.range}
        return record | {"nominal": self.parameter.nominal, "determined": self.is_determined}

    def compute_excess(self, values: list[float], trained: list[float]) -> float:
        """How far `values` reach outside `trained`, as an offset."""
        low, high, lower, upper = map(self.parameter.encode, (*values, *trained))
        if self.parameter.name == "noise":  # a smaller reset noise gives a subset of the starts
            return values[1] / max(trained[1], 1e-12) - 1
        return max(high - upper, lower - low)

    def __str__(self) -> str:
        name = self.parameter.name
        if not self.is_determined:
            return f"{name} not determined ({self.bounds[0]:.3g} to {self.bounds[1]:.3g})"
        text = format_ranges({name: self.range if name != "noise" else [self.value] * 2}, 4)
        nominal = f" (nominal {self.parameter.nominal:.4g})" if "/" in name else ""
        return f"{text} ± {self.std:.1g}{nominal}"


@dataclass(frozen=True)
class HeldOutWindows:
    """Errors in qpos at the end of open-loop windows that were not fitted."""

    seconds: float
    count: int
    motion_rms: float  # the error of predicting no motion
    nominal_rmse: float
    identified_rmse: float
    names: list[str]  # of the coordinates
    times: list[float]
    examples: dict[str, list[Any]]  # logged, nominal and identified: (windows, times, coordinates)

    def __str__(self) -> str:
        return (
            f"position RMSE after {self.seconds:.2g} s on {self.count} held-out windows: "
            f"{self.nominal_rmse:.3g} before the fit and {self.identified_rmse:.3g} after"
        )


@dataclass(frozen=True)
class Identification:
    problem: str | None = None  # why there is no estimate, or why it cannot be trusted
    has_run: bool = True
    episode_count: int = 0
    estimates: dict[str, Estimate] = field(default_factory=dict)  # global and changed parameters
    unidentifiable: list[list[str]] = field(default_factory=list)
    sensor_noise: float = 0.0  # the median over columns, as a fraction of their standard deviation
    disturbed_fraction: float = 0.0  # of rows, dropouts included
    residuals: dict[str, list[float]] = field(default_factory=dict)  # before and after, by column
    initial_states: InitialStates = InitialStates(0)
    notes: list[str] = field(default_factory=list)
    # What the gate simulates. With a `problem`, it is set only if it has a `correction`.
    scenarios: LoggedScenarios | RecordedScenarios | None = None
    held_out: HeldOutWindows | None = None  # for hardware recordings

    def get_changed_physics(self) -> Physics:
        return {name: each.value for name, each in self.estimates.items() if each.is_changed}

    def get_ranges(self) -> Ranges:
        return {name: estimate.range for name, estimate in self.estimates.items()}

    def get_bounds(self) -> Ranges:
        return {name: estimate.bounds for name, estimate in self.estimates.items()}

    def _get_trained_range(self, trained: Ranges, name: str) -> list[float]:
        return trained.get(name, [self.estimates[name].parameter.nominal] * 2)

    def get_out_of_range_parameters(self, trained: Ranges) -> list[str]:
        """Those that lie outside `trained` by more than two standard errors."""
        names = []
        for name, estimate in self.estimates.items():
            margin = 2 * estimate.std * (name != "noise")
            values = [estimate.range[0] + margin, estimate.range[1] - margin]
            if (
                estimate.compute_excess(values, self._get_trained_range(trained, name))
                > COVERAGE_TOLERANCE
            ):
                names.append(name)
        return names

    def get_inconclusive_parameters(self, trained: Ranges) -> list[str]:
        """The others that may lie outside it. Reset noise has only a reliable lower bound."""
        excluded = ["noise", *self.get_out_of_range_parameters(trained)]
        return [
            name
            for name, estimate in self.estimates.items()
            if name not in excluded
            and estimate.compute_excess(estimate.bounds, self._get_trained_range(trained, name))
            > INCONCLUSIVE_TOLERANCE
        ]

    def get_coverage_violations(self, trained: Ranges | None) -> list[str]:
        if self.problem:
            return [self.problem]
        if trained is None:
            return ["the training data's own physics could not be fitted, so no range is known"]

        def describe(name: str, values: list[float]) -> str:
            covered = format_ranges({name: self._get_trained_range(trained, name)})
            return f"{format_ranges({name: values})}; training covered {covered}"

        return [
            f"the target has about {describe(name, self.estimates[name].range)}: widen it"
            for name in self.get_out_of_range_parameters(trained)
        ] + [
            f"the log bounds the target only to {describe(name, self.estimates[name].bounds)}: "
            "log with less sensor noise, or train on that whole range"
            for name in self.get_inconclusive_parameters(trained)
        ]

    def to_json(self) -> dict[str, Any]:
        estimates = {} if self.problem else self.estimates
        values = {name: each.value for name, each in estimates.items() if each.is_determined}
        return {
            **{name: values.get(name) for name in (*MULTIPLIERS, "noise")},
            "explained": not self.problem if self.has_run else None,
            "problem": self.problem,
            "parameters": {
                k: each.to_json() for k, each in self.estimates.items() if each.is_changed
            },
            "unidentifiable": self.unidentifiable,
            "episodes_fitted": self.episode_count,
            "sensor_noise": self.sensor_noise,
            "disturbed_fraction": self.disturbed_fraction,
            "residuals": self.residuals,
            "notes": self.notes,
            "held_out": self.held_out and asdict(self.held_out),
            "uncertainty": {name: each.std for name, each in estimates.items()},
            "ranges": {name: each.range for name, each in estimates.items()},
            "bounds": {name: each.bounds for name, each in estimates.items()},
        }

    def format_lines(self) -> list[str]:
        parts = [*map(str, self.estimates.values())]
        parts += [f"sensor noise about {self.sensor_noise:.1%}"] * (self.sensor_noise > 0)
        parts += [f"{self.disturbed_fraction:.2%} of steps disturbed"] * (
            self.disturbed_fraction > 0
        )
        return parts + [str(self.held_out)] * bool(self.held_out) + self.notes

    def __str__(self) -> str:
        return self.problem or ", ".join(self.format_lines())
