"""SQOG: the Smooth Bellman Operator extends each logged action's value to its neighbourhood.

    python algorithms/sqog.py --config configs/hopper_medium.yaml

SQOG: Yao et al., 2025, "Offline RL with Smooth OOD Generalization in Convex Hull and its
Neighborhood". With beta = 0 it is the plain baseline, TD3+BC or BRAC. The loop is UARL's.
UARL: "Mitigating Distribution Shifts: Uncertainty-Aware Offline-to-Online Reinforcement Learning".

    critics   sum_i E(Q_i(s, a) - y)^2 + beta sum_i E(Q_i(s, a + noise) - sg Q_i(s, a))^2
              + diversity,   y = r + gamma min_i Q'_i(s', pi(s'))
    actor     E[constraint - alpha min_i Q_i(s, pi(s)) / E|Q|]
              constraint = |pi(s) - a|^2, or with `--actor brac` KL(pi || behaviour model)

With no ladder, target or stand-in, this is the method as described, with the authors' networks and
the second of their two settings: alpha 25 and beta 2.5. Departures from their code:
- One critic update a step, always bootstrapped from the current actor. Theirs makes 1.5, and by our
  reading compiles the untrained actor into two thirds of them. With that corrected, Q diverges at
  their first setting [--alpha 150 --beta 0.5]: a large alpha needs a large beta.
- Smoothing noise is fresh on every batch.
- BRAC's behaviour model trains alongside the actor, not before it.

Each `by_mode` in Config is what the loop changes. There, with `repel` and `--online false`, the
critics' mean also replaces their minimum.

Online, after the first stage [--online false collects once a stage, as UARL's paper does]:
- Q is scaled by its action gradient, not by alpha / E|Q|. The networks have two hidden layers.
- Targets sum `n_step` rewards and penalize a fall. The critics are narrower and layer-normalized.
- A separate pair of critics takes the diversity term, so control keeps the minimum.
docs/method.md gives the departures of the loop and the gate.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uarl.datasets import generate
from uarl.datasets.generate import Bounds, Dataset, Fraction, NonNegative, Run, StageResult, by_mode

ALGORITHM = "sqog"
MIN_COMPILED_UPDATES = 12_000  # from this count on, torch.compile reduces total run time

Losses = dict[str, Tensor]


@dataclass
class Config(generate.TaskConfig):
    actor: Literal["td3bc", "brac"] = "td3bc"  # the policy constraint; `brac` gives BRAC+SBO
    alpha: NonNegative = by_mode(25.0, loop=4.0)  # weight of Q in offline updates
    beta: NonNegative = by_mode(2.5, loop=0.5)  # weight of the smoothing term
    ood_noise: NonNegative = 0.6  # standard deviation of the action perturbation
    noise_clip: NonNegative = 0.5
    published: bool = by_mode(True, loop=False)  # the authors' initialization
    normalize: bool = by_mode(False, loop=True)  # standardize observations

    batch_size: Annotated[int, Bounds(1, 65_536)] = 256
    discount: Fraction = 0.99
    tau: Fraction = by_mode(0.005, online=0.02)  # target update rate
    actor_lr: NonNegative = 3e-4
    critic_lr: NonNegative = by_mode(3e-4, online=1e-3)
    actor_every: Annotated[int, Bounds(1)] = 2  # critic updates for each actor update
    anneal: bool = by_mode(False, loop=True)  # lower the actor's rate to zero over a stage
    width: Annotated[int, Bounds(1, 8_192)] = 256
    critic_width_ratio: Annotated[float, Bounds(0.1, 8)] = by_mode(1.0, online=0.5)  # to `width`
    layer_norm: bool = by_mode(False, online=True)  # in the critics
    actor_depth: Annotated[int, Bounds(1, 32)] = by_mode(4, online=2)  # hidden layers
    critic_depth: Annotated[int, Bounds(1, 32)] = by_mode(4, online=2)
    critics: Annotated[int, Bounds(2, 500)] = 2

    diversity: Literal["none", "paper", "repel"] = "repel"
    # repel: its weight, 0.5 by default; paper: its fraction of the loss, 0.1 by default
    diversity_weight: Annotated[float | None, Bounds(0, 0.99)] = None
    margin: NonNegative = 4.0  # repel: the gap between critics, in TD errors
    delta: Annotated[float, Bounds(1e-9)] = 0.01  # paper: the width of Eq. 4
    repulsive_batch_size: Annotated[int, Bounds(1, 65_536)] = 128
    balanced_replay: bool = True  # Algorithm 1; else uniform sampling

    online: bool = by_mode(False, loop=True)  # collect while fine-tuning; else once a stage
    n_step: Annotated[int, Bounds(1, 100)] = by_mode(1, online=8)  # rewards in a TD target
    failure_penalty: NonNegative = by_mode(0.0, online=50.0)  # in steps of mean absolute reward
    exploration: NonNegative = 0.55  # online: RMS norm of the action noise, for actions in [-1, 1]
    action_step: NonNegative = 0.33  # online: how far Q moves the actor from the replay's actions
    online_actor_lr: NonNegative = 3e-4
    average_rate: Fraction = 0.004  # online: of the actor's moving average, which is validated
    replay_size: Annotated[int, Bounds(1, 10**7)] = 100_000  # online: the newest rows are kept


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


class Critics(MLP):
    """Q-networks on [state, action]. With `rest_input` they also read the state's log distance
    from the rest pose, since reset noise of 0.001 is not resolved in inputs of order 1."""

    def __init__(self, config: Config, normalizer: "Normalizer", dtype: torch.dtype) -> None:
        inputs = len(normalizer.mean) + len(normalizer.low) + config.rest_input
        hidden = [math.ceil(config.critic_width_ratio * config.width)] * config.critic_depth
        super().__init__([inputs, *hidden, 1], dtype, config.critics)
        self.rest_input, self.layer_norm = config.rest_input, config.layer_norm
        if self.rest_input:
            rest_pose = torch.as_tensor(generate.get_simulator(config.env).get_rest_pose())
            self.rest = nn.Buffer(rest_pose - normalizer.mean)
            self.std = nn.Buffer(normalizer.std.clone())

    def forward(self, x: Tensor, members: int | None = None) -> Tensor:
        if self.rest_input:
            offset = x[..., : len(self.rest)] * self.std - self.rest  # in the task's units
            x = torch.cat([x, (offset.square().mean(-1, keepdim=True) + 1e-12).log() / 2], dim=-1)
        return super().forward(x, members)


def compute_q(critic: MLP, state: Tensor, action: Tensor, members: int | None = None) -> Tensor:
    """(critics, rows)"""
    return critic(torch.cat([state, action], dim=-1), members).squeeze(-1)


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


@torch.no_grad()
def soft_update(target: MLP, source: MLP, tau: float) -> None:
    for target_weight, source_weight in zip(target.parameters(), source.parameters()):
        target_weight.lerp_(source_weight, tau)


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


@dataclass
class OnlineReplay:
    """The newest rows, each with the critics' variance when it was added."""

    rows: Tensor
    variance: Tensor
    offline_count: int  # the first rows, which the behaviour policy collected

    def append(self, rows: Tensor, variance: Tensor, capacity: int) -> None:
        excess = max(len(self.rows) + len(rows) - capacity, 0)
        self.rows = torch.cat([self.rows, rows])[excess:]
        self.variance = torch.cat([self.variance, variance])[excess:]
        self.offline_count = max(self.offline_count - excess, 0)

    def compute_weights(self, is_balanced: bool = True) -> Tensor:
        """The limit is low, since 1 / variance is smallest on the rare rows before a fall."""
        sizes = [self.offline_count, len(self.rows) - self.offline_count]
        return compute_replay_weights(self.variance, sizes, limit=2 if is_balanced else 1)


def compute_replay_weights(variance: Tensor, sizes: list[int], limit: float = 10) -> Tensor:
    """Algorithm 1 (Eq. 6): cumulative probabilities for `sample_rows`, from each row's variance.

    `sizes` has the row count of each dataset, and the last is the online one.
    """
    *offline, online = (variance.double() + 1e-12).split(sizes)
    # The two kinds of weight have different units, so each dataset is normalized on its own.
    weights = [(w / w.median()).clamp(1 / limit, limit) for w in (*offline, 1 / online)]
    cumulative_weights = torch.cat([w / w.mean() for w in weights]).cumsum(0)
    return cumulative_weights / cumulative_weights[-1]


def sample_rows(rows: Tensor, count: int, cumulative_weights: Tensor | None = None) -> Tensor:
    if cumulative_weights is None:
        index = torch.randint(len(rows), (count,), device=rows.device)
    else:
        quantiles = torch.rand(count, dtype=torch.float64, device=rows.device)
        index = torch.searchsorted(cumulative_weights, quantiles)
    return rows.index_select(0, index)


# Losses and update


def get_detector(agent: "Agent") -> Critics:
    """The critics whose disagreement is trained and read."""
    return (agent.online and agent.online.detector) or agent.critic


def compute_diversity_loss(agent: "Agent", repulsive: Batch | None, td_loss: Tensor) -> Tensor:
    """Make the critics disagree on transitions from beyond the trained range."""
    config, scale = agent.config, td_loss.detach()
    if repulsive is None:
        return torch.zeros_like(scale)
    critic = get_detector(agent)
    q = compute_q(critic, repulsive.state, repulsive.action)
    default_weight = 0.1 if config.diversity == "paper" else 0.5
    weight = default_weight if config.diversity_weight is None else config.diversity_weight
    if config.diversity == "paper":  # Eq. 5, with lambda set to give it a fixed loss fraction
        with torch.no_grad():
            next_q = compute_q(critic, repulsive.next_state, agent.act(repulsive.next_state))
        error = q - (repulsive.reward + config.discount * repulsive.not_done * next_q)
        similarity = torch.exp(-error.square() / (2 * config.delta**2)).sum(0).mean()
        return weight / (1 - weight) * scale / similarity.detach().clamp(min=1e-12) * similarity
    # Eq. 5 allows a shift common to all critics. This term uses a contrast: for two, Q1 - Q2.
    contrast = torch.linspace(1, -1, len(q), device=q.device)[:, None]
    gap = 2 * (contrast * q).sum(0) / contrast.square().sum() / (scale / len(q) + 1e-12).sqrt()
    # The penalty is two-sided: an excessive gap would raise the TD error, and with it the margin.
    return weight * scale * F.huber_loss(gap, torch.full_like(gap, config.margin))


def get_action_step(agent: "Agent") -> Tensor:
    """A policy that is far from its nominal return takes up to twice the step."""
    assert agent.online is not None
    return agent.config.action_step * (1 + agent.online.shortfall)


def linearize_q(agent: "Agent", q: Tensor, action: Tensor) -> Tensor:
    """A linear surrogate of `q`, whose gradient in `action` has an RMS norm of 2 * `action_step`.

    Beside a squared cloning loss, it moves the actor that far from the replay's actions, whatever
    the scale of the rewards and of the critics' errors.
    """
    (gradient,) = torch.autograd.grad(q.sum(), action)
    norm = gradient.square().sum(-1).mean().sqrt()
    return (action * gradient).sum(-1) * 2 * get_action_step(agent) / (norm + 1e-12)


def aggregate_q_values(agent: "Agent", q: Tensor) -> Tensor:
    """Reduce `q` over the ensemble. Under `repel` the minimum would bias the TD target by the
    induced disagreement, so the mean is used."""
    return q.mean(0) if agent.use_mean_q else q.amin(0)


class OnlineNetworks(nn.Module):
    """What online fine-tuning adds to an agent."""

    def __init__(self, agent: "Agent", dtype: torch.dtype) -> None:
        super().__init__()
        config = agent.config
        self.average_actor, self.best_actor = copy.deepcopy(agent.actor), copy.deepcopy(agent.actor)
        self.shortfall = nn.Buffer(torch.zeros(()))  # 0 near the nominal return, 1 far below it
        self.detector = None  # critics that take the diversity term, and that the actor never reads
        if config.diversity in ("paper", "repel"):
            self.detector = Critics(config, agent.normalizer, dtype)
            self.detector_optimizer = Adam(self.detector.parameters(), config.critic_lr)

    def update_detector(self, agent: "Agent", batch: Batch, repulsive: Batch | None) -> Losses:
        """Regress on the critics' mean: a TD target's heavy tails would hide a small shift."""
        assert self.detector is not None
        with torch.no_grad():
            target = compute_q(agent.critic, batch.state, batch.action).mean(0)
        q = compute_q(self.detector, batch.state, batch.action)
        fit_loss = (q - target).square().mean(1).sum()
        diversity = compute_diversity_loss(agent, repulsive, fit_loss)
        self.detector_optimizer.minimize(fit_loss + diversity)
        return {"detector_loss": fit_loss, "diversity_loss": diversity}


@torch.no_grad()
def initialize_orthogonal(network: MLP, head_gain: float) -> None:
    for weight, bias in zip(network.weights, network.biases):
        for member in weight:
            nn.init.orthogonal_(member, head_gain if weight is network.weights[-1] else 2**0.5)
        bias.zero_()


class Agent(nn.Module):
    use_mean_q = False  # whether `repel` trains the critics; `train` sets it
    q_weight = 1.0  # scales Q in the actor's loss; `train` sets it
    is_online = False  # whether the current stage is; `train` sets it
    is_actor_first = False  # whether an offline step updates the actor before the critics

    def __init__(self, config: Config, normalizer: Normalizer, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.normalizer = config, normalizer
        state_size, action_size, hidden = len(normalizer.mean), len(normalizer.low), [config.width]
        self.actor = MLP([state_size, *hidden * config.actor_depth, action_size], dtype)
        self.critic = Critics(config, normalizer, dtype)
        if config.published:
            initialize_orthogonal(self.actor, head_gain=2**0.5)
            initialize_orthogonal(self.critic, head_gain=2**0.5)
        self.critic_target = copy.deepcopy(self.critic)
        trainable = list(self.actor.parameters())
        if config.actor == "brac":
            self.log_std = nn.Parameter(torch.zeros(action_size))
            self.behavior = MLP([state_size, *hidden * config.actor_depth, action_size], dtype)
            trainable += [self.log_std, *self.behavior.parameters()]
        self.actor_optimizer = Adam(trainable, config.actor_lr)
        self.critic_optimizer = Adam(self.critic.parameters(), config.critic_lr)
        self.online = OnlineNetworks(self, dtype) if config.online else None

    def act(self, state: Tensor, deterministic: bool = False) -> Tensor:
        return self.actor(state)[0].tanh()

    def update_critics(self, batch: Batch, repulsive: Batch | None) -> Losses:
        config = self.config
        with torch.no_grad():
            next_q = compute_q(self.critic_target, batch.next_state, self.act(batch.next_state))
            next_value = aggregate_q_values(self, next_q)
            target = batch.reward + config.discount * batch.not_done * next_value
        noise = torch.randn_like(batch.action) * config.ood_noise
        perturbed_action = (
            batch.action + noise.clamp(-config.noise_clip, config.noise_clip)
        ).clamp(-1, 1)
        stacked_q = compute_q(
            self.critic, batch.state.repeat(2, 1), torch.cat([batch.action, perturbed_action])
        )
        q, perturbed_q = stacked_q.chunk(2, dim=1)
        td_loss = (q - target).square().mean(1).sum()
        smoothing = (perturbed_q - q.detach()).square().mean(1).sum()
        diversity = compute_diversity_loss(self, repulsive, td_loss)
        self.critic_optimizer.minimize(td_loss + config.beta * smoothing + diversity)
        return {
            "td_loss": td_loss,
            "smoothing": smoothing,
            "diversity_loss": diversity,
            "q": q.mean(),
        }

    def update_actor(self, batch: Batch) -> Losses:
        action = self.act(batch.state)
        if self.config.actor == "brac":  # the behaviour model is a Gaussian of unit variance
            behavior_action = self.behavior(batch.state)[0].tanh()
            model_loss = F.mse_loss(behavior_action, batch.action)
            log_std = self.log_std.clamp(-20, 2)
            second_moment = (2 * log_std).exp() + (action - behavior_action.detach()).square()
            constraint = (0.5 * (second_moment - 1) - log_std).sum(-1).mean()
            action = action + log_std.exp() * torch.randn_like(action)
        else:
            constraint = (action - batch.action).square().sum(-1).mean()
            model_loss = torch.zeros_like(constraint)
        q = aggregate_q_values(self, compute_q(self.critic, batch.state, action))
        if self.is_online:
            objective = linearize_q(self, q, action).mean()
        else:
            objective = self.q_weight * self.config.alpha * q.mean() / q.abs().mean().detach()
        loss = constraint - objective
        self.actor_optimizer.minimize(loss + model_loss)
        soft_update(self.critic_target, self.critic, self.config.tau)
        return {"actor_loss": loss, "constraint": constraint}


# Uncertainty


@torch.no_grad()
def compute_variance(critic: Critics, normalizer: Normalizer, rows: Tensor) -> Tensor:
    """The variance of Q across the critics, for each packed row."""
    q = [compute_q(critic, *normalizer.unpack(chunk)[:2]) for chunk in rows.split(2048)]
    return torch.cat([each.var(0, correction=0) for each in q])


class DeployedAgent(nn.Module):
    """The copy that is evaluated and exported: in float32 on the CPU, whatever trained it."""

    def __init__(self, agent: Agent, actor: MLP | None = None) -> None:
        super().__init__()
        substitutes: dict[int, nn.Module | None] = {  # deepcopy's memo, by module id
            id(module): None
            for name, module in agent.named_children()
            if isinstance(module, Adam | OnlineNetworks) or name.endswith("_target")
        }
        substitutes[id(agent.actor)] = copy.deepcopy(actor or agent.actor)
        substitutes[id(agent.critic)] = copy.deepcopy(get_detector(agent))
        self.agent = copy.deepcopy(agent, substitutes)
        for module in self.agent.children():
            if isinstance(module, MLP):
                module.dtype = torch.float32
        self.cpu().requires_grad_(False)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Deterministic actions in the task's units, and the critics' variance at them."""
        normalizer = self.agent.normalizer
        state = (observation - normalizer.mean) / normalizer.std
        action = self.agent.act(state, deterministic=True)
        variance = compute_q(self.agent.critic, state, action).var(0, correction=0)
        return normalizer.low + (normalizer.high - normalizer.low) * (action + 1) / 2, variance

    def score_episodes(self, dataset: Dataset) -> np.ndarray:
        """Each episode's median variance. The mean is dominated by outlying steps."""
        dataset = dataset.truncate_episodes(self.agent.config.window)
        critic, normalizer = self.agent.critic, self.agent.normalizer
        rows = normalizer.pack(dataset, np.arange(len(dataset)), ReturnSettings())
        variance = compute_variance(critic, normalizer, torch.from_numpy(rows)).numpy()
        return np.array([np.median(variance[each]) for each in dataset.get_episode_rows()], float)

    def compute_threshold(self, scores: np.ndarray) -> float:
        """The 95th percentile of the scores of held-out episodes from the trained range."""
        return float(np.quantile(scores, 0.95, method="higher"))


# Training


class Updates(NamedTuple):
    critics: Callable[[Tensor, Tensor | None], Losses]  # of nominal and repulsive rows
    actor: Callable[[Tensor], Losses]
    detector: Callable[[Tensor, Tensor | None], Losses]


def make_updates(agent: Agent) -> Updates:
    """The updates as functions of packed rows, compiled for long runs."""
    unpack = agent.normalizer.unpack

    def detach_losses(losses: Losses) -> Losses:
        return {name: loss.detach() for name, loss in losses.items()}

    def update_critics(rows: Tensor, repulsive_rows: Tensor | None) -> Losses:
        repulsive = None if repulsive_rows is None else unpack(repulsive_rows)
        return detach_losses(agent.update_critics(unpack(rows), repulsive))

    def update_actor(rows: Tensor) -> Losses:
        losses = agent.update_actor(unpack(rows))
        if agent.online and agent.is_online:
            soft_update(agent.online.average_actor, agent.actor, agent.config.average_rate)
        return detach_losses(losses)

    def update_detector(rows: Tensor, repulsive_rows: Tensor | None) -> Losses:
        assert agent.online is not None
        repulsive = None if repulsive_rows is None else unpack(repulsive_rows)
        return detach_losses(agent.online.update_detector(agent, unpack(rows), repulsive))

    compile_fn = generate.make_compile_fn(agent.config, agent, MIN_COMPILED_UPDATES)
    return Updates(*map(compile_fn, (update_critics, update_actor, update_detector)))


def get_return_settings(run: Run, config: Config) -> ReturnSettings:
    penalty = config.failure_penalty * run.experiment.reward_scale
    penalty *= config.termination == "failure"
    return ReturnSettings(config.n_step, config.discount, penalty, run.experiment.reward_multiplier)


def train_offline(run: Run, agent: Agent, updates: Updates, levels: list[int]) -> None:
    """Update on the stage's fixed datasets. `levels` has the level of every stage so far.

    After online fine-tuning, only the detector is updated.
    """
    config, progress, data = agent.config, run.progress, run.experiment.data
    normalizer, settings = agent.normalizer, get_return_settings(run, config)
    detector = get_detector(agent)
    # The last stage's repulsive data joins the nominal data, and the next level's replaces it.
    nominal, repulsive = Replay(data.iterate_nominal_datasets(levels), normalizer, settings), None
    if run.experiment.inputs.randomizes and config.diversity in ("paper", "repel"):
        repulsive = Replay([data.get_repulsive_dataset(levels)], normalizer, settings).rows
    step_count = config.finetune_steps if progress.stages else config.steps
    rebalance_every = max(2500, len(nominal.rows) // 40)  # about 5% of the run time

    def update(step: int | Tensor, is_actor_due: bool, weights: Tensor | None) -> Losses:
        rows = sample_rows(nominal.rows, config.batch_size, weights)
        count = config.repulsive_batch_size
        repulsive_rows = None if repulsive is None else sample_rows(repulsive, count)
        losses, decay = {}, 1 - step / step_count if config.anneal else 1
        if agent.online and agent.online.detector:
            agent.online.detector_optimizer.lr.fill_(config.critic_lr * decay)
            losses, repulsive_rows = updates.detector(rows, repulsive_rows), None
        if agent.is_online:
            return losses
        agent.actor_optimizer.lr.fill_(config.actor_lr * decay)
        if is_actor_due and agent.is_actor_first:
            losses |= updates.actor(rows)
        losses = updates.critics(rows, repulsive_rows) | losses
        return losses | updates.actor(rows) if is_actor_due and not agent.is_actor_first else losses

    for step in run.iterate_steps(step_count, levels[-1]):
        weights = progress.replay_weights  # from the checkpoint, if the run resumed
        is_due = step % rebalance_every == 0 or weights is None or len(weights) != len(nominal.rows)
        if config.balanced_replay and progress.stages and is_due:
            variance = compute_variance(detector, normalizer, nominal.rows)
            weights = progress.replay_weights = compute_replay_weights(variance, nominal.sizes)
        run.apply_updates(update, weights, period=config.actor_every, interval=rebalance_every)


def train_online(run: Run, agent: Agent, updates: Updates, levels: list[int]) -> None:
    """Collect with the current policy, add to the replay and update. Then keep the best policy."""
    config, normalizer, online = agent.config, agent.normalizer, agent.online
    assert online is not None
    progress, settings, weights = run.progress, get_return_settings(run, config), None
    if not progress.replay:  # it starts from the behaviour policy's rows, and lasts across stages
        datasets = run.experiment.data.iterate_nominal_datasets(levels)
        rows = Replay(datasets, normalizer, settings).rows[-config.replay_size :].clone()
        variance = compute_variance(agent.critic, normalizer, rows)
        progress.replay = dict(rows=rows, variance=variance, offline_count=len(rows))
    replay = OnlineReplay(**progress.replay)
    progress.replay = vars(replay)  # a live view, which each checkpoint saves

    def validate_average_actor(step: int) -> None:
        if run.validate(DeployedAgent(agent, online.average_actor), step):
            online.best_actor.load_state_dict(online.average_actor.state_dict())
            online.shortfall.fill_(np.interp(run.get_relative_return(), [0.2, 0.6], [1, 0]))

    def get_exploration_policy() -> tuple[DeployedAgent, float]:
        noise_norm = config.exploration * (1 + online.shortfall.item() / 2)
        return DeployedAgent(agent), noise_norm / math.sqrt(len(normalizer.low))

    def update(step: int | Tensor, is_actor_due: bool, table: Tensor, weights: Tensor) -> Losses:
        rows = sample_rows(table, config.batch_size, weights)
        return updates.critics(rows, None) | (updates.actor(rows) if is_actor_due else {})

    period, interval = config.actor_every, config.finetune_steps
    agent.actor_optimizer.lr.fill_(config.online_actor_lr)
    for step, transitions in run.iterate_online_steps(levels[-1], get_exploration_policy):
        if not step:  # start from the better of the current policy and the behaviour policy
            online.average_actor.load_state_dict(agent.actor.state_dict())
            validate_average_actor(0)
            if run.load_behavior_weights(online.average_actor):
                validate_average_actor(0)
            for actor in (agent.actor, online.average_actor):
                actor.load_state_dict(online.best_actor.state_dict())
        if transitions:
            rows = Replay([transitions], normalizer, settings).rows
            variance = compute_variance(agent.critic, normalizer, rows)
            replay.append(rows, variance, config.replay_size)
        if transitions or weights is None:
            weights = replay.compute_weights(config.balanced_replay)
        step = run.apply_updates(update, replay.rows, weights, period=period, interval=interval)
        if step % interval == 0:
            validate_average_actor(step)
    agent.actor.load_state_dict(online.best_actor.state_dict())


def get_next_level(experiment: generate.Experiment, stages: list[StageResult]) -> int | None:
    """Widen the range, train on at the same level, or return None to stop."""
    config, curriculum = experiment.config, experiment.curriculum
    if not stages:
        return None if experiment.has_model_mismatch() else curriculum.first_level
    verdict, level = stages[-1].verdict, stages[-1].level
    failed = stages[-1].failed_checks - {"enough data"}  # a longer log can judge this run later
    if failed - {"familiar", "covered", "competent"} or len(stages) == config.max_stages:
        return None
    needs_wider_range = not verdict or failed - {"competent"}
    if needs_wider_range and level + 1 < len(curriculum.levels):
        return level + 1
    if "covered" in failed or config.gate != "full":
        return None
    if config.online and len(stages) == 1 and experiment.inputs.randomizes:
        return level  # only fine-tuning shows whether the return has levelled off
    counted_stages = stages[1:] if config.online else stages  # the first online stage is no retry
    retry_count = sum(a.level == b.level for a, b in pairwise(counted_stages))
    return level if failed and retry_count < config.extra_stages else None


def train(config: Config) -> dict[str, Any]:
    """Algorithm 2. Returns the content of result.json."""
    device, dtype = generate.set_up_torch(config)
    experiment = generate.prepare_experiment(config)
    torch.manual_seed(config.seed)
    with device:
        agent = Agent(config, Normalizer(**experiment.normalization), dtype)
    has_detector = get_detector(agent) is not agent.critic
    agent.use_mean_q = (
        experiment.inputs.randomizes and config.diversity == "repel" and not has_detector
    )
    run = generate.start_run(experiment, ALGORITHM, agent, DeployedAgent)
    updates, stages = make_updates(agent), run.progress.stages

    while (level := get_next_level(experiment, stages)) is not None:
        levels = [stage.level for stage in stages] + [level]
        agent.is_online = config.online and bool(stages)
        if agent.is_online:
            train_online(run, agent, updates, levels)
        elif len(set(levels)) < len(levels):  # a failed policy has often exploited critic error
            agent.q_weight = config.retry_trust
        if has_detector or not agent.is_online:
            train_offline(run, agent, updates, levels)
        run.finish_stage(levels)  # threshold, detection rates and verdict
    return run.write_results()


if __name__ == "__main__":
    generate.run_script(train, Config, __doc__)
