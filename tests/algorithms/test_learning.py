import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout import Greedy, Step, rollout
from playout.algorithms.grpo import GRPO
from playout.algorithms.mapo import MAPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.core.backend import seeded_globals
from playout.core.buffers import BufferedRollouts, SuccessBuffers
from playout.errors import NonFiniteError
from playout.nn.mlp import MLPPolicy
from tests.toys import Climb, ClimbByTwos, Recurrent, climbs, learn, replay, rollouts

HEIGHTS = torch.tensor([2, 3, 4, 5, 6])
LEARNERS = ["ppo", "rloo", "grpo", "mml"]


def learner(name, work, kl=None, rate=0.03, decay_over=None):
    optimizer, kl = Optimizer(work.policy, rate, decay_over=decay_over), kl or KLPenalty()
    if name == "ppo":
        return work, PPO(optimizer=optimizer, kl=kl, scale_rewards=True)
    work.samples = 4
    if name == "mml":
        return BufferedRollouts(work, SuccessBuffers([[]] * 5)), MAPO(optimizer=optimizer, objective="mml")
    return work, GRPO(optimizer=optimizer, kl=kl, method=name)


@pytest.mark.parametrize("name", LEARNERS)
def test_each_learner_finds_the_optimum(name, rng):
    work = rollouts(task=ClimbByTwos() if name == "mml" else Climb(), batch_size=40)
    learn(*learner(name, work), 50)
    returns = rollout(work.task, work.policy, HEIGHTS, choose=Greedy(), rng=rng).returns
    assert returns.tolist() == pytest.approx([1] * 5 if name == "mml" else [1, 1.1, 2, 2.1, 3])


@pytest.mark.parametrize("name", ["ppo", "rloo"])
def test_a_kl_penalty_leads_to_the_reference_tilted_by_the_return(name):
    work, reference = rollouts([4], batch_size=256), Recurrent(seed=1)
    learn(*learner(name, work, KLPenalty(reference.score, 1.0), rate=0.02, decay_over=80), 80)
    every = replay(reference, 4, climbs(4))
    optimum = (every.logprobs.sum(1) + every.returns).softmax(0)
    assert torch.allclose(work.policy.score(every).logprobs.sum(1).exp(), optimum, atol=0.02)


@pytest.mark.parametrize(("found", "beta"), [(0.0, 0.099), (6.6, 0.1005), (60.0, 0.101)])
def test_beta_moves_by_the_controllers_rule(found, beta):
    kl = KLPenalty(Recurrent().score, 0.1, target=6)
    kl.adapt(torch.full((500, 1), found))
    assert kl.beta == pytest.approx(beta)


class Forever:
    horizon = 3

    def __init__(self, end):
        self.end = end

    def reset(self, problems, rng):
        return Step(0, torch.zeros(len(problems), dtype=torch.long))

    def step(self, t, action, rng):
        return Step(t + 1, action * 0, reward=action * 0 + 1, **{self.end: action * 0 + t == 2})


@pytest.mark.parametrize(("end", "value"), [("truncated", 2), ("terminated", (1.75 + 1.5 + 1) / 3)])
def test_ppo_values_look_past_a_time_limit_but_not_past_an_end(end, value):
    with seeded_globals(0):
        policy = MLPPolicy(1, 2, 8, categorical=True)
    ppo = PPO(optimizer=Optimizer(policy, 0.03, decay_over=60), gamma=0.5, lam=1)
    learn(rollouts(task=Forever(end), policy=policy, batch_size=40), ppo, 60)
    assert policy.step(None, torch.tensor([0]))[0].value.item() == pytest.approx(value, abs=0.02)


@pytest.mark.parametrize("name", LEARNERS)
def test_no_tensor_is_made_on_the_default_device(name):
    """With `meta` as the default, one that forgot to follow the generator's device could not be used."""
    both = learner(name, rollouts(task=ClimbByTwos(), batch_size=40), KLPenalty(Recurrent(1).score, 0.1))
    with torch.device("meta"):
        metrics = learn(*both, 2)
    assert metrics[-1]["grad_norm"] > 0


@given(st.integers(1, 9), st.integers(1, 20))
def test_every_problem_comes_once_in_each_pass(count, batch_size):
    work = rollouts(range(count), batch_size=batch_size)
    passes = torch.cat([work.rows(update) for update in range(count)]).view(batch_size, count)
    assert (passes.sort().values == torch.arange(count)).all()


@pytest.mark.parametrize("tensorflow", [False, True])
def test_adam_takes_the_steps_of_its_formula(tensorflow):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    adam = Optimizer(layer, 0.1, epsilon=1e-5, tensorflow_epsilon=tensorflow, decay_over=4)
    weight = m = v = 0
    for t, g in enumerate([1e-4, -3e-4, 2e-4], 1):
        layer.weight.grad = torch.tensor([[g]])
        adam.step(t - 1)
        m, v, root = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, (1 - 0.999**t) ** 0.5
        direction = root * m / (v**0.5 + 1e-5) if tensorflow else m / (v**0.5 / root + 1e-5)
        weight -= 0.1 * (1 - (t - 1) / 4) * direction / (1 - 0.9**t)
        assert layer.weight.item() == pytest.approx(weight, rel=1e-4)


def test_a_non_finite_gradient_is_named_and_not_applied():
    layer = torch.nn.Linear(1, 1)
    before = layer.weight.clone()
    layer.weight.grad, layer.bias.grad = torch.ones(1, 1), torch.tensor([torch.nan])
    with pytest.raises(NonFiniteError, match="gradient of bias"):
        Optimizer(layer, 0.03).step(0)
    assert torch.equal(layer.weight, before)
