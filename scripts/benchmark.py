"""Time every part of UARL on this machine, which should be otherwise idle.

    python scripts/benchmark.py [--parts "[updates, collection]"] [--d3rlpy PYTHON]

Updates are timed through each script's `train`, on the same work as CORL's defaults.
"""

import itertools
import time

import mujoco

from uarl.datasets.experiment.options import run_script
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.scripts import timing_commands, timing_updates
from uarl.scripts.timing import Config, time_call


def benchmark_collection(config: Config) -> None:
    """Evaluation is the same rollout. The bare loop replays the same states and actions."""
    for env in config.envs:
        policy, core = load_policy("expert", get_simulator(env)), get_simulator(env).core
        sample, unobserved_count = (
            run_episodes(env, policy, ParameterDistribution({}), 5, [0]),
            1 + ("Ant" in env or "Swim" in env),
        )
        bare_seconds, split = 0.0, -core.model.nv
        for state, action in zip(sample.observations, sample.actions):
            core.data.qpos[unobserved_count:], core.data.qvel[:] = state[:split], state[split:]
            core.data.ctrl[:] = action
            bare_seconds += time_call(mujoco.mj_step, core.model, core.data, core.frame_skip)
        for threads, episodes in itertools.product(config.threads, config.episodes):
            start_time = time.perf_counter()
            steps = len(
                run_episodes(env, policy, ParameterDistribution({}), episodes, [1], threads)
            )
            rate = steps / (time.perf_counter() - start_time)
            fraction = rate / threads / (len(sample) / bare_seconds)
            label = f"steps a second, {env}, {threads} cores, {episodes} episodes"
            print(f"{label}: {rate:.0f} ({fraction:.0%} of mj_step)")


def main(config: Config) -> None:
    functions = globals() | vars(timing_commands) | vars(timing_updates)
    for part in config.parts:
        functions[f"benchmark_{part}"](config)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
