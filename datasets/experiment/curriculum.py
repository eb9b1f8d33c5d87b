"""Which physics each stage trains on: the config's ladder, or levels steered to the target.

A level has a [low, high] range for every parameter, and each level contains the previous one.
"""

import math
from dataclasses import dataclass

from uarl.datasets.identification.result import Identification
from uarl.datasets.simulation.distribution import ParameterDistribution, Ranges, format_ranges
from uarl.datasets.simulation.parameters import Parameter

MAX_STEP_FACTOR = 3.0  # by which a steered level moves a logarithmic bound
OVERSHOOT = 0.25  # the fraction of its distance by which the last level passes the target


@dataclass
class Curriculum:
    levels: list[Ranges]
    parameters: dict[str, Parameter]
    is_first_range_known: bool = True  # False for a user's dataset that could not be identified
    first_level: int = 0

    def get_distribution(self, level: int) -> ParameterDistribution:
        return ParameterDistribution(self.levels[level])

    def get_repulsive_distribution(self, level: int) -> ParameterDistribution:
        """The region that the next level adds to `level`."""
        return ParameterDistribution(self._get_next_ranges(level), self.levels[level])

    def get_shifted_distribution(self, level: int) -> ParameterDistribution:
        """The bounds that the next level moves, on which detection is measured."""
        current, frontier = self.levels[level], {}
        for name, bounds in self._get_next_ranges(level).items():
            moved = [new for new, old in zip(bounds, current[name]) if new != old]
            frontier[name] = (moved * 2)[:2] or bounds
        return ParameterDistribution(frontier, current)

    def get_trained_ranges(self, level: int) -> Ranges | None:
        return self.levels[level] if self.is_first_range_known or level else None

    def get_changed_ranges(self, ranges: Ranges) -> Ranges:
        return {k: each for k, each in ranges.items() if each != [self.parameters[k].nominal] * 2}

    def _get_next_ranges(self, level: int) -> Ranges:
        """The last level is extrapolated, since its stage needs repulsive data too."""
        if level + 1 < len(self.levels):
            return self.levels[level + 1]
        current, previous = self.levels[level], self.levels[max(level - 1, 0)]
        if previous == current:
            name = next(iter(current))
            return current | {name: [current[name][0] / 1.25, current[name][1] * 1.25]}
        ranges = {}
        for name, (low, high) in current.items():
            parameter, (previous_low, previous_high) = self.parameters[name], previous[name]
            if low != previous_low:
                low = parameter.decode(2 * parameter.encode(low) - parameter.encode(previous_low))
            ranges[name] = [low, min(2 * high - previous_high, parameter.upper)]
        return ranges

    def steer(self, identification: Identification) -> str | None:
        """Keep the levels that approach the target, and append levels that reach it.

        Returns a message if that changes `levels`.
        """
        if identification.problem:
            return None
        missing = {k: [each.parameter.nominal] * 2 for k, each in identification.estimates.items()}
        ladder = [
            level | {k: missing[k] for k in missing if k not in level} for level in self.levels
        ]
        distances = [_compute_distance(level, identification) for level in ladder]
        count = next(
            (i for i in range(1, len(ladder)) if distances[i] >= distances[i - 1]), len(ladder)
        )
        start = ladder[count - 1]
        goal = start | _get_goal(start, identification)
        if goal == start:
            return None
        moved = {name: goal[name] for name in goal if goal[name] != start[name]}
        ratios = [
            new / old
            for name in moved
            for new, old in zip(goal[name], start[name])
            if self.parameters[name].is_logarithmic
        ]
        step_count = max(
            [1, *(math.ceil(abs(math.log(ratio, MAX_STEP_FACTOR))) for ratio in ratios)]
        )
        steps = [
            self._interpolate(start, moved, step / step_count) for step in range(1, step_count)
        ]
        self.levels = [*ladder[:count], *steps, goal]
        prefix = "The ladder does not reach the target, so training leaves it. " * (len(ladder) > 1)
        return f"{prefix}Steering to {format_ranges(moved)}."

    def _interpolate(self, start: Ranges, goal: Ranges, fraction: float) -> Ranges:
        ranges = dict(start)
        for name, bounds in goal.items():
            is_logarithmic = self.parameters[name].is_logarithmic
            ranges[name] = [
                old * (new / old) ** fraction if is_logarithmic else old + (new - old) * fraction
                for new, old in zip(bounds, start[name])
            ]
        return ranges


def get_hull(ranges: Ranges, other: Ranges) -> Ranges:
    return ranges | {
        name: [min(ranges[name][0], low), max(ranges[name][1], high)]
        for name, (low, high) in other.items()
    }


def _compute_distance(ranges: Ranges, identification: Identification) -> float:
    """How far the target lies outside `ranges`, summed over its parameters."""
    estimates = identification.estimates
    names = identification.get_out_of_range_parameters(ranges)
    return sum(
        math.log1p(estimates[k].compute_excess(estimates[k].range, ranges[k])) for k in names
    )


def _get_goal(start: Ranges, identification: Identification) -> Ranges:
    """New ranges for the parameters that `start` may not cover, with the target inside them."""
    goal, names = {}, identification.get_out_of_range_parameters(start)
    for name in names + identification.get_inconclusive_parameters(start):
        estimate, (lower, upper) = identification.estimates[name], start[name]
        (low, high), parameter = estimate.bounds, estimate.parameter
        if high > upper:
            margin = 0.02 * (
                high if parameter.is_logarithmic or name == "noise" else parameter.scale
            )
            upper = min(high + max(OVERSHOOT * (high - upper), margin), parameter.upper)
        if low < lower and name != "noise":
            margin = OVERSHOOT * (parameter.encode(lower) - parameter.encode(low))
            lower = parameter.decode(parameter.encode(low) - min(max(margin, 0.02), 0.22))
        goal[name] = [lower, upper]
    return goal
