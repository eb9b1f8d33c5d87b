"""Train a SAC behaviour policy (Haarnoja et al., 2018). The same command resumes.

    python scripts/train_behavior.py --env Hopper-v4

Writes expert.npz, medium.npz and medium_replay.npz (all that the agent saw up to `medium`).
To need a few hundred thousand updates rather than a million, it uses n-step returns, standardized
observations, four simulator steps an update, and faster learning and target rates than usual.
"""

import copy
import io
import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from uarl.algorithms.edac import MLP, Adam, GaussianActor, sample_action
from uarl.datasets.experiment.checkpoint import migrate_state_names
from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.machine import make_compile_fn, set_up_torch
from uarl.datasets.experiment.options import run_script
from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy import MLPPolicy
from uarl.datasets.simulation.policy_loading import get_task_name, make_uniform_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator, make_env
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically

GOALS = {"ant": 4500, "halfcheetah": 9000, "hopper": 3000, "swimmer": 300, "walker2d": 4000}
ENVS, WARM_UP, CAPACITY = 32, 313, 1_000_000  # tasks side by side; random steps in each; rows kept
MIN_COMPILED_UPDATES = 20_000
UPDATES_PER_ROUND = 8  # a round is one step in every task


@dataclass
class Config:
    env: str
    out: str | None = None  # default: runs/behavior_<env>
    goal: float | None = None  # stop at this mean return, with sampled actions
    until: Literal["expert", "medium"] = "expert"  # medium is about a third of the goal
    updates: int = 1_000_000  # or after this many updates
    discount: float = 0.99
    n_step: int = 3  # rewards summed before bootstrapping
    entropy: float = -1.0  # target entropy for each action dimension
    memory: int = CAPACITY  # batches come from this many of the newest rows
    lr: float = 7e-4
    tau: float = 0.03  # target update rate, applied every second update
    check_every: int = 4000  # updates between checkpoints
    compile: bool = True  # where there is a C++ compiler, and the run is long enough
    device: str = "cpu"  # or cuda, cuda:N or auto; the tasks are always stepped on the CPU
    seed: int = 0


class SAC(nn.Module):
    def __init__(self, config: Config, states: int, actions: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.sizes = config, [states, actions, 1, states, 1]
        self.mean, self.std = nn.Buffer(torch.zeros(states)), nn.Buffer(torch.ones(states))
        self.actor = GaussianActor([states, 256, 256, 2 * actions], dtype)
        self.critic = MLP([states + actions, 256, 256, 1], dtype, members=2)
        self.target = copy.deepcopy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.1)))
        self.actor_optimizer = Adam([*self.actor.parameters(), self.log_alpha], config.lr)
        self.critic_optimizer = Adam(self.critic.parameters(), config.lr)

    def update(self, batch: Tensor, with_actor: bool) -> None:
        state, action, reward, next_state, discount = batch.split(self.sizes, dim=-1)
        state, next_state = (state - self.mean) / self.std, (next_state - self.mean) / self.std
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, log_prob = sample_action(self.actor, next_state)
            value = (
                self.target(torch.cat([next_state, next_action[0]], -1)).amin(0)
                - alpha * log_prob.T
            )
        error = self.critic(torch.cat([state, action], -1)) - (reward + discount * value)
        self.critic_optimizer.minimize(error.square().mean(1).sum())
        if with_actor:
            action, log_prob = sample_action(self.actor, state)
            value = self.critic(torch.cat([state, action[0]], -1)).amin(0)
            entropy_error = -log_prob.detach().mean() - self.config.entropy * action.shape[-1]
            self.actor_optimizer.minimize(
                (alpha * log_prob.T - value).mean() + self.log_alpha * entropy_error
            )
            with torch.no_grad():
                for target, weight in zip(self.target.parameters(), self.critic.parameters()):
                    target.lerp_(weight, self.config.tau)

    def get_policy(self, bounds: MLPPolicy) -> MLPPolicy:
        """The current actor. On the CPU it is a view, which later updates modify."""
        pairs = zip(self.actor.weights, self.actor.biases)
        layers = [
            (weight[0].numpy(force=True), bias[0, 0].numpy(force=True)) for weight, bias in pairs
        ]
        mean, std = self.mean.numpy(force=True), self.std.numpy(force=True)
        return MLPPolicy(layers, mean, std, bounds.low, bounds.high)


def compute_n_step_rows(
    rounds: list[list[np.ndarray]], discount: float, bounds: MLPPolicy
) -> Tensor:
    """One row a task: the first round's state and action, the rewards up to the last round or the
    episode's end, the state there, and the discount on its value."""
    state, action = rounds[0][:2]
    total, weight, last_state = np.zeros(len(state)), np.ones(len(state)), state.copy()
    running = np.ones(len(state), bool)
    for _, _, reward, next_state, terminal, timeout in rounds:
        total += running * weight * reward
        last_state[running] = next_state[running]
        weight[running] *= discount * ~terminal[running]
        running &= ~(terminal | timeout)
    action = 2 * (action - bounds.low) / (bounds.high - bounds.low) - 1
    return torch.from_numpy(np.column_stack([state, action, total, last_state, weight])).float()


def make_dataset(history: list[list[np.ndarray]], env_id: str) -> Dataset:
    columns = [np.stack(column, axis=1) for column in zip(*history)]  # task by task, in time order
    columns[-1][:, -1] = ~columns[-2][:, -1]
    arrays: list[Any] = [column.reshape(-1, *column.shape[2:]) for column in columns]
    return Dataset(*arrays, metadata={"env": env_id})  # type: ignore[misc]


def train(config: Config) -> None:
    goal = config.goal if config.goal is not None else GOALS.get(get_task_name(config.env))
    require(goal is not None, f"--goal is required for {config.env}")
    require(config.check_every % 32 == 0, "check_every must be a multiple of 32")
    assert goal is not None
    medium = goal - 0.64 * abs(goal)
    out = Path(config.out or f"runs/behavior_{config.env}")
    machine = TaskConfig(config.env, steps=max(config.updates, 1), device=config.device)
    machine.compile = None if config.compile else False
    device, dtype = set_up_torch(machine)
    torch.manual_seed(config.seed)
    uniform_policy = make_uniform_policy(get_simulator(config.env))
    with device:
        agent = SAC(config, len(uniform_policy.mean), len(uniform_policy.low), dtype)
        replay = torch.zeros(CAPACITY, sum(agent.sizes))
    progress: dict[str, Any] = {"updates": 0, "rows": 0, "history": [], "best": -math.inf}
    if (out / "checkpoint.pt").exists():
        saved = torch.load(out / "checkpoint.pt", "cpu", weights_only=True)
        require(saved["env"] == config.env, f"{out} holds a run on {saved['env']}")
        rates = {key: value for key, value in agent.state_dict().items() if key.endswith(".lr")}
        agent.load_state_dict(migrate_state_names(saved["agent"]) | rates)  # rates may be lowered
        replay[: len(saved["replay"])] = saved["replay"]
        torch.set_rng_state(saved["rng"])
        if device.type == "cuda":  # its generator is not stored, and must not repeat its draws
            torch.cuda.manual_seed(int(torch.randint(2**62, ())))
        progress = saved["progress"]
    history = [[column.numpy() for column in each] for each in zip(*progress["history"])]
    policy = agent.get_policy(uniform_policy)
    update = make_compile_fn(machine, agent, MIN_COMPILED_UPDATES)(agent.update)

    def measure_return(episodes: int, seed: int) -> float:
        return float(
            run_episodes(config.env, policy, ParameterDistribution({}), episodes, [seed])
            .get_returns()
            .mean()
        )

    def save_policy(name: str) -> float:
        score = measure_return(50, 1)  # fresh episodes: those that selected it are biased
        command = shlex.join(["python", "scripts/train_behavior.py", *sys.argv[1:]])
        policy.store(out / name, command=command, updates=progress["updates"], score=score)
        tqdm.write(f"{name}: return {score:.0f} after {progress['updates']} updates")
        return score

    def is_goal_reached() -> bool:
        return (
            (out / "medium.npz").exists() if config.until == "medium" else progress["best"] >= goal
        )

    # A resumed run keeps its replay and starts new episodes.
    rng = np.random.default_rng([config.seed, progress["updates"]])
    envs = [make_env(config.env) for _ in range(ENVS)]
    states = np.array([env.reset(seed=int(rng.integers(2**31)))[0] for env in envs], np.float32)
    if history:
        history[-1][-1] = ~history[-1][-2]
    rounds: list[list[np.ndarray]] = []
    bar = tqdm(total=config.updates, initial=progress["updates"], disable=None)
    while progress["updates"] < config.updates and not is_goal_reached():
        is_warmed_up = progress["rows"] >= WARM_UP * ENVS
        actions = (policy if is_warmed_up else uniform_policy)(states, rng)
        next_states, rewards, terminals, timeouts, _ = zip(
            *(e.step(a) for e, a in zip(envs, actions))
        )
        step = [states, actions, *(np.array(x, np.float32) for x in (rewards, next_states))]
        step += [np.array(terminals), np.array(timeouts) & ~np.array(terminals)]
        states = step[3].copy()
        for index in np.flatnonzero(step[4] | step[5]).tolist():
            states[index] = envs[index].reset()[0]
        if not (out / "medium.npz").exists():
            history.append(step)
        rounds = [*rounds, step][-config.n_step :]
        if len(rounds) == config.n_step:
            start = progress["rows"] % CAPACITY
            replay[start : start + ENVS] = compute_n_step_rows(
                rounds, config.discount, uniform_policy
            )
            progress["rows"] += ENVS
        stored_rows = replay[: progress["rows"]]
        if not is_warmed_up:
            if len(stored_rows) > 1:
                agent.mean.copy_(stored_rows[:, : len(agent.mean)].mean(0))
                agent.std.copy_(stored_rows[:, : len(agent.mean)].std(0) + 0.1)
            policy = agent.get_policy(uniform_policy)
            continue
        for index in range(UPDATES_PER_ROUND):
            ages = torch.randint(min(len(stored_rows), config.memory), (256,), device=device)
            update(replay.index_select(0, (progress["rows"] - 1 - ages) % CAPACITY), index % 2 == 0)
        policy = agent.get_policy(uniform_policy)
        progress["updates"] += UPDATES_PER_ROUND
        bar.update(UPDATES_PER_ROUND)

        if progress["updates"] % (config.check_every // (4 if history else 1)):
            continue
        score = measure_return(5, 0)
        if history and score >= medium and measure_return(20, 2) >= medium:
            make_dataset(history, config.env).save(out / "medium_replay.npz")
            save_policy("medium")
            history = []
        if score >= goal and measure_return(20, 2) >= goal + 0.02 * abs(goal):
            progress["best"] = save_policy("expert")
        tqdm.write(f"update {progress['updates']}: return {score:.0f}")
        progress["history"] = [torch.from_numpy(np.stack(column)) for column in zip(*history)]
        saved = {"env": config.env, "agent": agent.state_dict(), "progress": progress}
        saved |= {"replay": stored_rows.to("cpu", copy=True), "rng": torch.get_rng_state()}
        torch.save(saved, content := io.BytesIO())
        write_atomically(out / "checkpoint.pt", content.getbuffer())
    print(
        f"{'Reached' if is_goal_reached() else 'Did not reach'} {config.until}. Files are in {out}"
    )


if __name__ == "__main__":
    run_script(train, Config, __doc__)
