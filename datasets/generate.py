"""Roll out a policy in a randomized MuJoCo task and save the episodes.

    python datasets/generate.py --env Ant-v4 --policy expert --episodes 10 --mass 7 --out ant.npz

Each physics value is a number or [low, high], sampled for every episode. Any named parameter is a
flag, as in --body_mass/torso 5; `python scripts/describe.py --env ID` lists them.
The algorithm scripts get their data through this module, and import nothing else of the project.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from uarl.datasets.experiment.config import (
    BaselineConfig,
    Bounds,
    EpisodeCount,
    Fraction,
    NonNegative,
    Seed,
    TaskConfig,
    by_mode,
    check_bounds,
)
from uarl.datasets.experiment.machine import check_weight_count, make_compile_fn, set_up_torch
from uarl.datasets.experiment.physics_options import PhysicsOptions
from uarl.datasets.experiment.preparation import Experiment, prepare_experiment
from uarl.datasets.experiment.progress import StageResult
from uarl.datasets.experiment.run import Run, start_run
from uarl.datasets.experiment.seeds import run_script, train_seeds
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.recipes import make_recipe
from uarl.datasets.simulation.rollout import collect_episodes, count_cores
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.files import check_outputs
from uarl.datasets.storage.readers import load_dataset

__all__ = ["Bounds", "Fraction", "NonNegative", "TaskConfig", "by_mode", "run_script"]
__all__ += ["Dataset", "Experiment", "Run", "StageResult", "prepare_experiment", "start_run"]
__all__ += [
    "BaselineConfig",
    "check_weight_count",
    "get_simulator",
    "make_compile_fn",
    "set_up_torch",
    "train_seeds",
]


@dataclass
class Config(PhysicsOptions):
    env: str  # a Gymnasium id
    out: str  # the .npz to write
    policy: str = "expert"  # a policy as for training, or the recipe medium-expert or medium-replay
    episodes: EpisodeCount = 10
    seed: Seed = 0
    threads: Annotated[int | None, Bounds(1, 1024)] = None  # default: all cores
    overwrite: bool = False  # replace `out` if it holds other data


def generate_dataset(config: Config) -> Dataset:
    check_bounds(config)
    distribution, threads = config.make_distribution(config.env), config.threads or count_cores()
    if config.policy in ("medium-expert", "medium-replay"):
        require(not distribution.outer, f"{config.policy} is a recipe for stock physics only")
        return make_recipe(config.env, config.policy, config.episodes, config.seed, threads)
    policy = load_policy(config.policy, get_simulator(config.env))
    return collect_episodes(
        config.env, policy, distribution, config.episodes, [config.seed], threads
    )


def is_generated(path: Path) -> bool:
    """Simulated data can be generated again. A log from a real system cannot."""
    try:
        return "format" in load_dataset(str(path)).metadata
    except InputError:
        return False


def main(config: Config) -> None:
    path = Path(config.out).expanduser()
    check_outputs([path], [config.policy])
    is_replaceable = not path.exists() or config.overwrite or is_generated(path)
    require(is_replaceable, f"out {path} exists and this script did not write it; add --overwrite")
    dataset = generate_dataset(config)
    dataset.save(path)
    returns = dataset.get_returns()
    print(f"{path}: {len(returns)} episodes, {len(dataset)} steps, return {returns.mean():.1f}")


if __name__ == "__main__":
    run_script(main, Config, __doc__)
