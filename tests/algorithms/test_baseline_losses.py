"""Each baseline's losses and gradients against a float64 calculation from its equations.

Learning rates are zero, so that every loss of one update reads the same weights.
"""

import numpy as np
import pytest
import torch
from helpers import import_algorithm
from loss_references import A, B, LossCase, ReferenceNetwork, S
from torch.distributions import Normal, kl_divergence


def make_case(name, **settings):
    return LossCase(name, actor_lr=0, critic_lr=0, **settings)


def run_update(case):
    torch.manual_seed(1)
    return case.agent.update(case.batch)


def compute_sac_losses(case):
    """The actor's loss, and the soft TD loss, in the order of their samples."""
    alpha = case.agent.log_alpha.exp().item()
    (action,), (log_prob,) = case.sample(case.s)
    actor_loss = (alpha * log_prob - case.aggregate_q(case.qs, case.s, action)).mean()
    (next_action,), (next_log_prob,) = case.sample(case.next_s)
    return actor_loss, case.td(next_action, -alpha * next_log_prob)


def test_bc():
    case = LossCase("bc")
    loss = ((case.pi(case.s).tanh() - case.a) ** 2).sum() / (B * A)
    case.check(loss, [case.pi], case.agent.actor_optimizer, run_update(case)["actor_loss"])


@pytest.mark.parametrize("deterministic", [False, True])
def test_iql(deterministic):
    case = make_case("iql", deterministic=deterministic, beta=20, max_weight=0.5)
    agent, value = case.agent, ReferenceNetwork(case.agent.value)
    value.leaves[-1].data += (case.aggregate_q(case.targets, case.s, case.a) - value(case.s)).mean()
    agent.value.biases[-1].data[0] = value.leaves[-1].data
    advantage = case.aggregate_q(case.targets, case.s, case.a).detach() - value(case.s)
    value_loss = (torch.where(advantage > 0, 0.7, 0.3) * advantage**2).mean()
    y = case.r + 0.99 * case.not_done * value(case.next_s).detach()
    td = sum(((q(case.s, case.a) - y) ** 2).mean() for q in case.qs) / 2
    mean, weight = case.pi(case.s).tanh(), (20 * advantage.detach()).exp()
    errors = -Normal(mean, agent.log_std.detach().exp()).log_prob(case.a)
    errors = (mean - case.a) ** 2 if deterministic else errors
    assert weight.min() < 0.5 < weight.max()
    losses = run_update(case)
    case.check(value_loss, [value], agent.value_optimizer, losses["value_loss"])
    case.check(td, case.qs, agent.critic_optimizer, losses["td_loss"])
    actor_loss = (weight.clamp(max=0.5) * errors.sum(-1)).mean()
    case.check(actor_loss, [case.pi], agent.actor_optimizer, losses["actor_loss"])


def test_doge():
    case = make_case("doge", distance_lr=0, distance_actions=3, multiplier_lr=0.5)
    agent, distance = case.agent, ReferenceNetwork(case.agent.distance)
    noise = (0.2 * torch.randn(B, A)).clamp(-0.5, 0.5)
    td = case.td((ReferenceNetwork(agent.actor_target)(case.next_s).tanh() + noise).clamp(-1, 1))
    distance_loss = sum(
        ((distance(case.s, b) - ((b - case.a) ** 2).sum(-1).sqrt()) ** 2).mean() / 3
        for b in (3 * torch.rand(3, B, A) - 1.5).double()
    )
    action = case.pi(case.s).tanh()
    q, excess = case.qs[0](case.s, action), distance(case.s, action) - distance(case.s, case.a)
    multiplier = 5 + 0.5 * 5 * excess.mean().item()
    losses = run_update(case)
    case.check(td, case.qs, agent.critic_optimizer, losses["td_loss"])
    case.check(distance_loss, [distance], agent.distance_optimizer, losses["distance_loss"])
    actor_loss = (multiplier * excess - 7.5 * q / q.abs().mean().item()).mean()
    case.check(actor_loss, [case.pi], agent.actor_optimizer, losses["actor_loss"])


@pytest.mark.parametrize("one_sided", [False, True])
def test_mcq(one_sided):
    case = make_case("mcq", vae_lr=0, vae_width=8, sampled_actions=3, one_sided=one_sided)
    agent, states = case.agent, torch.cat([case.s, case.next_s])
    encoder, decoder = ReferenceNetwork(agent.encoder), ReferenceNetwork(agent.decoder)
    mean, log_std = encoder(case.s, case.a).chunk(2, -1)
    decoded = decoder(case.s, mean + log_std.exp() * torch.randn(B, 2 * A)).tanh()
    divergence = kl_divergence(Normal(mean, log_std.exp()), Normal(0, 1))
    vae_loss = (divergence.sum() + ((decoded - case.a) ** 2).sum()) / B
    actor_loss, td = compute_sac_losses(case)
    with torch.no_grad():
        actions = case.sample(states, 6)[0].unflatten(0, (2, 3))
        latents = torch.randn(2, 3, 2 * B, 2 * A).clamp(-0.5, 0.5).double()
        logged = [[decoder(states, z).tanh() for z in each] for each in latents]
        best = [torch.stack([q(states, a) for a in x]).amax(0) for q, x in zip(case.qs, logged)]
        target = torch.minimum(*best).clamp(min=0)
    ood = 0
    for q, own_actions, own_logged in zip(case.qs, actions, logged):
        for action, neighbour in zip(own_actions, own_logged):
            error = q(states, action) - target
            if one_sided:
                error = (error + 5).clamp(min=0) * ((action - neighbour).norm(dim=-1) ** 2 >= 0.1)
            ood = ood + (error**2).mean() / 3
    losses = run_update(case)
    case.check(vae_loss, [encoder], agent.vae_optimizer, losses["vae_loss"])
    reported = 0.7 * losses["td_loss"] + 0.3 * losses["ood_loss"]
    case.check(0.7 * td + 0.3 * ood, case.qs, agent.critic_optimizer, reported)
    case.check(actor_loss, [case.pi], agent.actor_optimizer, losses["actor_loss"])


def test_pbrl():
    case = make_case("pbrl", critics=3, sampled_actions=2, td_penalty=0.5, initial_beta=0.7)
    agent, alpha = case.agent, case.agent.log_alpha.exp().item()
    (action,), (log_prob,) = case.sample(case.s)
    actor_loss = (alpha * log_prob - case.aggregate_q(case.qs, case.s, action)).mean()
    next_action = case.sample(case.next_s)[0][0]
    next_q = torch.stack([q(case.next_s, next_action) for q in case.targets]).detach()
    y = case.r + 0.99 * case.not_done * (next_q - 0.5 * next_q.std(0))
    loss = sum(((q(case.s, case.a) - own) ** 2).mean() for q, own in zip(case.qs, y))
    for actions in case.sample(torch.cat([case.s, case.next_s]), 2)[0].detach():
        for state, own, beta in zip((case.s, case.next_s), actions.chunk(2), (0.7, 0.1)):
            values = torch.stack([q(state, own) for q in case.qs])
            target = (values - beta * values.std(0)).clamp(min=0).detach()
            loss = loss + ((values - target) ** 2).sum() / (4 * B)
    losses = run_update(case)
    case.check(loss, case.qs, agent.critic_optimizer, losses["td_loss"] + losses["ood_loss"])
    case.check(actor_loss, [case.pi], agent.actor_optimizer, losses["actor_loss"])


def test_pbrl_lowers_beta_only_while_q_falls():
    agent, betas = make_case("pbrl", beta_steps=20_000).agent, []
    for index, q in enumerate([*range(25), *[-100] * 3]):
        agent.policy_q.fill_(q)
        for count in (1000 * index + 1, 1000 * index + 999):
            agent.prepare_update(count, None, None)
        betas.append(agent.beta.item())
    assert [betas[9], *betas[24:]] == pytest.approx([3, 1, 1, 1 / 1.01, 1 / 1.01**2])


def test_rorl():
    radii = dict(smoothing_radius=0.3, ood_radius=0.2)
    case = make_case("rorl", critics=3, sampled_states=4, q_smoothing=2, **radii)
    agent, alpha = case.agent, case.agent.log_alpha.exp().item()

    def perturb_states(radius):
        return [case.s + radius * (2 * offset - 1) for offset in torch.rand(4, S)]

    def get_gaussian(state):
        mean, log_std = case.pi(state).chunk(2, -1)
        return Normal(mean, log_std.clamp(-5, 2).exp())

    (action,), (log_prob,) = case.sample(case.s)
    pairs = [(get_gaussian(case.s), get_gaussian(state)) for state in perturb_states(0.3)]
    divergences = torch.stack([kl_divergence(p, q) + kl_divergence(q, p) for p, q in pairs])
    actor_loss = (alpha * log_prob - case.aggregate_q(case.qs, case.s, action)).mean()
    actor_loss = actor_loss + 0.1 * divergences.sum(-1).max(0).values.mean()
    (next_action,), (next_log_prob,) = case.sample(case.next_s)
    td, errors = case.td(next_action, -alpha * next_log_prob), []
    for state in perturb_states(0.3):
        changes = torch.stack([q(state, case.a) - q(case.s, case.a) for q in case.qs])
        errors.append((0.8 * changes.clamp(min=0) ** 2 + 0.2 * changes.clamp(max=0) ** 2).mean(0))
    states = torch.cat(perturb_states(0.2))
    actions = case.sample(states)[0][0].detach()
    values = torch.stack([q(states, actions) for q in case.qs])
    ood = ((values - (values - 2 * values.std(0)).detach()) ** 2).mean()
    losses = run_update(case)
    loss = td + 2 * torch.stack(errors).max(0).values.mean() + 0.5 * ood
    reported = losses["td_loss"] + 2 * losses["smoothing"] + 0.5 * losses["ood_loss"]
    case.check(loss, case.qs, agent.critic_optimizer, reported)
    case.check(actor_loss, [case.pi], agent.actor_optimizer, losses["actor_loss"])


def test_darl():
    case = make_case("darl", critics=2, quantiles=5, batch_size=B, distance_weight=1, actor_every=1)
    agent, projection = case.agent, ReferenceNetwork(case.agent.projection)
    replay = import_algorithm("darl").Replay([], agent.normalizer, None)
    replay.rows = torch.column_stack(case.batch)
    next_action = ReferenceNetwork(agent.actor_target)(case.next_s).tanh().detach()
    offsets = projection(case.next_s, next_action)[:, None] - projection(case.s, case.a)
    distances = offsets.norm(dim=-1).amin(1).detach().numpy()
    case.config.distance_weight = 1 / np.median(distances)
    kept_counts = np.ceil(8 - 4 * np.minimum(distances / np.median(distances), 1)).astype(int)
    atoms = torch.cat([q(case.next_s, next_action) for q in case.targets], -1).detach()
    predictions, td = torch.stack([q(case.s, case.a) for q in case.qs], 1), 0
    for row, count in enumerate(kept_counts):
        for atom in sorted(atoms[row])[:count]:
            error = case.r[row] + 0.99 * case.not_done[row] * atom - predictions[row]
            levels = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
            huber = torch.nn.functional.huber_loss(error, 0 * error, reduction="none")
            td = td + (torch.where(error < 0, 1 - levels, levels) * huber).mean() / (10 * B)
    action = case.pi(case.s).tanh()
    q = sum(each(case.s, action).mean(-1) for each in case.qs) / 2
    agent.prepare_update(0, replay.rows, replay)
    losses = run_update(case)
    assert len(set(kept_counts)) > 1
    case.check(td, case.qs, agent.critic_optimizer, losses["td_loss"])
    actor_loss = ((action - case.a) ** 2).mean() - 2.5 * q.mean() / q.abs().mean().item()
    case.check(actor_loss, [case.pi], agent.actor_optimizer, losses["actor_loss"])
