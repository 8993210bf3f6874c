"""Each learner's gradient, against enumeration or against its equations written out plainly."""

import copy
from dataclasses import replace

import pytest
import torch

from playout import Sample
from playout.algorithms.grpo import GRPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.core.backend import generator
from tests.toys import Recurrent, climbs, replay, rollouts

MICRO_BATCHES = pytest.mark.parametrize("micro_batch", [None, 3])


def optimizer(work, micro_batch=None):
    return Optimizer(work.policy, 0.05, max_grad_norm=None, micro_batch=micro_batch)


def gradient(loss, policy):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*policy.parameters()])])


def spy(collector, algorithm, alter=lambda batch: batch):
    """Run one update. Return its batch, and the policy and gradient at each optimiser step."""
    policy, step, steps = algorithm.optimizer.module, algorithm.optimizer.step, []

    def noting(update):
        steps.append((copy.deepcopy(policy), torch.cat([p.grad.flatten() for p in policy.parameters()])))
        return step(update)

    algorithm.optimizer.step, rng = noting, generator("cpu", 0)
    algorithm.update(batch := alter(collector.collect(0, rng)), 0, rng)
    return batch, steps


@pytest.mark.parametrize("beta", [0, 0.5])
def test_rloo_estimates_the_enumerated_gradient_of_return_less_kl(beta):
    reference = Recurrent(seed=1)
    work, kl = rollouts([4] * 40_000, samples=2), KLPenalty(reference.score, beta)
    _, [(policy, found)] = spy(work, GRPO(optimizer=optimizer(work), kl=kl, method="rloo", group_size=2))

    every = replay(policy, 4, climbs(4))
    logp, logq = policy.score(every).logprobs.sum(1), reference.score(every).logprobs.sum(1).detach()
    exact = gradient(-(logp.exp() * (every.returns - beta * (logp - logq))).sum(), policy)
    assert (found - exact).norm() < 0.03 * exact.norm()


@MICRO_BATCHES
def test_grpo_follows_its_equations_on_every_epoch(micro_batch):
    reference = Recurrent(seed=1)
    work, kl = rollouts([6, 4, 1], samples=4, choose=Sample(0.7)), KLPenalty(reference.score, 0.3)
    episodes, steps = spy(work, GRPO(optimizer=optimizer(work, micro_batch), kl=kl, epochs=3))

    returns = episodes.returns.view(3, 4)
    advantage = ((returns - returns.mean(1, True)) / (returns.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    assert len(steps) == 3
    for policy, found in steps:
        logp = policy.score(episodes).logprobs
        w, d = (logp - episodes.logprobs).exp(), reference.score(episodes).logprobs.detach() - logp
        loss = torch.max(-advantage * w, -advantage * w.clamp(0.8, 1.2)) + 0.3 * (d.exp() - d - 1)
        assert torch.allclose(found, gradient(loss[episodes.valid].mean(), policy), atol=1e-5)


@MICRO_BATCHES
def test_ppo_follows_the_recipe_for_language_models_on_every_epoch(micro_batch):
    reference = Recurrent(seed=1)
    settings = {"epochs": 4, "value_weight": 0.1, "value_clip": 0.2, "whiten_rewards": True, "entropy": 0.01}
    work, kl = rollouts([6, 4, 5, 2], samples=2, choose=Sample(0.7)), KLPenalty(reference.score, 0.2)
    episodes, steps = spy(work, PPO(optimizer=optimizer(work, micro_batch), kl=kl, **settings))

    valid, values = episodes.valid, episodes.values
    rewards = episodes.rewards - 0.2 * (episodes.logprobs - reference.score(episodes).logprobs.detach())
    mean, variance = rewards[valid].mean(), rewards[valid].var(correction=0)
    rewards = (rewards - mean) / (variance + 1e-8).sqrt() + mean
    advantages = torch.zeros_like(rewards)
    for row, length in enumerate(episodes.lengths):
        advantage = following = 0
        for t in reversed(range(length)):
            advantage = rewards[row, t] + following - values[row, t] + 0.95 * advantage
            advantages[row, t], following = advantage, values[row, t]
    a, target, old = advantages[valid], (advantages + values)[valid], values[valid]
    a = (a - a.mean()) / (a.var(correction=0) + 1e-8).sqrt()

    for epoch, (policy, found) in enumerate(steps):
        logp, entropy, v = (x[valid] for x in policy.score(episodes))
        w = (logp - episodes.logprobs[valid]).exp()
        assert epoch > 0 or torch.allclose(w, torch.ones(1))
        value_loss = torch.max((v - target) ** 2, (v.clamp(old - 0.2, old + 0.2) - target) ** 2).mean()
        loss = torch.max(-a * w, -a * w.clamp(0.8, 1.2)).mean() + 0.1 * value_loss / 2 - 0.01 * entropy.mean()
        assert torch.allclose(found, gradient(loss, policy), atol=1e-5)
    assert (w - 1).abs().max() > 0.2, "the ratio's clip was never reached"
    assert (v - old).abs().max() > 0.2, "the value's clip was never reached"


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_samplers_error_is_no_part_of_the_ratio_and_weighs_each_step_up_to_twice(epochs, rng):
    work = rollouts([6, 4], samples=4)

    def misreported(episodes):
        error = torch.randn(episodes.valid.shape, generator=rng) * episodes.valid
        return replace(episodes, logprobs=episodes.logprobs + error)

    algorithm = GRPO(optimizer=optimizer(work), epochs=epochs, rescore=True)
    episodes, [(policy, found), *_] = spy(work, algorithm, misreported)

    returns, logp = episodes.returns.view(2, 4), policy.score(episodes).logprobs
    advantage = ((returns - returns.mean(1, True)) / (returns.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    weight = (logp.detach() - episodes.logprobs).exp()
    assert weight.min() < 0.5 < 2 < weight.max()
    loss = -advantage * weight.clamp(max=2) * logp
    torch.testing.assert_close(found, gradient(loss[episodes.valid].mean(), policy))


@MICRO_BATCHES
@pytest.mark.parametrize("method", ["rloo", "grpo", "dr-grpo", "dapo", "gspo"])
@pytest.mark.parametrize("varied", [[0, 1, 0, 1], [0, 0, 0, 0]])
def test_groups_with_equal_returns_are_not_scored_and_the_gradient_is_the_same(method, varied, micro_batch):
    def graded(batch):
        rewards = torch.zeros_like(batch.rewards)
        rewards[::4, 0] = torch.tensor(varied)
        return replace(batch, rewards=rewards)

    found = []
    for entropy in (0.0, lambda step: 0.0):  # a schedule might give a bonus, so all are scored
        work, scored = rollouts([6, 4, 5, 3], samples=4), []
        work.policy.score = lambda x, own=work.policy.score, seen=scored: seen.append(len(x)) or own(x)
        algorithm = GRPO(optimizer=optimizer(work, micro_batch), method=method, entropy=entropy)
        _, [(_, slope)] = spy(work, algorithm, graded)
        found.append((sum(scored), slope))
    assert [count for count, _ in found] == [max(4 * sum(varied), 1), 16]
    assert found[0][1].any() == any(varied)
    torch.testing.assert_close(found[0][1], found[1][1])
