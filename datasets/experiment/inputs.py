"""Load and validate the policy and datasets that a config names."""

from dataclasses import dataclass

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.identification.target_log import TargetLog, load_target_log
from uarl.datasets.simulation.log_replay import load_log
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.recipes import RECIPES, make_recipe
from uarl.datasets.simulation.simulator import get_simulator, is_model_file
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import compute_digest


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset | None  # D_0, if the config names one
    target_log: TargetLog | None
    behavior: Policy | None  # None in plain offline RL on a given dataset
    is_recipe: bool  # whether `dataset` was generated
    randomizes: bool  # whether the run is UARL's loop, on a task that has physical parameters

    def compute_digest(self) -> str:
        """A recipe's episodes depend on the processor, so the config's name identifies them."""
        parts = (None if self.is_recipe else self.dataset, self.target_log, self.behavior)
        return compute_digest([part and part.compute_digest() for part in parts])


def load_inputs(config: TaskConfig) -> Inputs:
    require(not is_model_file(config.env), f"env {config.env} has no reward: training needs a task")
    simulator = get_simulator(config.env)
    for ranges in (config.stand_in, *config.get_ladder_levels()):
        simulator.check_ranges(ranges)
    randomizes = bool(simulator.parameters) and config.in_loop
    behavior = load_policy(config.policy, simulator) if randomizes or not config.dataset else None
    target_log = (
        load_target_log(config.target, config.columns, simulator) if config.target else None
    )
    dataset = None
    if config.dataset in RECIPES:  # one fixed dataset for all seeds, as in D4RL
        threads = config.simulation_threads
        dataset = make_recipe(config.env, config.dataset, config.episodes, 0, threads)
    elif config.dataset:
        dataset = load_log(config.dataset, simulator)
        has_transition = dataset.get_valid_transition_mask().any()
        require(
            not dataset.metadata.get("rewards_unknown"), f"{config.dataset}: has no 'rewards' array"
        )
        require(has_transition, f"{config.dataset}: no row has a next observation")
    if dataset and target_log:
        is_distinct = dataset.compute_digest() != target_log.compute_digest()
        require(is_distinct, "target and dataset hold the same episodes")
    return Inputs(dataset, target_log, behavior, config.dataset in RECIPES, randomizes)
