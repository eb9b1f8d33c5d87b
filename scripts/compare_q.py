"""SQOG's sanity check: each run's learned Q against Monte Carlo Q, across one action dimension.

    python scripts/compare_q.py --runs "[runs/sqog, runs/td3bc]" --out q.png

States come from an episode of the medium policy. The Monte Carlo value takes the action there, and
then follows the run's own policy.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from matplotlib.figure import Figure

from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.policy_files import list_run_files
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.log_replay import set_logged_state
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.simulation.state_map import get_state_map
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import check_outputs
from uarl.scripts.finished_run import FinishedRun, open_run

SWEEP = np.linspace(-1, 1, 21)


@dataclass
class Config:
    runs: list[str]  # finished runs on one task
    out: str  # the figure
    steps: list[int] = field(default_factory=lambda: [50, 150, 250])  # the states' time steps
    dimension: int = 0  # the action that is varied; the others stay as logged


def compute_monte_carlo_q(run: FinishedRun, observation: np.ndarray, action: np.ndarray) -> float:
    simulator, total = get_simulator(run.config.env), 0.0
    controller = run.policy.start_episodes(1, np.random.default_rng(0))
    simulator.reset({}, seed=0)
    set_logged_state(simulator, observation)
    for step in range(600):  # at a discount of 0.99, the remainder is 0.2% of the sum
        observation, reward, terminated, _, _ = simulator.step(action)
        total += run.config.discount**step * reward
        if terminated:
            break
        action = controller(observation[None].astype(np.float32), np.arange(1))[0]
    return total


def main(config: Config) -> None:
    runs = [open_run(directory) for directory in config.runs]
    require(len({run.config.env for run in runs}) == 1, "runs must share one task")
    env = runs[0].config.env
    require(get_state_map(env), f"the state of {env} cannot be rebuilt from its observations")
    check_outputs([config.out], [path for run in runs for path in list_run_files(run.directory)])
    episode = run_episodes(
        env, load_policy("medium", get_simulator(env)), ParameterDistribution({}), 1, [0]
    )
    require(max(config.steps) < len(episode), f"steps: the episode has only {len(episode)}")
    require(0 <= config.dimension < episode.actions.shape[1], "dimension: no such action")

    figure = Figure((3.2 * len(config.steps), 2.5 * len(runs)), layout="constrained")
    for row, run in zip(figure.subplots(len(runs), len(config.steps), squeeze=False), runs):
        errors = []
        for axes, step in zip(row, config.steps):
            sweep = episode.select_episodes([np.array([step])] * len(SWEEP))
            sweep.actions[:, config.dimension] = SWEEP
            rows = torch.from_numpy(
                run.deployed.agent.normalizer.pack(sweep, np.arange(len(SWEEP)))
            )
            state, action, *_ = run.deployed.agent.normalizer.unpack(rows)
            learned = (
                run.algorithm.compute_q(run.deployed.agent.critic, state, action)
                .amin(0)
                .detach()
                .numpy()
            )
            monte_carlo = [
                compute_monte_carlo_q(run, sweep.observations[0], a) for a in sweep.actions
            ]
            axes.plot(SWEEP, learned - learned.mean(), label="learned")
            axes.plot(
                SWEEP, np.subtract(monte_carlo, np.mean(monte_carlo)), ".", label="Monte Carlo"
            )
            axes.axvline(
                episode.actions[step, config.dimension], color="gray", ls=":", label="logged"
            )
            means = f"means {learned.mean():.0f} learned, {np.mean(monte_carlo):.0f} true"
            axes.set_title(f"{run.algorithm.ALGORITHM}, step {step}\n{means}", fontsize="medium")
            axes.set_xlabel(f"action {config.dimension}")
            errors.append(np.std(learned - monte_carlo))
        row[0].set_ylabel("Q less its mean")
        print(f"{run.algorithm.ALGORITHM}: error of Q's shape {np.round(errors, 2)}")
    figure.axes[0].legend(fontsize="small", frameon=False)
    figure.savefig(config.out, dpi=90)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
