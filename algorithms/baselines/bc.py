"""Behaviour cloning: regress on the logged actions.

    python algorithms/baselines/bc.py --config configs/hopper_medium.yaml

    actor     MSE(pi(s), a)

The settings are CORL's. There are no critics, so the exported variance is zero.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uarl.datasets import generate
from uarl.datasets.generate import Bounds, Dataset, NonNegative, Run

ALGORITHM = "bc"
MIN_COMPILED_UPDATES = 40_000  # from this count on, updates are compiled

Losses = dict[str, Tensor]


@dataclass
class Config(generate.BaselineConfig):
    batch_size: Annotated[int, Bounds(1, 65_536)] = 256
    actor_lr: NonNegative = 3e-4
    width: Annotated[int, Bounds(1, 8_192)] = 256
    actor_depth: Annotated[int, Bounds(1, 32)] = 2  # hidden layers


# Networks


class MLP(nn.Module):
    """`members` ReLU networks as one batched product: (rows, in) -> (members, rows, out)."""

    layer_norm = False  # before each ReLU, with no learned scale

    def __init__(self, sizes: list[int], dtype: torch.dtype, members: int = 1) -> None:
        super().__init__()
        generate.check_weight_count(members * sum(a * b for a, b in pairwise(sizes)))
        self.dtype = dtype  # of the products; weights stay float32
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in pairwise(sizes):
            bound = fan_in**-0.5  # as nn.Linear
            self.weights.append(torch.empty(members, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(members, 1, fan_out).uniform_(-bound, bound))

    def forward(self, x: Tensor, members: int | None = None) -> Tensor:
        layers = [(w[:members], b[:members]) for w, b in zip(self.weights, self.biases)]
        *hidden, (head, head_bias) = layers
        x = x.to(self.dtype).expand(len(head), -1, -1)
        for weight, bias in hidden:
            x = x @ weight.to(self.dtype) + bias.to(self.dtype)
            x = (F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x).relu_()
        if head.shape[-1] == 1:  # values need float32: bfloat16 rounds 500 to the nearest 2
            return (x * head.mT).sum(-1, keepdim=True) + head_bias
        # Transposed, since MKL takes three times as long for a result with few columns.
        return (head.to(self.dtype).mT @ x.mT).mT.contiguous() + head_bias


class Adam(nn.Module):
    """Written out so that it compiles into the update and saves with the agent."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__()
        self.trainable = list(parameters)
        self.lr, self.step = nn.Buffer(torch.tensor(lr)), nn.Buffer(torch.zeros(()))
        self.exp_avg = nn.ParameterList(map(torch.zeros_like, self.trainable)).requires_grad_(False)
        self.exp_avg_sq = copy.deepcopy(self.exp_avg)

    def minimize(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.trainable)
        with torch.no_grad():
            # Powers are written with exp, which the compiler keeps out of the loop over weights.
            correction = (1 - (self.step.add_(1) * math.log(0.999)).exp()).sqrt()
            rate = self.lr * correction / (1 - (self.step * math.log(0.9)).exp())
            moments = zip(self.exp_avg, self.exp_avg_sq)
            for weight, grad, (exp_avg, exp_avg_sq) in zip(self.trainable, gradients, moments):
                exp_avg.lerp_(grad, 0.1)
                exp_avg_sq.lerp_(grad * grad, 0.001)
                weight -= rate * exp_avg / (exp_avg_sq.sqrt() + 1e-8 * correction)


# Replay


class Batch(NamedTuple):
    state: Tensor  # standardized
    action: Tensor  # in [-1, 1]
    next_state: Tensor
    reward: Tensor  # the discounted sum over the k steps to `next_state`
    not_done: Tensor  # discount^(k - 1), or 0 after a terminal state; a time-out is not one


class ReturnSettings(NamedTuple):
    n_step: int = 1
    discount: float = 1.0
    failure_penalty: float = 0.0  # subtracted from the reward of a terminal failure
    reward_multiplier: float = 1.0


class Normalizer(nn.Module):
    """Convert the task's units to the networks', by the statistics of the first dataset."""

    def __init__(self, mean: Any, std: Any, low: Any, high: Any) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.as_tensor(mean)), nn.Buffer(torch.as_tensor(std))
        self.low, self.high = nn.Buffer(torch.as_tensor(low)), nn.Buffer(torch.as_tensor(high))

    def pack(self, dataset: Dataset, rows: np.ndarray, settings: ReturnSettings) -> np.ndarray:
        """One batch row for each of `rows`, spanning `n_step` steps or up to its episode's end."""
        mean, std, low, high = (buffer.cpu().numpy() for buffer in self.buffers())
        ends = np.flatnonzero(dataset.terminals | dataset.timeouts)
        steps = np.arange(settings.n_step)
        last = np.minimum(rows + steps[-1], ends[np.searchsorted(ends, rows)])
        last -= (last > rows) & ~(dataset.get_valid_transition_mask() | dataset.terminals)[last]
        rewards = dataset.rewards - settings.failure_penalty * dataset.get_failure_mask()
        span = rows[:, None] + steps
        weights = settings.reward_multiplier * settings.discount**steps
        reward = (rewards.take(span, mode="clip") * (span <= last[:, None])) @ weights
        not_done = settings.discount ** (last - rows) * ~dataset.terminals[last]
        state, next_state = dataset.observations[rows], dataset.next_observations[last]
        action = (2 * (dataset.actions[rows] - low) / (high - low) - 1).clip(-1, 1)
        columns = [(state - mean) / std, action, (next_state - mean) / std, reward, not_done]
        return np.column_stack(columns).astype(np.float32)

    def unpack(self, rows: Tensor) -> Batch:
        sizes = [len(self.mean), len(self.low), len(self.mean)]
        state, action, next_state = rows[:, :-2].split(sizes, dim=1)
        return Batch(state, action, next_state, rows[:, -2], rows[:, -1])


class Replay:
    """Datasets as one table on the device, so that a batch is one lookup."""

    def __init__(
        self, datasets: Iterable[Dataset], normalizer: Normalizer, settings: ReturnSettings
    ) -> None:
        table, self.sizes = np.empty((0, 0), np.float32), []
        for dataset in datasets:
            rows = np.flatnonzero(dataset.get_valid_transition_mask() | dataset.terminals)
            self.sizes.append(len(rows))
            for chunk in np.array_split(rows, 1 + len(rows) // 65536):  # keeps peak memory low
                packed = normalizer.pack(dataset, chunk, settings)
                table.resize((len(table) + len(chunk), packed.shape[1]), refcheck=False)
                table[-len(chunk) :] = packed
        self.rows = torch.from_numpy(table).to(normalizer.mean.device)


def sample_rows(rows: Tensor, count: int, cumulative_weights: Tensor | None = None) -> Tensor:
    if cumulative_weights is None:
        index = torch.randint(len(rows), (count,), device=rows.device)
    else:
        quantiles = torch.rand(count, dtype=torch.float64, device=rows.device)
        index = torch.searchsorted(cumulative_weights, quantiles)
    return rows.index_select(0, index)


# Losses and update


class Agent(nn.Module):
    def __init__(self, config: Config, normalizer: Normalizer, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.normalizer = config, normalizer
        state_size, action_size, hidden = len(normalizer.mean), len(normalizer.low), [config.width]
        self.actor = MLP([state_size, *hidden * config.actor_depth, action_size], dtype)
        self.actor_optimizer = Adam(self.actor.parameters(), config.actor_lr)

    def act(self, state: Tensor) -> Tensor:
        return self.actor(state)[0].tanh()

    def compute_variance(self, state: Tensor, action: Tensor) -> Tensor:
        return torch.zeros_like(state[:, 0])

    def prepare_update(self, update_count: int, rows: Tensor, replay: Replay) -> None:
        """Cloning has no schedule."""

    def update(self, batch: Batch) -> Losses:
        loss = F.mse_loss(self.act(batch.state), batch.action)
        self.actor_optimizer.minimize(loss)
        return {"actor_loss": loss}


# Uncertainty


# Variant: baselines
class DeployedAgent(nn.Module):
    """The copy that is evaluated and exported: in float32 on the CPU, whatever trained it."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = copy.deepcopy(agent)
        for name, module in list(self.agent.named_children()):
            if name not in ("normalizer", "actor", "critic"):
                delattr(self.agent, name)
            elif isinstance(module, MLP):
                module.dtype = torch.float32
        self.cpu().requires_grad_(False)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Deterministic actions in the task's units, and the critics' variance at them."""
        normalizer = self.agent.normalizer
        state = (observation - normalizer.mean) / normalizer.std
        action = self.agent.act(state)
        variance = self.agent.compute_variance(state, action)
        return normalizer.low + (normalizer.high - normalizer.low) * (action + 1) / 2, variance

    def score_episodes(self, dataset: Dataset) -> np.ndarray:
        """Each episode's median variance. The mean is dominated by outlying steps."""
        dataset, normalizer = (
            dataset.truncate_episodes(self.agent.config.window),
            self.agent.normalizer,
        )
        rows = torch.from_numpy(normalizer.pack(dataset, np.arange(len(dataset)), ReturnSettings()))
        chunks = [self.agent.compute_variance(*normalizer.unpack(x)[:2]) for x in rows.split(2048)]
        variance = torch.cat(chunks).numpy()
        return np.array([np.median(variance[each]) for each in dataset.get_episode_rows()], float)

    def compute_threshold(self, scores: np.ndarray) -> float:
        """The 95th percentile of the scores of held-out episodes from the trained range."""
        return float(np.quantile(scores, 0.95, method="higher"))


# Training


# Variant: baselines
def train_stage(
    run: Run, agent: Agent, update: Callable[[Tensor], Losses], levels: list[int]
) -> None:
    """Update on uniform samples of the data of `levels`, which lists every stage so far."""
    config, experiment = agent.config, run.experiment
    settings = ReturnSettings(reward_multiplier=experiment.reward_multiplier)
    replay = Replay(experiment.data.iterate_nominal_datasets(levels), agent.normalizer, settings)
    step_count = config.finetune_steps if run.progress.stages else config.steps
    for _ in run.iterate_steps(step_count, levels[-1]):
        rows = sample_rows(replay.rows, config.batch_size)
        agent.prepare_update(run.progress.update_count, rows, replay)
        run.losses = update(rows)
    run.finish_stage(levels)


# Variant: plain baselines
def train(config: Config) -> dict[str, Any]:
    """Returns the content of result.json."""
    device, dtype = generate.set_up_torch(config)
    experiment = generate.prepare_experiment(config)
    torch.manual_seed(config.seed)
    with device:
        agent = Agent(config, Normalizer(**experiment.normalization), dtype)
    run = generate.start_run(experiment, ALGORITHM, agent, DeployedAgent)

    @generate.make_compile_fn(config, agent, MIN_COMPILED_UPDATES)
    def update(rows: Tensor) -> Losses:
        losses = agent.update(agent.normalizer.unpack(rows))
        return {name: loss.detach() for name, loss in losses.items()}

    if not run.progress.stages:
        train_stage(run, agent, update, [0])
    return run.write_results()


if __name__ == "__main__":
    generate.run_script(train, Config, __doc__)
