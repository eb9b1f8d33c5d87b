"""Explain a failed performance check: which parameters break the policy, and from what value."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from uarl.datasets.gate.target import GateStream, Target
from uarl.datasets.gate.verdict import Sweep, Verdict
from uarl.datasets.simulation.distribution import Scenario
from uarl.datasets.simulation.parameters import Physics
from uarl.datasets.simulation.policy import Policy

EPISODES_PER_POINT = 10
SWEEP_FRACTIONS = (0.25, 0.5, 0.75)  # of the way from the nominal value to the identified one
MAX_SCREENED, MAX_SWEPT = 8, 3


@dataclass(frozen=True)
class _ScenarioSequence:
    scenarios: Iterator[Scenario]

    def sample(self, rng: np.random.Generator) -> Scenario:
        return next(self.scenarios)


def explain_failure(verdict: Verdict, policy: Policy, target: Target, command: str) -> Verdict:
    """Add advice to a `hold`, and sweeps if it fails on performance.

    `command` is a shell command that trains for `target`.
    """
    performance, estimates = verdict.performance, target.identification.estimates
    training_advice = f"To train for this target: {command}"
    if not performance or performance.passed:
        is_trainable = verdict.failed_checks and {*verdict.failed_checks} <= {"covered", "familiar"}
        return replace(verdict, advice=[training_advice]) if is_trainable else verdict
    if problem := target.identification.problem:  # the fitted values may only compensate for it
        return replace(verdict, advice=[f"Improve the model before training: {problem}."])
    policy = policy.make_deterministic()

    def measure_points(points: list[Physics]) -> list[tuple[float, float]]:
        """The failure rate and the mean return at each point."""
        scenarios = _ScenarioSequence(
            Scenario(each) for each in points for _ in range(EPISODES_PER_POINT)
        )
        rollouts = target.simulate(
            policy, len(points) * EPISODES_PER_POINT, GateStream.SENSITIVITY, scenarios=scenarios
        )
        rates, returns = (
            np.reshape(each, (len(points), -1)).mean(1).tolist()
            for each in (target.get_failures(rollouts), rollouts.get_returns())
        )
        return list(zip(rates, returns))

    def is_broken(rate: float, mean_return: float) -> bool:
        assert performance is not None
        max_rate = max(performance.max_termination_rate, 0.15)  # one failure in ten is not enough
        is_weak = performance.termination_rate <= max_rate and mean_return < performance.min_return
        return rate > max_rate or is_weak

    # The value furthest from nominal stands for a parameter that varies.
    offsets = {
        name: max(map(each.parameter.encode, each.range), key=abs)
        for name, each in estimates.items()
        if each.is_changed
    }
    names = sorted(offsets, key=lambda name: -abs(offsets[name]))

    def get_point(name: str, fraction: float = 1) -> Physics:
        return {name: estimates[name].parameter.decode(fraction * offsets[name])}

    combined = {name: get_point(name)[name] for name in names}
    nominal, together, *alone = measure_points(
        [{}, combined, *map(get_point, names[:MAX_SCREENED])]
    )
    ranking, sweeps = sorted(zip(names, alone), key=lambda each: (-each[1][0], each[1][1])), {}
    for name, last in ranking[:MAX_SWEPT]:
        # Intermediate values are simulated only where the identified value breaks the policy.
        fractions = SWEEP_FRACTIONS if is_broken(*last) and not is_broken(*nominal) else ()
        points = [
            nominal,
            *(measure_points([get_point(name, each) for each in fractions]) if fractions else []),
            last,
        ]
        values = [get_point(name, fraction)[name] for fraction in (0, *fractions, 1)]
        breaks_at = next((value for value, point in zip(values, points) if is_broken(*point)), None)
        rates, returns = map(list, zip(*points))
        sweeps[name] = Sweep(values, rates, returns, breaks_at)

    def describe_point(rate: float, mean_return: float) -> str:
        return f"fails in {rate:.0%} of {EPISODES_PER_POINT} episodes and earns {mean_return:.4g}"

    advice = [
        f"{name} breaks the policy from {sweep.breaks_at:.4g} on (nominal {sweep.values[0]:.4g}). "
        f"At the target's {sweep.values[-1]:.4g} it "
        f"{describe_point(sweep.failure_rates[-1], sweep.returns[-1])}."
        for name, sweep in sweeps.items()
        if sweep.breaks_at is not None and not is_broken(*nominal)
    ]
    if is_broken(*nominal) and is_broken(*together):
        outcome = describe_point(*nominal)
        advice = [f"The policy misses the limits at nominal physics too, where it {outcome}."]
        if nominal[0] > 0.5 and target.settings.termination == "failure":
            advice.append("If termination means success in this task, pass --termination success.")
    elif not advice:
        identification, cause = target.identification, "too small a margin to the limits"
        if is_broken(*together):
            cause = f"the combination of {', '.join(names)}"
        elif identification.held_out:
            cause = "the model's error, or the recordings' disturbances or sensor noise"
        elif identification.disturbed_fraction or identification.sensor_noise:
            cause = "the log's disturbances or sensor noise"
        advice = [
            f"No single parameter breaks the policy. With all of them, and no disturbances, it "
            f"{describe_point(*together)}. The likely cause is {cause}."
        ]
    return replace(verdict, sensitivity=sweeps, advice=[*advice, training_advice])
