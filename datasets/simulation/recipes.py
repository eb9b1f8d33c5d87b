"""D4RL's recipes, collected here with our own policies, and its reference scores."""

import subprocess
import sys

from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import get_task_name, load_policy
from uarl.datasets.simulation.rollout import collect_episodes, get_cache_directory
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset, concatenate_datasets
from uarl.datasets.storage.errors import RunError, require
from uarl.datasets.storage.readers import load_dataset

RECIPES = ("random", "medium", "medium-replay", "medium-expert", "expert", "medium-falling")
MEDIUM_FLAGS = {  # how scripts/train_behavior.py trained each shipped medium policy
    "ant": "--entropy -1.5",
    "halfcheetah": "--n_step 1 --memory 200000",
    "hopper": "--discount 0.995 --entropy 0 --n_step 5",
    "swimmer": "--discount 0.9999 --n_step 10 --entropy -3 --check_every 1600",
    "walker2d": "--discount 0.995 --entropy -0.5",
}
D4RL_SCORES = {  # the returns that score 0 and 100 (Fu et al., 2020)
    "ant": (-325.6, 3879.7),
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
}


def make_recipe(env_id: str, recipe: str, episodes: int, seed: int, thread_count: int) -> Dataset:
    if recipe == "medium-replay":
        return _medium_replay(env_id)
    parts = []
    for name in ("medium", "expert") if recipe == "medium-expert" else (recipe,):
        policy = load_policy(name, get_simulator(env_id))
        parts.append(
            collect_episodes(
                env_id, policy, ParameterDistribution({}), episodes, [seed], thread_count
            )
        )
    return concatenate_datasets(parts, env=env_id, recipe=recipe)


def _medium_replay(env_id: str) -> Dataset:
    """All that SAC saw on its way to a medium return. Its size is whatever that took."""
    directory = get_cache_directory() / f"behavior_{env_id}"
    if not (directory / "medium_replay.npz").exists():
        flags = MEDIUM_FLAGS.get(get_task_name(env_id))
        require(flags, f"medium-replay for {env_id}: run scripts/train_behavior.py with a --goal")
        print(f"Training SAC to a medium return for its replay buffer, once, in {directory}")
        command = [sys.executable, "-m", "uarl.scripts.train_behavior", "--until", "medium"]
        if subprocess.run(
            [*command, *str(flags).split(), f"--env={env_id}", f"--out={directory}"]
        ).returncode:
            raise RunError("scripts/train_behavior.py failed; its message is above")
    return load_dataset(str(directory / "medium_replay.npz"), get_simulator(env_id))


def get_score_references(env_id: str, dataset: Dataset) -> tuple[float, float, str] | None:
    """The returns that score 0 and 100, and whose they are."""
    if "references" in dataset.metadata:
        return tuple(dataset.metadata["references"])
    scores = "?" not in env_id and D4RL_SCORES.get(get_task_name(env_id))  # options change returns
    return (*scores, "D4RL") if scores else None
