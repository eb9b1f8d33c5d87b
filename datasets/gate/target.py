"""A log from the real system, and simulation in the model identified from it."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from uarl.datasets.identification.result import Identification
from uarl.datasets.simulation.distribution import ParameterDistribution, ScenarioDistribution
from uarl.datasets.simulation.log_replay import set_logged_state
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import Simulator, get_simulator
from uarl.datasets.storage.dataset import Dataset

MIN_REFERENCE_FRACTION = 0.25  # of the nominal gain over idling, which any reference must reach
BEHAVIOR_EPISODES = 30
REWARD_ROWS = 2000


class GateStream(IntEnum):
    PERFORMANCE = 200
    IDLE = 201
    BEHAVIOR = 202
    CONTROLLER = 203
    SENSITIVITY = 204
    NOMINAL = 205


@dataclass(frozen=True)
class GateSettings:
    """The meaning of each field is that of the `TaskConfig` field of the same name."""

    gate: str = "full"
    competence: float = 0.85
    reference_return: float | None = None
    max_termination_rate: float = 0.1
    termination: str = "failure"
    seed: int = 0
    thread_count: int = 1


def measure_nominal_return(env_id: str, policy: Policy, settings: GateSettings) -> float:
    policy = policy.make_deterministic()
    seed, nominal = [settings.seed, int(GateStream.NOMINAL)], ParameterDistribution({})
    return float(
        run_episodes(env_id, policy, nominal, 4, seed, settings.thread_count).get_returns().mean()
    )


def get_failures(rollouts: Dataset, termination: str) -> np.ndarray:
    """Whether each episode failed. A termination that the task calls a success never did."""
    is_failure = ~rollouts.terminals if termination == "success" else rollouts.get_failure_mask()
    return is_failure[rollouts.terminals | rollouts.timeouts]


@dataclass(frozen=True)
class Target:
    env_id: str
    log: Dataset
    identification: Identification
    settings: GateSettings
    nominal_return: float  # of the behaviour policy, or the judged one, at nominal physics
    behavior: Policy | None = None

    @property
    def simulator(self) -> Simulator:
        return get_simulator(self.env_id)

    def simulate(
        self,
        policy: Policy,
        count: int,
        *stream: int,
        scenarios: ScenarioDistribution | None = None,
    ) -> Dataset:
        """Episodes in the identified system, or in `scenarios`."""
        scenarios = scenarios or self.identification.scenarios
        assert scenarios is not None
        seed = [self.settings.seed, *map(int, stream)]
        return run_episodes(self.env_id, policy, scenarios, count, seed, self.settings.thread_count)

    def get_failures(self, rollouts: Dataset) -> np.ndarray:
        return get_failures(rollouts, self.settings.termination)

    @cached_property
    def idle_return(self) -> float:
        """The return of the middle of the action range. Ant earns about 1,000 by standing."""
        idle = load_policy("idle", self.simulator)
        return float(self.simulate(idle, 4, GateStream.IDLE).get_returns().mean())

    @cached_property
    def behavior_rollouts(self) -> Dataset | None:
        if not (self.behavior and self.identification.scenarios):
            return None
        return self.simulate(self.behavior, BEHAVIOR_EPISODES, GateStream.BEHAVIOR)

    @cached_property
    def logged_rewards(self) -> np.ndarray:
        """The task's reward for evenly spaced rows. A log's may be missing or on another scale."""
        simulator, log, rewards = self.simulator, self.log, []
        if log.metadata.get("is_replayed"):
            return log.rewards
        simulator.reset(self.identification.get_changed_physics() | {"action_delay": 0.0}, seed=0)
        count = min(len(log), REWARD_ROWS)
        # The jitter keeps a fixed stride from sampling one phase of a gait.
        for row in (np.arange(count) + np.random.default_rng(0).random(count)) * len(log) / count:
            set_logged_state(simulator, log.observations[int(row)])
            rewards.append(simulator.step(log.actions[int(row)])[1])
        return np.array(rewards)

    @cached_property
    def logged_return(self) -> float:
        """The log's return for one episode of the task's length, however it was recorded or cut."""
        log = self.log
        fractions = (
            np.diff(log.get_episode_start_indices(), append=len(log)) / self.simulator.horizon
        )
        terminated = log.terminals[log.terminals | log.timeouts]
        episode_count = np.where(terminated, np.maximum(fractions, 1), fractions).sum()
        return float(self.logged_rewards.mean() * len(log) / episode_count)

    @cached_property
    def reference_return(self) -> float:
        """The best known return here. The floor keeps a controller that fails from setting it."""
        if self.settings.reference_return is not None:
            return self.settings.reference_return
        gain = self.nominal_return - self.idle_return
        rollouts = self.behavior_rollouts
        behavior_return = float(rollouts.get_returns().mean()) if rollouts else -math.inf
        return max(
            self.idle_return + MIN_REFERENCE_FRACTION * gain, self.logged_return, behavior_return
        )
