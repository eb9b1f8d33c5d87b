"""The Policy protocol, and the multilayer perceptron that UARL's own policies are stored as."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import compute_digest, write_atomically

POLICY_FORMAT = 2  # version 2 adds `activation`; a ReLU network is still written as version 1
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ReLU": lambda x: np.maximum(x, 0, out=x),
    "Tanh": np.tanh,
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}

# (observations, the episode index of each row) -> actions in the task's units
Controller = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Policy(Protocol):
    def start_episodes(self, episode_count: int, rng: np.random.Generator) -> Controller:
        """A controller with fresh internal state for each of `episode_count` episodes."""

    def make_deterministic(self) -> "Policy":
        """The same policy without sampling noise."""

    def compute_digest(self) -> str: ...

    def store(self, stem: Path) -> Path | None:
        """Write it at `stem` plus its format's suffix. None for a policy that is Python code."""


@dataclass(frozen=True)
class MLPPolicy:
    """The last layer gives the mean action and then, if the policy samples, the log-stds."""

    layers: list[tuple[np.ndarray, np.ndarray]]  # (in, out) weights and biases; none is uniform
    mean: np.ndarray  # observations enter as (observation - mean) / std
    std: np.ndarray
    low: np.ndarray  # the actions that outputs of -1 and 1 map to
    high: np.ndarray
    tanh: bool = True  # else the output is clipped
    activation: str = "ReLU"

    def __call__(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shape = (len(observations), len(self.low))
        if not self.layers:
            return rng.uniform(self.low, self.high, shape).astype(np.float32)
        x = (observations - self.mean) / self.std
        for weight, bias in self.layers[:-1]:
            x = ACTIVATIONS[self.activation](x @ weight + bias)
        x = x @ self.layers[-1][0] + self.layers[-1][1]
        if x.shape != shape:
            std = np.exp(x[:, shape[1] :].clip(-20, 2))
            x = x[:, : shape[1]] + std * rng.standard_normal(shape, np.float32)
        x = np.tanh(x) if self.tanh else x.clip(-1, 1)
        return (self.high + self.low) / 2 + (self.high - self.low) / 2 * x

    def start_episodes(self, episode_count: int, rng: np.random.Generator) -> Controller:
        return lambda observations, _: self(observations, rng)

    def make_deterministic(self) -> "MLPPolicy":
        size = len(self.low)
        head = [(weight[:, :size].copy(), bias[:size]) for weight, bias in self.layers[-1:]]
        return replace(self, layers=self.layers[:-1] + head)

    def get_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"mean": self.mean, "std": self.std, "low": self.low, "high": self.high}
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"weight{index}": weight, f"bias{index}": bias}
        return arrays

    def compute_digest(self) -> str:
        # Run directories store this digest, so its value for a ReLU network must not change.
        activation = 0.0 if self.activation == "ReLU" else self.activation
        return compute_digest(self.tanh, activation, *self.get_arrays().values())

    def store(self, stem: Path, **notes: object) -> Path:
        metadata = {"format": 1, "tanh": self.tanh, **notes}
        if self.activation != "ReLU":
            metadata |= {"format": POLICY_FORMAT, "activation": self.activation}
        path = stem.with_suffix(".npz")
        write_atomically(path, self.get_arrays() | {"metadata": np.array(json.dumps(metadata))})
        return path


def read_mlp_policy(path: Path) -> MLPPolicy:
    with np.load(path, allow_pickle=False) as file:
        metadata = json.loads(str(file["metadata"]))
        require(metadata["format"] <= POLICY_FORMAT, "needs a newer UARL")
        depth = sum(key.startswith("weight") for key in file)
        layers = [(file[f"weight{index}"], file[f"bias{index}"]) for index in range(depth)]
        mean, std, low, high = (file[key] for key in ("mean", "std", "low", "high"))
    activation = metadata.get("activation", "ReLU")
    require(activation in ACTIVATIONS, f"has the unknown activation {activation}")
    return MLPPolicy(layers, mean, std, low, high, metadata["tanh"], activation)


@dataclass(frozen=True)
class NoisyPolicy:
    """`policy` with Gaussian noise of `noise_std` times half the action range."""

    policy: Policy
    noise_std: float
    low: np.ndarray
    high: np.ndarray

    def start_episodes(self, episode_count: int, rng: np.random.Generator) -> Controller:
        controller = self.policy.start_episodes(episode_count, rng)
        std = self.noise_std * np.nan_to_num((self.high - self.low) / 2, posinf=1)
        return lambda *inputs: rng.normal(controller(*inputs), std).clip(self.low, self.high)

    def make_deterministic(self) -> Policy:
        return self.policy.make_deterministic()

    def compute_digest(self) -> str:
        return compute_digest(self.policy.compute_digest(), self.noise_std)

    def store(self, stem: Path) -> None:
        return None
