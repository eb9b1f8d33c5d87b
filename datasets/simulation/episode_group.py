"""Episodes that are stepped together, each under the noise and disturbances of its scenario."""

import numpy as np

from uarl.datasets.simulation.distribution import Scenario
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.simulation.state_map import get_state_map
from uarl.datasets.simulation.stepping import DIVERGENCE_WARNINGS, Stepper
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import RunError


class EpisodeGroup:
    """Records the current episode of each of `count` simulations. `steps` has their lengths."""

    def __init__(
        self,
        simulator: Simulator,
        stepper: Stepper,
        count: int,
        horizon: int,
        is_shared: bool = True,
    ) -> None:
        stepper.allocate(count, is_shared)
        self.simulator, self.stepper, self.horizon = simulator, stepper, horizon
        self.scenarios = [Scenario({})] * count
        self.observations = np.zeros((count, horizon + 1, simulator.observation_size), np.float32)
        self.actions = np.zeros((count, horizon, len(simulator.low)), np.float32)
        self.rewards = np.zeros((count, horizon), np.float32)
        self.steps = np.zeros(count, int)
        self.terminated, self.succeeded = np.zeros((2, count), bool)
        # The scenarios' arrays by field name, one row each. A field that none has set is absent.
        self._effects: dict[str, np.ndarray] = {}
        self._has_physics_changes = False

    def reset(
        self,
        indices: np.ndarray,
        scenarios: list[Scenario],
        seeds: list[int],
        rng: np.random.Generator,
    ) -> None:
        for index, scenario in zip(indices, scenarios):
            self.scenarios[index] = scenario
            self._has_physics_changes |= bool(scenario.physics_changes)
            for name in ("sensor_noise_std", "state_offsets", "velocity_offsets", "dropouts"):
                value = getattr(scenario, name)
                if value is not None and name not in self._effects:
                    self._effects[name] = np.zeros((len(self.steps), *value.shape), value.dtype)
                if name in self._effects:
                    self._effects[name][index] = 0 if value is None else value
        self.steps[indices] = 0
        self._record_observations(indices, self.stepper.reset(indices, scenarios, seeds), rng)

    def get_observations(self, indices: np.ndarray) -> np.ndarray:
        return self.observations[indices, self.steps[indices]]

    def step(
        self, indices: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns whether each episode of `indices` has ended."""
        steps = self.steps[indices]
        if self._has_physics_changes:
            for index, step in zip(indices.tolist(), steps.tolist()):
                if step in (changes := self.scenarios[index].physics_changes):
                    self.stepper.set_physics(index, changes[step])
        self.actions[indices, steps] = applied = actions.astype(np.float32)
        if "dropouts" in self._effects:
            applied[self._effects["dropouts"][indices, steps]] = 0
        if "velocity_offsets" in self._effects:
            positions = np.zeros((len(indices), self.simulator.core.model.nq))
            velocities = self._effects["velocity_offsets"][indices, steps]
            self.stepper.add_state_offsets(indices, np.hstack([positions, velocities]))
        result = self.stepper.step(indices, applied)
        if "state_offsets" in self._effects:
            self._add_state_offsets(indices, steps, result.observations)
        self.rewards[indices, steps], self.steps[indices] = result.rewards, steps + 1
        self._record_observations(indices, result.observations, rng)
        self.terminated[indices], self.succeeded[indices] = result.terminated, result.succeeded
        return result.terminated | result.truncated | (steps + 1 == self.horizon)

    def get_transitions(self, index: int, first_step: int = 0) -> Dataset:
        """A view of an episode from `first_step` on. One that has not ended shows a time-out."""
        length, physics = self.steps[index], self.scenarios[index].physics
        states, rows = self.observations[index, first_step : length + 1], slice(first_step, length)
        arrays = states[:-1], self.actions[index, rows], self.rewards[index, rows], states[1:]
        # MuJoCo resets a simulation that diverges, and continues without an error.
        counts = self.stepper.get_warning_counts(index)
        causes = [name for name, warning in DIVERGENCE_WARNINGS.items() if counts[warning]]
        if causes or not all(np.isfinite(array).all() for array in arrays):
            values = ", ".join(f"{name}={value:g}" for name, value in physics.items())
            raise RunError(
                f"the simulation diverged ({', '.join(causes) or 'NaN or infinite values'}) in "
                f"env={self.simulator.env_id} with {values or 'nominal physics'}"
            )
        is_last, is_terminated = np.arange(first_step, length) == length - 1, self.terminated[index]
        metadata = {"physics": physics, "succeeded": bool(self.succeeded[index])}
        return Dataset(*arrays, is_last & is_terminated, is_last & ~is_terminated, metadata)

    def _record_observations(
        self, indices: np.ndarray, values: np.ndarray, rng: np.random.Generator
    ) -> None:
        if "sensor_noise_std" in self._effects:
            noise_std = self._effects["sensor_noise_std"][indices]
            values = values + noise_std * rng.standard_normal(values.shape)
        self.observations[indices, self.steps[indices]] = values

    def _add_state_offsets(
        self, indices: np.ndarray, steps: np.ndarray, observations: np.ndarray
    ) -> None:
        """Disturb the simulations, and `observations` in place."""
        offsets = self._effects["state_offsets"][indices, steps]
        scenarios = [self.scenarios[index] for index in indices]
        if correction := next((each.correction for each in scenarios if each.correction), None):
            gains = np.array([[each.correction_gain * bool(each.correction)] for each in scenarios])
            previous = self.actions[indices, steps - 1] * (steps > 0)[:, None]
            inputs = self.observations[indices, steps], self.actions[indices, steps], previous
            offsets += gains * correction(*inputs)
        if offsets.any() and (state_map := get_state_map(self.simulator.env_id)):
            model = self.simulator.core.model
            state_offsets = np.zeros((len(indices), model.nq + model.nv))
            state_offsets[:, state_map.indices] = offsets
            self.stepper.add_state_offsets(indices, state_offsets)
            observations[:, state_map.columns] += offsets
