"""Transitions grouped in episodes, and the .npz they are saved as."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.storage.files import compute_digest, write_atomically

DATASET_FORMAT = 1
KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


@dataclass(frozen=True)
class Dataset:
    """Every episode's last row is a terminal or a time-out. Only terminals stop bootstrapping."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    metadata: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def episode_count(self) -> int:
        return len(self.get_episode_start_indices())

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, key) for key in KEYS}

    def get_episode_start_indices(self) -> np.ndarray:
        return np.flatnonzero(np.r_[True, (self.terminals | self.timeouts)[:-1]])

    def get_episode_rows(self) -> list[np.ndarray]:
        """The row indices of each episode."""
        return np.split(np.arange(len(self)), self.get_episode_start_indices()[1:])

    def get_returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards.astype(np.float64), self.get_episode_start_indices())

    def get_termination_rate(self) -> float:
        """The fraction of episodes that end in a terminal state."""
        return float(self.terminals.sum() / self.episode_count)

    def get_failure_mask(self) -> np.ndarray:
        """Terminal rows, except those of episodes that the task reported as successes."""
        mask = self.terminals.copy()
        if len(succeeded := self.metadata.get("succeeded", [])) == self.episode_count:
            mask[self.terminals | self.timeouts] &= ~np.array(succeeded, bool)
        return mask

    def get_valid_transition_mask(self) -> np.ndarray:
        """Rows whose next observation is known: a file may lack it at each episode's end."""
        return ~((self.terminals | self.timeouts) & bool(self.metadata.get("last_next_unknown")))

    def select_episodes(self, episodes: Iterable[np.ndarray]) -> "Dataset":
        """A dataset with one episode for each array of row indices in `episodes`."""
        episodes = list(episodes)
        rows = np.concatenate(episodes)
        arrays = {key: array[rows] for key, array in self.get_arrays().items()}
        last_rows = np.cumsum([len(episode) for episode in episodes]) - 1
        arrays["timeouts"][last_rows] = ~arrays["terminals"][last_rows]
        return Dataset(**arrays, metadata=self.metadata)

    def truncate_episodes(self, max_steps: int | None) -> "Dataset":
        """The first `max_steps` of each episode; None keeps all."""
        if max_steps is None:
            return self
        return self.select_episodes(rows[:max_steps] for rows in self.get_episode_rows())

    def sample_episodes(self, max_count: int) -> "Dataset":
        """At most `max_count` episodes, the same ones on every call."""
        episodes = self.get_episode_rows()
        indices = np.random.default_rng(0).permutation(len(episodes))[:max_count]
        return self.select_episodes(episodes[index] for index in sorted(indices))

    def compute_digest(self) -> str:
        return compute_digest(*self.get_arrays().values())

    def save(self, path: Path) -> None:
        metadata = json.dumps(self.metadata | {"format": DATASET_FORMAT})
        write_atomically(path, self.get_arrays() | {"metadata": np.array(metadata)})


def concatenate_datasets(parts: list[Dataset], **metadata: Any) -> Dataset:
    arrays = {key: np.concatenate([getattr(part, key) for part in parts]) for key in KEYS}
    return Dataset(**arrays, metadata=metadata)


def flatten_observation(observation: Any, leading_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Concatenate a Dict observation in sorted key order, since its own order varies."""
    if isinstance(observation, dict):
        keys = sorted(observation)
        return np.concatenate(
            [flatten_observation(observation[k], leading_shape) for k in keys], -1
        )
    return np.asarray(observation).reshape(*leading_shape, -1)
