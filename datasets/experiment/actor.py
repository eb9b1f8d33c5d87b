"""Convert a trained agent to the policy that is simulated, judged, stored and exported."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from uarl.datasets.simulation.policy import Controller, MLPPolicy, Policy
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.files import compute_digest, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

ACTION_TOLERANCE = 1e-3  # between two forms of one actor, as a fraction of the action range
INITIAL_LOG_STD = -2.0


class Deployable(Protocol):
    """An algorithm's `DeployedAgent`: a float32 torch module on the CPU."""

    agent: Any  # has a `normalizer`

    def __call__(self, observation: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Actions in the task's units, and the critics' variance at them."""

    def score_episodes(self, dataset: Dataset) -> np.ndarray: ...

    def compute_threshold(self, scores: np.ndarray) -> float: ...


@dataclass(frozen=True)
class TorchPolicy:
    """An actor that `MLPPolicy` cannot express. It runs in torch, and is stored by torch.export."""

    deployed: Deployable

    def start_episodes(self, episode_count: int, rng: np.random.Generator) -> Controller:
        import torch

        return lambda observations, _: self.deployed(torch.tensor(observations))[0].numpy()

    def make_deterministic(self) -> "TorchPolicy":
        return self

    def compute_digest(self) -> str:
        return compute_digest(_compute_test_actions(self, self.deployed))

    def store(self, stem: Path) -> Path:
        import torch

        torch.export.save(export_module(self.deployed, self.deployed), content := io.BytesIO())
        write_atomically(stem.with_suffix(".pt2"), content.getbuffer())
        return stem.with_suffix(".pt2")


def export_module(module: Any, deployed: Deployable) -> Any:
    """`torch.export` of a `module` that takes any number of the observations of `deployed`."""
    import torch

    example = deployed.agent.normalizer.mean.repeat(3, 1)
    return torch.export.export(module, (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}])


def extract_policy(deployed: Deployable) -> Policy:
    """An `MLPPolicy`, which is faster and needs no torch, if one acts as `deployed` does."""
    mean, std, low, high = _get_normalization(deployed)
    with contextlib.suppress(AttributeError, IndexError, ValueError):  # a fork's own architecture
        actor = deployed.agent.actor
        layers = [(w[0].numpy(), b[0, 0].numpy()) for w, b in zip(actor.weights, actor.biases)]
        for tanh in (True, False):
            policy = MLPPolicy(layers, mean, std, low, high, tanh).make_deterministic()
            if matches_actor(policy, deployed):
                return policy
    return TorchPolicy(deployed)


def load_actor_weights(actor: Any, normalizer: Any, policy: Policy | None) -> bool:
    """Give `actor` the weights of `policy`, if that is a ReLU network no wider or deeper than it.

    Surplus units keep their inputs and get no outputs, and surplus layers pass their input on.
    Surplus outputs, which are log standard deviations, become a constant.
    """
    import torch

    if not (isinstance(policy, MLPPolicy) and policy.activation == "ReLU" and policy.layers[1:]):
        return False
    mean, std = normalizer.mean.cpu().numpy(), normalizer.std.cpu().numpy()
    (weight, bias), *hidden, head = policy.make_deterministic().layers
    first = (std / policy.std)[:, None] * weight, bias + (mean - policy.mean) / policy.std @ weight
    identity = np.eye(len(head[0])), np.zeros(len(head[0]))
    weights, biases = getattr(actor, "weights", []), getattr(actor, "biases", [])
    layers = [first, *hidden, *[identity] * (len(weights) - len(policy.layers)), head]
    shapes = [(np.array(source.shape), own.shape[1:]) for (source, _), own in zip(layers, weights)]
    if len(layers) != len(weights) or any((needed > shape).any() for needed, shape in shapes):
        return False
    with torch.no_grad():
        weights[-1].zero_()
        biases[-1].fill_(INITIAL_LOG_STD)
        for (weight, bias), own_weight, own_bias in zip(layers, weights, biases):
            own_weight[0, :, : len(bias)] = 0
            own_weight[0, : len(weight), : len(bias)] = torch.tensor(weight)
            own_bias[0, 0, : len(bias)] = torch.tensor(bias)
    return True


def matches_actor(policy: Policy, deployed: Deployable) -> bool:
    _, _, low, high = _get_normalization(deployed)
    actions, expected = (
        _compute_test_actions(each, deployed) for each in (policy, TorchPolicy(deployed))
    )
    return bool((np.abs(actions - expected) <= ACTION_TOLERANCE * (high - low)).all())


def compute_critic_fingerprint(deployed: Deployable) -> list[float]:
    """Variances on fixed inputs, which show whether a script rebuilt the same critics."""
    mean, std, low, high = _get_normalization(deployed)
    rows = np.sin(np.arange(4 * (2 * len(mean) + len(low) + 2), dtype=np.float32)).reshape(4, -1)
    observations = mean + std * rows[:, : len(mean)]
    actions = low + (high - low) * (rows[:, len(mean) :][:, : len(low)] + 1) / 2
    is_last = np.ones(4, bool)
    transitions = Dataset(observations, actions, rows[:, 0], observations, ~is_last, is_last)
    return deployed.score_episodes(transitions).tolist()


def _get_normalization(deployed: Deployable) -> list[np.ndarray]:
    normalizer = deployed.agent.normalizer
    return [getattr(normalizer, name).numpy() for name in ("mean", "std", "low", "high")]


def _compute_test_actions(policy: Policy, deployed: Deployable) -> np.ndarray:
    """Actions at fixed observations, from near the data's mean to far outside its range."""
    (mean, std, _, _), rng = _get_normalization(deployed), np.random.default_rng(0)
    deviations = np.geomspace(0.1, 10, 512)[:, None] * rng.standard_normal((512, len(mean)))
    observations = (mean + std * deviations).astype(np.float32)
    return policy.start_episodes(512, rng)(observations, np.arange(512))
