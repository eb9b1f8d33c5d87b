"""UARL on TD3+BC: TD3 plus behaviour cloning, with critics that disagree on unseen physics.

    python algorithms/uarl_td3bc.py --config configs/ant_mass.yaml

UARL: "Mitigating Distribution Shifts: Uncertainty-Aware Offline-to-Online Reinforcement Learning".
TD3+BC: Fujimoto and Gu, 2021, arXiv:2106.06860.

    critics   sum_i E(Q_i(s, a) - y)^2 + diversity,   y = r + gamma min_i Q'_i(s', pi'(s') + noise)
    actor     -alpha E Q_1(s, pi(s)) / E|Q_1| + MSE(pi(s), a)

Departures from UARL's Appendix A, with the flags that undo them:
- The diversity term is `repel`, since Eq. 5 does not detect dependably [--diversity paper].
- With `repel`, the critics' mean stands in for their minimum and for Q_1.
- In the loop alpha is 0.5: at 2.5 it does not learn Ant from expert data [--alpha 2.5].
- The actor's rate is 1e-3 and falls to zero in each stage [--actor_lr 3e-4 --anneal false].
docs/method.md gives those of the loop and the gate.
"""

import copy
import json
import math
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from uarl.datasets import generate
from uarl.datasets.generate import Dataset, Policy, Target, Task, TaskConfig

ALGORITHM = "uarl_td3bc"
COMPILE_FROM = 20_000  # updates; a shorter run does not earn the compilation back


@dataclass
class Config(TaskConfig):
    alpha: float | None = None  # weight of Q; 0 is cloning. Default: 0.5 in the loop, else 2.5
    target_noise: float = 0.2
    noise_clip: float = 0.5

    batch_size: int = 256
    discount: float = 0.99
    tau: float = 0.005  # target update rate
    actor_lr: float = 1e-3
    critic_lr: float = 3e-4
    actor_every: int = 2  # critic updates for each actor update
    anneal: bool = True  # lower the actor's rate to zero over each stage
    width: int = 256
    actor_depth: int = 2  # hidden layers
    critic_depth: int = 2
    critics: int = 2

    diversity: Literal["none", "paper", "repel"] = "repel"
    diversity_weight: float | None = None  # repel: its weight, 0.5; paper: its loss share, 0.1
    margin: float = 4.0  # repel: the gap between critics, in TD errors
    delta: float = 0.01  # paper: the width of Eq. 4
    repulsive_batch_size: int = 128
    balanced_replay: bool = True  # Algorithm 1; else every row is as likely


# Networks


class MLP(nn.Module):
    """`members` ReLU networks as one batched product: (rows, in) -> (members, rows, out)."""

    def __init__(self, sizes: list[int], dtype: torch.dtype, members: int = 1) -> None:
        super().__init__()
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
            x = (x @ weight.to(self.dtype) + bias.to(self.dtype)).relu_()
        if head.shape[-1] == 1:  # values need float32: bfloat16 rounds 500 to the nearest 2
            return (x * head.mT).sum(-1, keepdim=True) + head_bias
        return x @ head.to(self.dtype) + head_bias


class Critics(MLP):
    """Q-networks on [state, action]. With `rest_input` they also read the state's log distance
    from the rest pose, since reset noise of 0.001 is lost beside inputs of size 1."""

    def __init__(self, config: Config, scales: "Scales", dtype: torch.dtype) -> None:
        inputs = len(scales.mean) + len(scales.low) + config.rest_input
        super().__init__([inputs, *[config.width] * config.critic_depth, 1], dtype, config.critics)
        self.rest_input = config.rest_input
        if self.rest_input:
            rest = torch.as_tensor(generate.simulator(config.env).rest_pose())
            self.rest, self.std = nn.Buffer(rest - scales.mean), nn.Buffer(scales.std.clone())

    def forward(self, x: Tensor, members: int | None = None) -> Tensor:
        if self.rest_input:
            offset = x[..., : len(self.rest)] * self.std - self.rest  # in the task's units
            x = torch.cat([x, (offset.square().mean(-1, keepdim=True) + 1e-12).log() / 2], dim=-1)
        return super().forward(x, members)


def q_values(critic: MLP, state: Tensor, action: Tensor, members: int | None = None) -> Tensor:
    """(critics, rows)"""
    return critic(torch.cat([state, action], dim=-1), members).squeeze(-1)


class Adam(nn.Module):
    """Written out so that it compiles into the update and saves with the agent."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__()
        self.trained = list(parameters)
        self.lr, self.count = nn.Buffer(torch.tensor(lr)), nn.Buffer(torch.zeros(()))
        self.means = nn.ParameterList(map(torch.zeros_like, self.trained)).requires_grad_(False)
        self.squares = nn.ParameterList(map(torch.zeros_like, self.trained)).requires_grad_(False)

    def minimize(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.trained)
        with torch.no_grad():
            # Powers are written with exp, which the compiler keeps out of the loop over weights.
            correction = (1 - (self.count.add_(1) * math.log(0.999)).exp()).sqrt()
            rate = self.lr * correction / (1 - (self.count * math.log(0.9)).exp())
            for weight, grad, mean, square in zip(
                self.trained, gradients, self.means, self.squares
            ):
                mean.lerp_(grad, 0.1)
                square.lerp_(grad * grad, 0.001)
                weight -= rate * mean / (square.sqrt() + 1e-8 * correction)


@torch.no_grad()
def soft_update(target: MLP, source: MLP, tau: float) -> None:
    for old, new in zip(target.parameters(), source.parameters()):
        old.lerp_(new, tau)


# Replay


class Batch(NamedTuple):
    state: Tensor  # standardized
    action: Tensor  # in [-1, 1]
    next_state: Tensor
    reward: Tensor
    alive: Tensor  # 0 after a terminal state; a time-out is not one


class Scales(nn.Module):
    """Between the task's units and the networks', fixed by the first dataset."""

    def __init__(self, mean: Any, std: Any, low: Any, high: Any) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.as_tensor(mean)), nn.Buffer(torch.as_tensor(std))
        self.low, self.high = nn.Buffer(torch.as_tensor(low)), nn.Buffer(torch.as_tensor(high))

    def pack(self, data: Dataset, rows: np.ndarray) -> np.ndarray:
        mean, std, low, high = (buffer.cpu().numpy() for buffer in self.buffers())
        state, next_state = data.observations[rows], data.next_observations[rows]
        action = (2 * (data.actions[rows] - low) / (high - low) - 1).clip(-1, 1)
        columns = [(state - mean) / std, action, (next_state - mean) / std]
        return np.column_stack([*columns, data.rewards[rows], ~data.terminals[rows]])

    def unpack(self, rows: Tensor) -> Batch:
        sizes = [len(self.mean), len(self.low), len(self.mean)]
        state, action, next_state = rows[:, :-2].split(sizes, dim=1)
        return Batch(state, action, next_state, rows[:, -2], rows[:, -1])


class Replay:
    """Datasets as one table on the device, so that a batch is one lookup."""

    def __init__(self, datasets: Iterable[Dataset], scales: Scales) -> None:
        table, self.sizes = np.empty((0, 0), np.float32), []
        for data in datasets:
            rows = np.flatnonzero(data.complete() | data.terminals)
            self.sizes.append(len(rows))
            for chunk in np.array_split(rows, 1 + len(rows) // 65536):  # keeps peak memory low
                packed = scales.pack(data, chunk)
                table.resize((len(table) + len(chunk), packed.shape[1]), refcheck=False)
                table[-len(chunk) :] = packed
        self.rows = torch.from_numpy(table).to(scales.mean.device)

    def sample(self, count: int, cumulative: Tensor | None = None) -> Tensor:
        if cumulative is None:
            index = torch.randint(len(self.rows), (count,), device=self.rows.device)
        else:
            draws = torch.rand(count, dtype=cumulative.dtype, device=cumulative.device)
            index = torch.searchsorted(cumulative, draws)
        return self.rows.index_select(0, index)

    def balance(self, variance: Tensor) -> Tensor:
        """Algorithm 1 (Eq. 6): cumulative probabilities for `sample`, from each row's variance."""
        *offline, online = (variance.double() + 1e-12).split(self.sizes)
        # The two kinds of weight have different units, so each dataset is normalized on its own.
        weights = [(w / w.median()).clamp(0.1, 10) for w in (*offline, 1 / online)]
        cumulative = torch.cat([w / w.mean() for w in weights]).cumsum(0)
        return cumulative / cumulative[-1]


# Losses and update


def diversity_loss(agent: "Agent", repulsive: Batch | None, td_loss: Tensor) -> Tensor:
    """Make the critics disagree on transitions from beyond the trained range."""
    config, scale = agent.config, td_loss.detach()
    if repulsive is None:
        return torch.zeros_like(scale)
    q = q_values(agent.critic, repulsive.state, repulsive.action)
    usual = 0.1 if config.diversity == "paper" else 0.5
    weight = usual if config.diversity_weight is None else config.diversity_weight
    if config.diversity == "paper":  # Eq. 5, with lambda set to give it a fixed share of the loss
        with torch.no_grad():
            next_q = q_values(agent.critic, repulsive.next_state, agent.act(repulsive.next_state))
        error = q - (repulsive.reward + config.discount * repulsive.alive * next_q)
        closeness = torch.exp(-error.square() / (2 * config.delta**2)).sum(0).mean()
        return weight / (1 - weight) * scale / closeness.detach().clamp(min=1e-12) * closeness
    # Eq. 5 lets all critics move the same way. Here each has its own side: for two, gap = Q1 - Q2.
    sides = torch.linspace(1, -1, len(q), device=q.device)[:, None]
    gap = 2 * (sides * q).sum(0) / sides.square().sum() / (scale / len(q) + 1e-12).sqrt()
    # Too wide a gap costs too. Else it raises the TD error, which widens it again.
    return weight * scale * F.huber_loss(gap, torch.full_like(gap, config.margin))


def combine(agent: "Agent", q: Tensor) -> Tensor:
    """The lowest critic, unless `repel` parts them: it would then bootstrap on their gap."""
    return q.mean(0) if agent.repelled else q.amin(0)


class Agent(nn.Module):
    repelled = False  # whether `repel` trains the critics; `train` sets it
    trust = 1.0  # scales Q in the actor's loss; `train` sets it
    squashed = True  # the actor's output passes through tanh

    def __init__(self, config: Config, scales: Scales, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.scales = config, scales
        states, actions, hidden = len(scales.mean), len(scales.low), [config.width]
        self.actor = MLP([states, *hidden * config.actor_depth, actions], dtype)
        self.critic = Critics(config, scales, dtype)
        self.critic_target = copy.deepcopy(self.critic)
        self.actor_target = copy.deepcopy(self.actor)
        usual = 0.5 if config.in_loop else 2.5
        self.alpha = usual if config.alpha is None else config.alpha
        self.actor_adam = Adam(self.actor.parameters(), config.actor_lr)
        self.critic_adam = Adam(self.critic.parameters(), config.critic_lr)

    def act(self, state: Tensor) -> Tensor:
        return self.actor(state)[0].tanh()

    def update_critics(self, batch: Batch, repulsive: Batch | None) -> dict[str, Tensor]:
        config = self.config
        with torch.no_grad():
            noise = torch.randn_like(batch.action) * config.target_noise
            noise = noise.clamp(-config.noise_clip, config.noise_clip)
            next_action = (self.actor_target(batch.next_state)[0].tanh() + noise).clamp(-1, 1)
            next_q = q_values(self.critic_target, batch.next_state, next_action)
            target = batch.reward + config.discount * batch.alive * combine(self, next_q)
        q = q_values(self.critic, batch.state, batch.action)
        td_loss = (q - target).square().mean(1).sum()
        diversity = diversity_loss(self, repulsive, td_loss)
        self.critic_adam.minimize(td_loss + diversity)
        return {"td_loss": td_loss, "diversity_loss": diversity, "q": q.mean()}

    def update_actor(self, batch: Batch) -> dict[str, Tensor]:
        action = self.act(batch.state)
        q = q_values(self.critic, batch.state, action, None if self.repelled else 1).mean(0)
        cloning = F.mse_loss(action, batch.action)
        loss = cloning - self.trust * self.alpha * q.mean() / q.abs().mean().detach()
        self.actor_adam.minimize(loss)
        soft_update(self.actor_target, self.actor, self.config.tau)
        soft_update(self.critic_target, self.critic, self.config.tau)
        return {"actor_loss": loss, "cloning_loss": cloning}


def is_finite(agent: Agent) -> bool:
    return all(weight.isfinite().all() for weight in agent.parameters())


def as_policy(agent: Agent) -> Policy:
    """The actor's mean action, as plain arrays for the simulator."""
    arrays = [parameter[0].numpy(force=True) for parameter in agent.actor.parameters()]
    depth = len(arrays) // 2  # weights come first, then biases
    *hidden, (weight, bias) = [(w, b[0]) for w, b in zip(arrays[:depth], arrays[depth:])]
    mean, std, low, high = (buffer.cpu().numpy() for buffer in agent.scales.buffers())
    head = weight[:, : len(low)].copy(), bias[: len(low)]  # without any log-std outputs
    return Policy([*hidden, head], mean, std, low, high, agent.squashed)


# Gate

MIN_TARGET_EPISODES = 5
MAX_TERMINATION_RATE = 0.1
CLOSE_CALL_EPISODES = 100  # added where the first few leave competence in doubt


@torch.no_grad()
def critic_variance(agent: Agent, rows: Tensor, exact: bool = True) -> Tensor:
    critic = copy.copy(agent.critic)
    if exact:  # a verdict must not depend on the hardware that reads it
        critic.dtype = torch.float32
    batches = map(agent.scales.unpack, rows.split(2048))
    return torch.cat([q_values(critic, b.state, b.action).var(0, correction=0) for b in batches])


def episode_scores(agent: Agent, data: Dataset) -> np.ndarray:
    """Each episode's median critic variance. The mean is swayed by a few odd steps."""
    data = data.head(agent.config.window)
    rows = torch.from_numpy(agent.scales.pack(data, np.arange(len(data))))
    variance = critic_variance(agent, rows.to(agent.scales.mean.device)).cpu().numpy()
    return np.array([np.median(variance[episode]) for episode in data.episodes()], float)


def probe(agent: Agent) -> list[float]:
    """Variances on fixed inputs, by which scripts/verify.py knows that it rebuilt these critics."""
    width = 2 * len(agent.scales.mean) + len(agent.scales.low) + 2
    rows = torch.arange(4.0 * width, device=agent.scales.mean.device).sin().view(4, width)
    return critic_variance(agent, rows).tolist()


def familiar(scores: np.ndarray, stage: dict[str, Any]) -> tuple[bool, str]:
    """No more episodes lie over the threshold than chance allows, at the 2% level."""
    flagged, total = int(np.sum(scores > stage["threshold"])), len(scores)
    held_out = np.array(stage["variance"]["calibration"])
    rank = int(np.sum(held_out >= stage["threshold"]))
    below = len(held_out) - rank
    # If target and held-out episodes are alike, every ordering of them is as likely.
    orderings = [
        math.comb(k + rank - 1, k) * math.comb(total - k + below, below) for k in range(total + 1)
    ]
    passed = sum(orderings[flagged:]) / sum(orderings) > 0.02
    advice = "" if passed else ": its physics, or the controller that logged it, is new to them"
    return passed, f"the critics flag {flagged} of {total} target episodes{advice}"


def competent(policy: Policy, target: Target) -> tuple[bool, str]:
    """At the fitted physics it gains enough of the reference's gain over idling, and stays up."""
    if target.fit.problem:
        return False, "not tested, since the target's physics is unknown"
    idle, reference = target.idle_return, target.reference_return
    if not reference - idle > 0.1 * abs(reference):
        return False, f"no known return beats idling ({idle:.0f}): set reference_return"
    needed = idle + target.config.competence * (reference - idle)
    allowed = MAX_TERMINATION_RATE
    for count in (target.config.eval_episodes, target.config.eval_episodes + CLOSE_CALL_EPISODES):
        played = target.simulate(policy, count)
        earned, falls = played.returns().mean(), played.fall_share()
        error = played.returns().std(ddof=1) / count**0.5
        fall_error = (allowed * (1 - allowed) / count) ** 0.5  # of a policy just at the limit
        passed = bool(earned - 2 * error >= needed and falls + 2 * fall_error <= allowed)
        if passed or earned < needed or falls > allowed:
            break
    advice = "" if passed else ": train longer, or from a better behaviour policy"
    return passed, (
        f"at the fitted physics the policy earns {earned:.0f} ± {error:.0f} (needs {needed:.0f}; "
        f"reference {reference:.0f}) and falls in {falls:.0%} ± {fall_error:.0%} of {count} "
        f"episodes (at most {allowed:.0%}). Each needs a margin of twice its ±{advice}"
    )


def judge(agent: Agent, stage: dict[str, Any], target: Target) -> dict[str, Any]:
    """`deploy` or `hold`. The critics read the target's episodes here, and never train on them."""
    scores = episode_scores(agent, target.logged)
    if not (is_finite(agent) and np.isfinite([*scores, *stage["variance"]["calibration"]]).all()):
        checks = {"finite": (False, "a weight or a critic variance is NaN or infinite")}
    elif target.config.gate == "variance":  # Algorithm 2, line 8
        detail = f"mean variance {scores.mean():.3g}, threshold {stage['threshold']:.3g}"
        checks = {"familiar": (bool(scores.mean() <= stage["threshold"]), detail)}
    else:
        gaps = target.fit.gaps(stage["trained"])
        checks = {
            "familiar": familiar(scores, stage),
            "covered": (not gaps, "; ".join(gaps) or "the target lies in the trained range"),
            "consistent": target.check_logged_terminations(),
            "competent": competent(as_policy(agent), target),
        }
    if len(scores) < MIN_TARGET_EPISODES:
        detail = f"the target has {len(scores)} episodes; log at least {MIN_TARGET_EPISODES}"
        checks["enough data"] = (False, detail)
    reasons = [f"{name}: {detail}" for name, (passed, detail) in checks.items() if not passed]
    return {
        "verdict": "hold" if reasons else "deploy",
        "reasons": reasons,
        "checks": {name: {"passed": ok, "detail": detail} for name, (ok, detail) in checks.items()},
        "variance": stage["variance"] | {"target": scores.tolist()},
    }


def assess(agent: Agent, task: Task, levels: list[int]) -> dict[str, Any]:
    """One stage's record: returns, the threshold, how well it detects, and the verdict."""
    calibration, inside, shifted = task.held_out(levels[-1])
    scores = episode_scores(agent, calibration)
    stage = task.evaluate(as_policy(agent), levels[-1], agent.config.eval_episodes)
    stage |= {
        "level": levels[-1],
        "trained": task.trained_range(levels),
        "samples": sum(task.simulated.values()),
        "behavior_return": float(calibration.returns().mean()),
        "threshold": float(np.quantile(scores, 0.95, method="higher")),
        "variance": {"calibration": scores.tolist()},
        "probe": probe(agent),
        **dict.fromkeys(["auroc", "tpr", "fpr", "verdict"]),
    }
    if inside and shifted:
        low, high = episode_scores(agent, inside), episode_scores(agent, shifted)
        stage["variance"] |= {"inside": low.tolist(), "shifted": high.tolist()}
        stage["auroc"] = float(np.mean(np.sign(high[:, None] - low)) + 1) / 2
        stage["tpr"], stage["fpr"] = (float(np.mean(x > stage["threshold"])) for x in (high, low))
    return stage | (judge(agent, stage, task.target) if task.target else {})


# Checkpoint and logging


class Run:
    """What a run has done so far. With the agent and the generators, all that resuming needs."""

    def __init__(self, agent: Agent, task: Task) -> None:
        self.agent, self.task, self.device = agent, task, agent.scales.mean.device
        self.progress: dict[str, Any] = {"stages": [], "metrics": [], "updates": 0, "step": 0}
        self.progress |= {"replay_weights": None, "timed_updates": 0, "timed_seconds": 0.0}
        if (task.folder / "checkpoint.pt").exists():
            saved = generate.load_checkpoint(task.folder)
            agent.load_state_dict(saved["agent"])
            self.progress = saved["progress"]
            torch.set_rng_state(saved["rng"]["cpu"])
            if self.device.type == "cuda" and "cuda" in saved["rng"]:
                torch.cuda.set_rng_state(saved["rng"]["cuda"], self.device)
            print(f"Resuming {task.folder} after {self.progress['updates']} updates.")
        lines = "".join(json.dumps(row) + "\n" for row in self.progress["metrics"])
        generate.write_atomically(task.folder / "metrics.jsonl", lines.encode())
        self.wandb = generate.start_wandb(agent.config, task.folder)
        self.save()

    def check_finite(self, losses: Iterable[float] = ()) -> None:
        if not (is_finite(self.agent) and all(map(math.isfinite, losses))):
            raise generate.RunError(
                f"training diverged by update {self.progress['updates']}: a loss or a weight is "
                "NaN or infinite. Lower the learning rates, or rescale the rewards"
            )

    def save(self) -> None:
        self.check_finite()  # never replace a good checkpoint with a broken one
        state = {"agent": self.agent.state_dict(), "progress": self.progress}
        state["rng"] = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            state["rng"]["cuda"] = torch.cuda.get_rng_state(self.device)
        generate.save_checkpoint(self.task, ALGORITHM, state)
        self.saved_at = time.monotonic()

    def log(self, values: dict[str, float]) -> None:
        self.check_finite(values.values())
        row = {"update": self.progress["updates"], "stage": len(self.progress["stages"]), **values}
        self.progress["metrics"].append(row)
        with (self.task.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self.wandb:
            self.wandb.log(row)


# Training


def make_updates(agent: Agent) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two updates as functions of packed rows, each compiled whole where that pays."""

    def update_critics(rows: Tensor, repulsive: Tensor | None) -> dict[str, Tensor]:
        others = None if repulsive is None else agent.scales.unpack(repulsive)
        losses = agent.update_critics(agent.scales.unpack(rows), others)
        return {name: loss.detach() for name, loss in losses.items()}

    def update_actor(rows: Tensor) -> dict[str, Tensor]:
        losses = agent.update_actor(agent.scales.unpack(rows))
        return {name: loss.detach() for name, loss in losses.items()}

    compile = generate.compiler(agent.config, agent, COMPILE_FROM)
    return compile(update_critics), compile(update_actor)


def optimize(run: Run, updates: Any, nominal: Replay, repulsive: Replay | None, level: int) -> None:
    """One stage's updates, from wherever the checkpoint left them."""
    agent, config, progress = run.agent, run.agent.config, run.progress
    update_critics, update_actor = updates
    stage, first = len(progress["stages"]), progress["step"]
    steps = config.finetune_steps if stage else config.steps
    rebalance_every = max(2500, len(nominal.rows) // 40)  # keeps its cost near 5%
    weights = progress["replay_weights"]
    weights = weights if weights is None else weights.to(run.device)
    bar = tqdm(range(first, steps), f"stage {stage}", steps, False, initial=first, disable=None)
    with generate.deferred_signals() as caught:
        for step in bar:
            if config.balanced_replay and stage and step % rebalance_every == 0:
                weights = nominal.balance(critic_variance(agent, nominal.rows, exact=False))
            began = time.perf_counter()
            if run.device.type == "cuda":
                torch.compiler.cudagraph_mark_step_begin()
            rows = nominal.sample(config.batch_size, weights)
            others = repulsive.sample(config.repulsive_batch_size) if repulsive else None
            losses = update_critics(rows, others)
            if (step + 1) % config.actor_every == 0:
                if config.anneal:
                    agent.actor_adam.lr.fill_(config.actor_lr * (1 - step / steps))
                losses |= update_actor(rows)
            progress.update(step=step + 1, updates=progress["updates"] + 1, replay_weights=weights)
            if (step + 1) % config.log_every == 0 or step + 1 == steps:
                run.log({name: loss.item() for name, loss in losses.items()})
            if step - first >= min(10, steps - 1):  # past compilation and warm-up
                progress["timed_updates"] += 1
                progress["timed_seconds"] += time.perf_counter() - began
            if (step + 1) % config.eval_every == 0 and step + 1 < steps:
                run.log(run.task.evaluate(as_policy(agent), level, episodes=5))
            if caught or step + 1 == steps or time.monotonic() - run.saved_at > 30:
                run.save()
            if caught:
                print(f"Stopped at update {progress['updates']}. The same command resumes.")
                sys.exit(128 + caught[0])


def next_level(task: Task, stages: list[dict[str, Any]]) -> int | None:
    """Widen the range, train longer on it, or (None) stop."""
    if not stages:
        return None if task.simulator_is_at_fault() else task.first_level
    last, level = stages[-1], stages[-1]["level"]
    failed = {name for name, check in last.get("checks", {}).items() if not check["passed"]}
    out_of_stages = len(stages) == task.config.max_stages
    unrecoverable = {"finite", "enough data", "consistent"}
    if last["verdict"] == "deploy" or failed & unrecoverable or out_of_stages:
        return None
    if failed != {"competent"} and level + 1 < len(task.boxes):
        return level + 1
    may_help = failed and "covered" not in failed and task.config.gate == "full"
    repeats = len(stages) - len({stage["level"] for stage in stages})
    return level if may_help and repeats < task.config.extra_stages else None


def train(config: Config) -> dict[str, Any]:
    """Algorithm 2."""
    device, dtype = generate.set_up_torch(config)
    task = Task(config)
    torch.manual_seed(config.seed)
    with device:
        agent = Agent(config, Scales(**task.scales), dtype)
    agent.repelled = task.adapts and config.diversity == "repel"
    run, updates = Run(agent, task), make_updates(agent)
    stages = run.progress["stages"]

    while (level := next_level(task, stages)) is not None:
        levels = [stage["level"] for stage in stages] + [level]
        # A level is retried when the policy falls short, often from following the critics' noise.
        agent.trust = config.retry_trust if len(set(levels)) < len(levels) else 1.0
        # Last stage's repulsive data joins the nominal data, and the next level's takes its place.
        nominal = Replay(task.nominal(levels), agent.scales)
        diverse = task.adapts and config.diversity in ("paper", "repel")
        repulsive = Replay(task.repulsive(levels), agent.scales) if diverse else None
        optimize(run, updates, nominal, repulsive, level)
        del nominal, repulsive

        as_policy(agent).save(task.folder / f"policy_{len(stages)}.npz")
        stage = assess(agent, task, levels)
        run.log({name: value for name, value in stage.items() if isinstance(value, float)})
        stages.append(stage)
        run.progress.update(step=0, replay_weights=None)
        run.save()
        generate.print_stage(task, stages)

    rate = run.progress["timed_updates"] / (run.progress["timed_seconds"] or math.inf)
    return generate.finish(task, stages, rate, run.wandb)


if __name__ == "__main__":
    generate.run_script(train, Config, __doc__)
