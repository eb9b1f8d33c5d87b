"""Networks and batches in float64, for checking losses."""

import numpy as np
import pytest
import torch
from helpers import import_algorithm
from torch.distributions import Normal

B, S, A = 12, 3, 2


class ReferenceNetwork:
    """One member of a stacked network, on its own."""

    def __init__(self, mlp, member=0):
        self.layer_norm = mlp.layer_norm
        self.leaves = [
            p[member].detach().double().requires_grad_() for p in [*mlp.weights, *mlp.biases]
        ]

    def __call__(self, *inputs):
        x, depth = torch.cat(inputs, -1), len(self.leaves) // 2
        for index in range(depth):
            x = x @ self.leaves[index] + self.leaves[depth + index]
            if self.layer_norm and index < depth - 1:
                centered = x - x.mean(-1, keepdim=True)
                x = centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
            x = x.relu() if index < depth - 1 else x
        return x.squeeze(-1)


class LossCase:
    def __init__(self, name, use_mean_q=False, q_weight=1.0, **settings):
        torch.manual_seed(0)
        module = import_algorithm(name)
        self.config = module.Config("unused", width=8, **settings)
        normalizer = module.Normalizer(torch.zeros(S), torch.ones(S), -torch.ones(A), torch.ones(A))
        self.agent = agent = module.Agent(self.config, normalizer, torch.float32)
        agent.use_mean_q, agent.q_weight = use_mean_q, q_weight
        with torch.no_grad():  # so that targets differ from their sources
            for key, weight in agent.named_parameters():
                weight += 0.2 * torch.randn_like(weight) * ("optimizer" not in key)
        if hasattr(agent, "previous_actor"):
            agent.previous_actor.load_state_dict(agent.actor.state_dict())
        self.batch, self.repulsive = (
            module.Batch(
                torch.randn(B, S), torch.rand(B, A) * 2 - 1, torch.randn(B, S),
                torch.randn(B), (torch.arange(B) % 3 > 0).float(),
            )
            for _ in range(2)
        )  # fmt: skip
        self.s, self.a, self.next_s, self.r, self.not_done = (x.double() for x in self.batch)
        self.pi = ReferenceNetwork(agent.actor)
        members = range(getattr(self.config, "critics", 0))
        self.qs = [ReferenceNetwork(agent.critic, i) for i in members]
        self.targets = [ReferenceNetwork(agent.critic_target, i) for i in members]
        torch.manual_seed(1)

    def aggregate_q(self, nets, state, action):
        values = torch.stack([net(state, action) for net in nets])
        return sum(values) / len(nets) if self.agent.use_mean_q else values.min(0).values

    def td(self, next_action, bonus=0):
        y = self.r + 0.99 * self.not_done * (
            self.aggregate_q(self.targets, self.next_s, next_action) + bonus
        )
        return sum(((q(self.s, self.a) - y.detach()) ** 2).mean() for q in self.qs)

    def sample(self, state, count=1):
        mean, log_std = self.pi(state).chunk(2, -1)
        if hasattr(self.agent.actor, "log_std_affine"):
            scale, offset = self.agent.actor.log_std_affine.tolist()
            normal = Normal(mean, (scale * log_std + offset).clamp(-20, 2).exp())
        else:
            normal = Normal(mean, log_std.clamp(-5, 2).exp())
        pre_tanh = mean + normal.scale * torch.randn(count, len(state), A)
        derivative = pre_tanh.cosh() ** -2 + self.agent.actor.jacobian_epsilon
        return pre_tanh.tanh(), (normal.log_prob(pre_tanh) - derivative.log()).sum(-1)

    def check(self, loss, nets, adam, reported):
        assert reported.item() == pytest.approx(loss.item(), rel=1e-4)
        for member, net in enumerate(nets):
            expected = torch.autograd.grad(loss, net.leaves, retain_graph=True)
            for mean, gradient in zip(adam.exp_avg, expected):  # after one step, a tenth of it
                np.testing.assert_allclose(10 * mean[member], gradient, rtol=2e-3, atol=1e-4)

    def check_critics(self, loss, repulsive=None, **weights):
        torch.manual_seed(1)
        parts = self.agent.update_critics(self.batch, repulsive)
        weights |= {"td_loss": 1, "diversity_loss": 1}
        total = sum(weight * parts[name] for name, weight in weights.items())
        self.check(loss, self.qs, self.agent.critic_optimizer, total)

    def check_actor(self, loss):
        torch.manual_seed(1)
        reported = self.agent.update_actor(self.batch)["actor_loss"]
        self.check(loss, [self.pi], self.agent.actor_optimizer, reported)
