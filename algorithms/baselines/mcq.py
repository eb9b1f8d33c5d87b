"""MCQ: mildly conservative Q-learning, which holds unseen actions to the data's best value.

    python algorithms/baselines/mcq.py --config configs/hopper_medium.yaml

Lyu et al., 2022, arXiv:2206.04745. The settings and the update order are those of the authors' code
(dmksjfl/MCQ). A conditional VAE models the logged actions.

    critics   sum_i [lambda E(Q_i(s, a) - y)^2 + (1 - lambda) E(Q_i(x, b) - z(x))^2]
              y = r + gamma (min_i Q'_i(s', a') - alpha log pi(a' | s')),   x in {s, s'},  b ~ pi(x)
              z(x) = min_i max(0, max_j Q_i(x, c_j)),   c_j ~ VAE(x)
    actor     E[alpha log pi(a | s) - min_i Q_i(s, a)],   a ~ pi, with alpha tuned as in SAC

On five datasets their code uses another penalty, which `one_sided` selects: it counts only values
above z - 5, at actions whose squared distance from the VAE's sample is at least 0.1.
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
from uarl.datasets.generate import Bounds, Dataset, Fraction, NonNegative, Run

ALGORITHM = "mcq"
MIN_COMPILED_UPDATES = 500  # from this count on, updates are compiled

Losses = dict[str, Tensor]


@dataclass
class Config(generate.BaselineConfig):
    td_weight: Fraction = 0.7  # lambda
    sampled_actions: Annotated[int, Bounds(1, 1_000)] = 10  # from the actor, and from the VAE
    one_sided: bool = False
    vae_width: Annotated[int, Bounds(1, 8_192)] = 750
    vae_lr: NonNegative = 1e-3
    normalize: bool = False  # standardize observations

    batch_size: Annotated[int, Bounds(1, 65_536)] = 256
    discount: Fraction = 0.99
    tau: Fraction = 0.005  # target update rate
    actor_lr: NonNegative = 3e-4
    critic_lr: NonNegative = 3e-4
    width: Annotated[int, Bounds(1, 8_192)] = 400
    actor_depth: Annotated[int, Bounds(1, 32)] = 3  # hidden layers
    critic_depth: Annotated[int, Bounds(1, 32)] = 3
    critics: Annotated[int, Bounds(2, 500)] = 2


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
        self.critic = MLP(critic_sizes, dtype, config.critics)
        self.critic_target = copy.deepcopy(self.critic)
        vae_hidden, latent_size = [config.vae_width] * 2, 2 * action_size
        self.encoder = MLP([state_size + action_size, *vae_hidden, 2 * latent_size], dtype)
        self.decoder = MLP([state_size + latent_size, *vae_hidden, action_size], dtype)
        vae_weights = [*self.encoder.parameters(), *self.decoder.parameters()]
        self.vae_optimizer = Adam(vae_weights, config.vae_lr)
        self.log_alpha = nn.Parameter(torch.zeros(()))  # the entropy temperature
        self.alpha_optimizer = Adam([self.log_alpha], config.actor_lr)
        self.actor_optimizer = Adam(self.actor.parameters(), config.actor_lr)
        self.critic_optimizer = Adam(self.critic.parameters(), config.critic_lr)

    def act(self, state: Tensor) -> Tensor:
        return sample_action(self.actor, state, deterministic=True)[0][0]

    def compute_variance(self, state: Tensor, action: Tensor) -> Tensor:
        return compute_q(self.critic, state, action).var(0, correction=0)

    def prepare_update(self, update_count: int, rows: Tensor, replay: Replay) -> None:
        """MCQ has no schedule."""

    def decode_action(self, state: Tensor, latent: Tensor) -> Tensor:
        return self.decoder(torch.cat([state, latent], dim=-1))[0].tanh()

    def update(self, batch: Batch) -> Losses:
        losses = self.update_vae(batch)
        (action,), (log_prob,) = sample_action(self.actor, batch.state)
        entropy_error = action.shape[-1] - log_prob.detach().mean()  # entropy over its target, -|A|
        self.alpha_optimizer.minimize(self.log_alpha * entropy_error)
        alpha = self.log_alpha.detach().exp()
        losses |= self.update_critics(batch, alpha)
        loss = (alpha * log_prob - compute_q(self.critic, batch.state, action).amin(0)).mean()
        self.actor_optimizer.minimize(loss)
        return losses | {"actor_loss": loss, "alpha": alpha}

    def update_vae(self, batch: Batch) -> Losses:
        mean, log_std = self.encoder(torch.cat(batch[:2], dim=-1))[0].chunk(2, dim=-1)
        log_std = log_std.clamp(-4, 15)
        decoded = self.decode_action(batch.state, mean + log_std.exp() * torch.randn_like(mean))
        divergence = ((2 * log_std).exp() + mean.square() - 1) / 2 - log_std
        loss = divergence.sum(-1).mean() + (decoded - batch.action).square().sum(-1).mean()
        self.vae_optimizer.minimize(loss)
        return {"vae_loss": loss}

    def update_critics(self, batch: Batch, alpha: Tensor) -> Losses:
        config, critics, count = self.config, self.config.critics, self.config.sampled_actions
        with torch.no_grad():
            (next_action,), (log_prob,) = sample_action(self.actor, batch.next_state)
            next_q = compute_q(self.critic_target, batch.next_state, next_action).amin(0)
            target = batch.reward + config.discount * batch.not_done * (next_q - alpha * log_prob)
            # Each critic has its own samples: (critics, count * 2 * batch_size, size).
            state = torch.cat([batch.state, batch.next_state])
            states = state.repeat(critics, count, 1)
            actions = sample_action(self.actor, state, critics * count)[0]
            actions = actions.reshape(critics, -1, actions.shape[-1])
            latent = torch.randn_like(actions.repeat(1, 1, 2)).clamp(-0.5, 0.5)
            decoded = self.decode_action(states.flatten(0, 1), latent.flatten(0, 1)).view_as(
                actions
            )
            best_q = compute_q(self.critic, states, decoded).unflatten(1, (count, -1)).amax(1)
            pseudo_target = best_q.clamp(min=0).amin(0).repeat(count)
        q = compute_q(self.critic, batch.state, batch.action)
        excess = compute_q(self.critic, states, actions) - pseudo_target
        if config.one_sided:
            excess = (excess + 5).relu() * ((actions - decoded).square().sum(-1) >= 0.1)
        td_loss, ood_loss = (q - target).square().mean(1).sum(), excess.square().mean(1).sum()
        self.critic_optimizer.minimize(
            config.td_weight * td_loss + (1 - config.td_weight) * ood_loss
        )
        soft_update(self.critic_target, self.critic, config.tau)
        return {"td_loss": td_loss, "ood_loss": ood_loss, "q": q.mean()}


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
