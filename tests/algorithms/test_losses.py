"""Each loss and its gradient against a float64 calculation written from the papers' equations."""

import math

import pytest
import torch
from helpers import import_algorithm
from hypothesis import given
from hypothesis import strategies as st
from loss_references import A, B, LossCase, ReferenceNetwork
from torch.distributions import Normal, kl_divergence

with_each_aggregation = pytest.mark.parametrize("use_mean_q", [False, True])


def compute_td3_loss(case):
    noise = (0.2 * torch.randn(B, A)).clamp(-0.5, 0.5)
    return case.td(
        (ReferenceNetwork(case.agent.actor_target)(case.next_s).tanh() + noise).clamp(-1, 1)
    )


@with_each_aggregation
def test_td3bc_critics(use_mean_q):
    case = LossCase("uarl_td3bc", use_mean_q)
    case.check_critics(compute_td3_loss(case))


@with_each_aggregation
def test_td3bc_actor_and_targets(use_mean_q):
    case = LossCase("uarl_td3bc", use_mean_q, q_weight=0.5, alpha=5)
    action, old = case.pi(case.s).tanh(), case.agent.critic_target.weights[0].detach().clone()
    q = case.aggregate_q(case.qs, case.s, action) if use_mean_q else case.qs[0](case.s, action)
    case.check_actor(-2.5 / q.abs().mean().item() * q.mean() + ((action - case.a) ** 2).mean())
    expected = 0.995 * old + 0.005 * case.agent.critic.weights[0]
    torch.testing.assert_close(case.agent.critic_target.weights[0], expected)


@pytest.mark.parametrize("margin", [0.0, 0.5, 4.0])  # overshot, near and far
def test_repel_term(margin):
    case = LossCase("uarl_td3bc", diversity="repel", margin=margin)
    td = compute_td3_loss(case)
    first, second = (q(*(x.double() for x in case.repulsive[:2])) for q in case.qs)
    margin_error = (margin - (first - second) / math.sqrt(td.item() / 2)).abs()
    huber = torch.where(margin_error < 1, margin_error**2 / 2, margin_error - 0.5)
    case.check_critics(td + 0.5 * td.item() * huber.mean(), case.repulsive)


def test_equation_5_is_a_tenth_of_the_loss():
    case = LossCase("uarl_td3bc", diversity="paper", delta=0.7, critics=3)
    td, (s, a, next_s, r, not_done) = compute_td3_loss(case), (x.double() for x in case.repulsive)
    errors = [
        q(s, a) - r - 0.99 * not_done * q(next_s, case.pi(next_s).tanh()).detach() for q in case.qs
    ]
    term = sum(torch.exp(-(error**2) / (2 * 0.7**2)) for error in errors).mean()
    loss = td + td.item() / 9 / term.item() * term
    assert (loss - td).item() == pytest.approx(0.1 * loss.item())
    case.check_critics(loss, case.repulsive)


@with_each_aggregation
def test_awac_critics(use_mean_q):
    case = LossCase("uarl_awac", use_mean_q)
    std = case.agent.log_std.detach().exp()
    case.check_critics(case.td((case.pi(case.next_s) + std * torch.randn(B, A)).clamp(-1, 1)))


@with_each_aggregation
def test_awac_actor(use_mean_q):
    case = LossCase("uarl_awac", use_mean_q, q_weight=0.5, temperature=0.01, max_weight=3)
    policy = Normal(case.pi(case.s), case.agent.log_std.detach().exp())
    own = (policy.mean + policy.scale * torch.randn(B, A)).clamp(-1, 1)
    advantage = case.aggregate_q(case.qs, case.s, case.a) - case.aggregate_q(case.qs, case.s, own)
    weight = (advantage / 0.02).exp().detach()
    assert weight.min() < 3 < weight.max()
    case.check_actor(-(weight.clamp(max=3) * policy.log_prob(case.a).sum(-1)).mean())


@with_each_aggregation
def test_cql_critics(use_mean_q):
    case = LossCase("uarl_cql", use_mean_q, cql_weight=5, cql_actions=4)
    with torch.no_grad():
        (current_actions, current_log_density), (next_actions, next_log_density) = (
            case.sample(x, 4) for x in (case.s, case.next_s)
        )
    samples = [(action, 0.5**A) for action in (torch.rand(4, B, A) * 2 - 1).double()]
    samples += [
        *zip(current_actions, current_log_density.exp()),
        *zip(next_actions, next_log_density.exp()),
    ]
    gap = sum(
        (
            sum(q(case.s, a).exp() / density for a, density in samples).log() - q(case.s, case.a)
        ).mean()
        for q in case.qs
    )
    case.check_critics(case.td(next_actions[0]) + 5 * gap, cql_gap=5)


@pytest.mark.parametrize(
    "name, settings",
    [("uarl_cql", {"bc_weight": 0.3, "use_mean_q": each}) for each in (False, True)]
    + [("edac", {}), ("edac", {"bc_weight": 0.3})],
)
def test_sac_actor_and_temperature(name, settings):
    case = LossCase(name, q_weight=0.5, published=False, **settings)
    (action,), (log_prob,) = case.sample(case.s)
    alpha = case.agent.log_alpha.exp().item()
    loss = (alpha * log_prob - 0.5 * case.aggregate_q(case.qs, case.s, action)).mean()
    if settings:
        loss = loss + 0.3 * ((action - case.a) ** 2).sum(-1).mean()
    case.check_actor(loss)
    expected = -(log_prob.mean().item() - A)
    assert 10 * case.agent.actor_optimizer.exp_avg[-1].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("eta", [0, 2])
def test_edac_critics(eta):
    case = LossCase("edac", critics=3, eta=eta)
    (action,), (log_prob,) = case.sample(case.next_s)
    td = case.td(action, -case.agent.log_alpha.exp().item() * log_prob)
    a = case.a.requires_grad_()
    gradients = [torch.autograd.grad(q(case.s, a).sum(), a, create_graph=True)[0] for q in case.qs]
    units = [gradient / (gradient.norm(dim=-1, keepdim=True) + 1e-10) for gradient in gradients]
    pairs = sum((units[i] * units[j]).sum(-1) for i in range(3) for j in range(3) if i != j)
    case.check_critics(td + eta * pairs.mean() / 2)


@pytest.mark.parametrize("beta", [0, 0.5])
@with_each_aggregation
def test_sqog_critics(beta, use_mean_q):
    case = LossCase("sqog", use_mean_q, beta=beta)
    nearby = (case.a + (0.6 * torch.randn(B, A)).clamp(-0.5, 0.5)).clamp(-1, 1)
    smoothing = sum(((q(case.s, nearby) - q(case.s, case.a).detach()) ** 2).mean() for q in case.qs)
    case.check_critics(case.td(case.pi(case.next_s).tanh()) + beta * smoothing, smoothing=beta)


@pytest.mark.parametrize("actor", ["td3bc", "brac"])
@with_each_aggregation
def test_sqog_actors(actor, use_mean_q):
    case = LossCase("sqog", use_mean_q, q_weight=0.5, actor=actor, alpha=50)
    action = case.pi(case.s).tanh()
    constraint = (action - case.a) ** 2
    if actor == "brac":
        policy = Normal(action, case.agent.log_std.detach().exp())
        behavior = Normal(ReferenceNetwork(case.agent.behavior)(case.s).tanh().detach(), 1)
        constraint, action = (
            kl_divergence(policy, behavior),
            action + policy.scale * torch.randn(B, A),
        )
    q = case.aggregate_q(case.qs, case.s, action)
    case.check_actor((constraint.sum(-1) - 25 / q.abs().mean().item() * q).mean())


def make_online_case(name, **settings):
    case = LossCase(name, ladder={"mass": [1]}, critic_width_ratio=1, action_step=0.2, **settings)
    case.agent.is_online = True
    case.agent.online.shortfall.fill_(0.5)  # which makes the step 0.3
    return case


@pytest.mark.parametrize(
    "name, weight", [("uarl_td3bc", 1 / A), ("sqog", 1), ("uarl_cql", 30), ("edac", 100)]
)
def test_online_actor_regresses_on_actions_moved_along_the_q_gradient(name, weight):
    case = make_online_case(name)
    action, entropy_loss = case.pi(case.s).tanh(), 0
    if name in ("uarl_cql", "edac"):
        (action,), (log_prob,) = case.sample(case.s)
        entropy_loss = case.agent.log_alpha.exp().item() * log_prob.mean()
    critics, point = case.qs[:1] if name == "uarl_td3bc" else case.qs, action.detach()
    differences = [
        case.aggregate_q(critics, case.s, point + offset)
        - case.aggregate_q(critics, case.s, point - offset)
        for offset in 1e-6 * torch.eye(A).double()
    ]
    direction = torch.stack(differences, -1).detach()
    target = case.a + 0.3 * direction / direction.square().sum(-1).mean().sqrt()
    constant = (target**2 - case.a**2).sum(-1).mean()  # it has no gradient in the actor
    case.check_actor(weight * (((action - target) ** 2).sum(-1).mean() - constant) + entropy_loss)


def test_online_awac_weighs_by_the_standardized_advantage():
    case = make_online_case("uarl_awac")
    policy = Normal(case.pi(case.s), case.agent.log_std.detach().exp())
    q, value = (case.aggregate_q(case.qs, case.s, a) for a in (case.a, policy.mean.clamp(-1, 1)))
    advantage = (q - value).detach()
    temperature = advantage.std() * policy.scale.mean() / 0.3
    weight = ((advantage - advantage.mean()) / temperature).exp()
    case.check_actor(-(weight * policy.log_prob(case.a).sum(-1)).mean())


def test_detector_fits_the_critics_mean_and_takes_the_repel_term():
    case = make_online_case("uarl_td3bc", margin=99)
    online = case.agent.online
    detectors = [ReferenceNetwork(online.detector, member) for member in range(2)]
    y = sum(q(case.s, case.a) for q in case.qs).detach() / 2
    td = sum(((q(case.s, case.a) - y) ** 2).mean() for q in detectors)
    first, second = (q(*(x.double() for x in case.repulsive[:2])) for q in detectors)
    huber = 99 - (first - second) / math.sqrt(td.item() / 2) - 0.5
    parts = online.update_detector(case.agent, case.batch, case.repulsive)
    case.check(
        td + 0.5 * td.item() * huber.mean(),
        detectors,
        online.detector_optimizer,
        sum(parts.values()),
    )


@given(st.integers(0, 999), st.floats(1e-4, 1e-1))
def test_adam_matches_torch(seed, lr):
    torch.manual_seed(seed)
    actual = torch.randn(5, requires_grad=True)
    expected_weights = actual.detach().clone().requires_grad_()
    adam, reference = (
        import_algorithm("edac").Adam([actual], lr),
        torch.optim.Adam([expected_weights], lr),
    )
    for _ in range(5):
        adam.minimize(actual.sin().sum())
        reference.zero_grad()
        expected_weights.sin().sum().backward()
        reference.step()
    torch.testing.assert_close(actual, expected_weights, atol=1e-4, rtol=0)


def test_values_keep_float32_resolution_under_bfloat16_products():
    critic = import_algorithm("edac").MLP([3, 8, 1], torch.bfloat16)
    critic.biases[-1].data.fill_(500)
    assert len(critic(torch.randn(50, 3)).unique()) > 40


def test_published_cql_takes_both_losses_at_the_weights_before_the_step():
    stepped, fresh = (LossCase("uarl_cql", actor_lr=0.1) for _ in range(2))
    stepped.agent.update_actor(stepped.batch)
    losses = []
    for case in (stepped, fresh):
        torch.manual_seed(1)
        losses.append(case.agent.update_critics(case.batch, None))
    assert stepped.agent.is_actor_first and losses[0] == losses[1]
    assert not torch.equal(stepped.agent.actor.weights[0], fresh.agent.actor.weights[0])


def test_published_edac_steps_its_temperature_before_the_actor():
    case = LossCase("edac", critics=3, actor_lr=0.1)
    entropy_error = A - case.sample(case.s)[1].mean().item()
    alpha = math.exp(case.agent.log_alpha.item() - math.copysign(0.1, entropy_error))
    (action,), (log_prob,) = case.sample(case.s)
    case.check_actor((alpha * log_prob - case.aggregate_q(case.qs, case.s, action)).mean())
