"""RORL: an ensemble SAC whose values and policy are smoothed near the logged states.

    python algorithms/baselines/rorl.py --config configs/hopper_medium.yaml
    python algorithms/baselines/rorl.py --config configs/ant_mass.yaml

Yang et al., 2022. The update order is that of the authors' code
(YangRui2015/RORL), and the defaults are their Hopper medium settings. x is s plus uniform noise,
and max runs over `sampled_states` such x.

    critics   sum_i E(Q_i(s, a) - y)^2 + q_smoothing S + ood_weight O
              y = r + gamma (min_i Q'_i(s', a') - alpha log pi(a' | s'))
              S = E max mean_i w (Q_i(x, a) - Q_i(s, a))^2,   w = 0.8 above Q_i(s, a), else 0.2
              O = E mean_i (Q_i(x, b) - sg(Q_i(x, b) - penalty std Q(x, b)))^2,   b ~ pi(x)
    actor     E[alpha log pi(a | s) - min_i Q_i(s, a)] + policy_smoothing P
              P = E max [KL(pi(s) || pi(x)) + KL(pi(x) || pi(s))]

With a ladder it runs in UARL's loop, collecting once a stage, with no repulsive data and uniform
sampling, and reports how well its critics' variance detects the next level (UARL's Appendix B.5).
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uarl.datasets import generate
from uarl.datasets.generate import Bounds, Dataset, Fraction, NonNegative, Run, StageResult

ALGORITHM = "rorl"
MIN_COMPILED_UPDATES = 200  # from this count on, updates are compiled

Losses = dict[str, Tensor]


@dataclass
class Config(generate.BaselineConfig):
    has_loop: ClassVar[bool] = True

    sampled_states: Annotated[int, Bounds(1, 1_000)] = 20
    smoothing_radius: NonNegative = 0.005  # of x in S and P, in standard deviations
    q_smoothing: NonNegative = 1e-4
    policy_smoothing: NonNegative = 0.1
    ood_radius: NonNegative = 0.01
    ood_weight: NonNegative = 0.5
    initial_penalty: NonNegative = 2.0
    final_penalty: NonNegative = 0.1
    penalty_decrement: NonNegative = 1e-6  # in each update

    batch_size: Annotated[int, Bounds(1, 65_536)] = 256
    discount: Fraction = 0.99
    tau: Fraction = 0.005  # target update rate
    actor_lr: NonNegative = 3e-4
    critic_lr: NonNegative = 3e-4
    width: Annotated[int, Bounds(1, 8_192)] = 256
    actor_depth: Annotated[int, Bounds(1, 32)] = 3  # hidden layers
    critic_depth: Annotated[int, Bounds(1, 32)] = 3
    critics: Annotated[int, Bounds(2, 500)] = 10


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


class GaussianActor(MLP):
    """Its outputs are the mean and the log standard deviation of the action before tanh."""

    min_log_std = -5.0
    jacobian_epsilon = 0.0  # added inside the logarithm of tanh's derivative; 0 is exact


def sample_action(
    actor: GaussianActor, state: Tensor, count: int = 1, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """`count` tanh-Gaussian actions for each state, and their log-densities."""
    mean, log_std = actor(state).chunk(2, dim=-1)
    log_std = log_std.clamp(actor.min_log_std, 2.0)
    noise = (torch.zeros_like if deterministic else torch.randn_like)(mean.expand(count, -1, -1))
    pre_tanh = mean + log_std.exp() * noise
    if actor.jacobian_epsilon:
        log_jacobian = (1 - pre_tanh.tanh().square() + actor.jacobian_epsilon).log()
    else:
        log_jacobian = 2 * (math.log(2) - pre_tanh - F.softplus(-2 * pre_tanh))
    log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std - log_jacobian
    return pre_tanh.tanh(), log_prob.sum(-1)


@torch.no_grad()
def initialize_uniform(network: MLP, head_bound: float, by_fan_out: bool) -> None:
    """The initialization of SAC's descendants. Several bound hidden weights by the fan-out."""
    for weight, bias in zip(network.weights[:-1], network.biases[:-1]):
        bound = weight.shape[1 + by_fan_out] ** -0.5
        weight.uniform_(-bound, bound)
        bias.fill_(0.1)
    network.weights[-1].uniform_(-head_bound, head_bound)
    network.biases[-1].uniform_(-head_bound, head_bound)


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
        actor_sizes = [state_size, *hidden * config.actor_depth, 2 * action_size]
        self.actor = GaussianActor(actor_sizes, dtype)
        self.actor.jacobian_epsilon = 1e-6
        critic_sizes = [state_size + action_size, *hidden * config.critic_depth, 1]
        self.critic, self.critic_target = (
            MLP(critic_sizes, dtype, config.critics) for _ in range(2)
        )
        initialize_uniform(self.actor, head_bound=1e-3, by_fan_out=True)
        for critic in (self.critic, self.critic_target):  # the targets do not start as copies
            initialize_uniform(critic, head_bound=3e-3, by_fan_out=False)
        self.penalty = nn.Buffer(torch.tensor(config.initial_penalty))
        self.log_alpha = nn.Parameter(torch.zeros(()))  # the entropy temperature
        self.alpha_optimizer = Adam([self.log_alpha], config.actor_lr)
        self.actor_optimizer = Adam(self.actor.parameters(), config.actor_lr)
        self.critic_optimizer = Adam(self.critic.parameters(), config.critic_lr)

    def act(self, state: Tensor) -> Tensor:
        return sample_action(self.actor, state, deterministic=True)[0][0]

    def compute_variance(self, state: Tensor, action: Tensor) -> Tensor:
        return compute_q(self.critic, state, action).var(0, correction=0)

    def prepare_update(self, update_count: int, rows: Tensor, replay: Replay) -> None:
        """Advance the schedule of the penalty."""
        config = self.config
        penalty = config.initial_penalty - update_count * config.penalty_decrement
        self.penalty.fill_(max(penalty, config.final_penalty))

    def perturb_states(self, state: Tensor, radius: float) -> Tensor:
        """(sampled_states * rows, size). Every row gets the same offsets."""
        offsets = torch.rand(self.config.sampled_states, 1, state.shape[1], device=state.device)
        return (state + radius * (2 * offsets - 1)).flatten(0, 1)

    def update(self, batch: Batch) -> Losses:
        """All losses read the weights from before the step."""
        config, alpha = self.config, self.log_alpha.detach().exp()
        (action,), (log_prob,) = sample_action(self.actor, batch.state)
        actor_loss = (alpha * log_prob - compute_q(self.critic, batch.state, action).amin(0)).mean()
        if config.policy_smoothing:
            actor_loss = actor_loss + config.policy_smoothing * self.compute_divergence(batch.state)
        critic_loss, losses = self.compute_critic_loss(batch, alpha)
        entropy_error = action.shape[-1] - log_prob.detach().mean()  # entropy over its target, -|A|
        self.alpha_optimizer.minimize(self.log_alpha * entropy_error)
        self.actor_optimizer.minimize(actor_loss)
        self.critic_optimizer.minimize(critic_loss)
        soft_update(self.critic_target, self.critic, config.tau)
        return losses | {"actor_loss": actor_loss, "alpha": alpha}

    def compute_divergence(self, state: Tensor) -> Tensor:
        """P, between the Gaussians before tanh."""
        states = torch.cat([state, self.perturb_states(state, self.config.smoothing_radius)])
        mean, log_std = self.actor(states)[0].unflatten(0, (-1, len(state))).chunk(2, dim=-1)
        variance = (2 * log_std.clamp(self.actor.min_log_std, 2)).exp()
        shift, ratio = (mean[1:] - mean[0]).square(), variance[1:] / variance[0]
        divergence = (ratio - 1).square() / ratio + shift * (1 / variance[1:] + 1 / variance[0])
        return divergence.sum(-1).amax(0).mean() / 2

    def compute_q_smoothing(self, batch: Batch, q: Tensor) -> Tensor:
        """S. Only the maximizing x has a gradient, so the backward pass covers no other."""

        def compute_errors(states: Tensor) -> Tensor:
            actions = batch.action.repeat(len(states), 1)
            nearby_q = compute_q(self.critic, states.flatten(0, 1), actions)
            change = nearby_q.unflatten(1, (len(states), -1)) - q[:, None]
            return (torch.where(change > 0, 0.8, 0.2) * change.square()).mean(0)

        with torch.no_grad():
            states = self.perturb_states(batch.state, self.config.smoothing_radius)
            states = states.unflatten(0, (-1, len(batch.state)))
            index = compute_errors(states).argmax(0)
        return compute_errors(states.take_along_dim(index[None, :, None], 0)).mean()

    def compute_critic_loss(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Losses]:
        config = self.config
        with torch.no_grad():
            (next_action,), (log_prob,) = sample_action(self.actor, batch.next_state)
            next_q = compute_q(self.critic_target, batch.next_state, next_action).amin(0)
            target = batch.reward + config.discount * batch.not_done * (next_q - alpha * log_prob)
        q = compute_q(self.critic, batch.state, batch.action)
        loss = td_loss = (q - target).square().mean(1).sum()
        losses = {"td_loss": td_loss, "q": q.mean()}
        if config.q_smoothing:
            losses["smoothing"] = self.compute_q_smoothing(batch, q)
            loss = loss + config.q_smoothing * losses["smoothing"]
        if config.ood_weight:
            with torch.no_grad():
                states = self.perturb_states(batch.state, config.ood_radius)
                actions = sample_action(self.actor, states)[0][0]
            ood_q = compute_q(self.critic, states, actions)
            losses["ood_loss"] = F.mse_loss(ood_q, (ood_q - self.penalty * ood_q.std(0)).detach())
            loss = loss + config.ood_weight * losses["ood_loss"]
        return loss, losses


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


# Variant: baselines in the loop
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

    while (level := get_next_level(experiment, run.progress.stages)) is not None:
        train_stage(run, agent, update, [stage.level for stage in run.progress.stages] + [level])
    return run.write_results()


if __name__ == "__main__":
    generate.run_script(train, Config, __doc__)
