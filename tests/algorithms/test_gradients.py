"""Each learner's gradient, against enumeration or against its equations written out plainly."""

import copy

import pytest
import torch

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Practice
from playout.algorithms.group import GroupReinforce, GroupSettings
from playout.algorithms.on_policy import KLPenalty
from playout.algorithms.ppo import PPO, PPOSettings
from playout.core.context import generator
from tests.toys import Climb, Recurrent, climbs, replay

MICRO_BATCHES = pytest.mark.parametrize("micro_batch", [None, 3])


def practice(heights, temperature=1.0):
    problems = torch.tensor(heights)
    return Practice(
        task=Climb(), policy=Recurrent(), problems=problems, batch_size=len(heights), temperature=temperature
    )


def adam(micro_batch=None):
    return AdamSettings(learning_rate=0.05, max_grad_norm=None, micro_batch=micro_batch)


def gradient(loss, policy):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*policy.parameters()])])


def spy(learner):
    """Run one update. Return its episodes, and the policy and gradient at each optimiser step."""
    work, step, steps = learner.practice, learner.adam.step, []

    def noting(update):
        steps.append(
            (copy.deepcopy(work.policy), torch.cat([p.grad.flatten() for p in work.policy.parameters()]))
        )
        return step(update)

    learner.adam.step = noting
    episodes = work.play(work.rows(0), learner.settings.samples or 1, generator("cpu", 0))
    learner.update(generator("cpu", 0))
    return episodes, steps


@pytest.mark.parametrize("beta", [0, 0.5])
def test_rloo_estimates_the_enumerated_gradient_of_return_less_kl(beta):
    reference = Recurrent(seed=1)
    kl = KLPenalty(reference=reference.score, coefficient=beta)
    learner = GroupReinforce(practice([4] * 40_000), adam(), GroupSettings(method="rloo", samples=2), kl)
    _, [(policy, found)] = spy(learner)

    every = replay(policy, 4, climbs(4))
    logp, logq = policy.score(every).logprobs.sum(1), reference.score(every).logprobs.sum(1).detach()
    exact = gradient(-(logp.exp() * (every.returns - beta * (logp - logq))).sum(), policy)
    assert (found - exact).norm() < 0.03 * exact.norm()


@MICRO_BATCHES
def test_grpo_follows_its_equations_on_every_epoch(micro_batch):
    reference = Recurrent(seed=1)
    settings = GroupSettings(method="grpo", samples=4, epochs=3)
    kl = KLPenalty(reference=reference.score, coefficient=0.3)
    episodes, steps = spy(GroupReinforce(practice([6, 4, 1], 0.7), adam(micro_batch), settings, kl))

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
    settings = PPOSettings(
        samples=2, epochs=4, value_weight=0.1, value_clip=0.2, whiten_rewards=True, entropy=0.01
    )
    kl = KLPenalty(reference=reference.score, coefficient=0.2)
    episodes, steps = spy(PPO(practice([6, 4, 5, 2], 0.7), adam(micro_batch), settings, kl))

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
