import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout import Greedy, Step, rollout
from playout.algorithms.adam import Adam, AdamSettings
from playout.algorithms.base import Practice
from playout.algorithms.buffered import BufferLearner, BufferSettings
from playout.algorithms.buffers import SuccessBuffers
from playout.algorithms.group import GroupReinforce, GroupSettings
from playout.algorithms.on_policy import KLPenalty
from playout.algorithms.ppo import PPO, PPOSettings
from playout.core.context import generator, seeded_globals
from playout.errors import NonFiniteError
from playout.nn.mlp import MLPPolicy
from tests.toys import Climb, ClimbByTwos, Recurrent, climbs, replay

HEIGHTS = torch.tensor([2, 3, 4, 5, 6])
ADAM = AdamSettings(learning_rate=0.03)
LEARNERS = {
    "ppo": lambda work, kl=None, adam=ADAM: PPO(work, adam, PPOSettings(scale_rewards=True), kl),
    "rloo": lambda work, kl=None, adam=ADAM: GroupReinforce(work, adam, GroupSettings(method="rloo"), kl),
    "grpo": lambda work, kl=None, adam=ADAM: GroupReinforce(work, adam, GroupSettings(method="grpo"), kl),
    "mml": lambda work, kl=None: BufferLearner(
        work, ADAM, BufferSettings(objective="mml", samples=4), SuccessBuffers([[]] * 5)
    ),
}


def practice(task=None, problems=HEIGHTS, policy=None, batch_size=40):
    return Practice(
        task=task or Climb(), policy=policy or Recurrent(), problems=problems, batch_size=batch_size
    )


def run(learner, updates):
    return [learner.update(generator("cpu", 0, n)) for n in range(updates)]


@pytest.mark.parametrize("name", LEARNERS)
def test_each_learner_finds_the_optimum(name, rng):
    work = practice(ClimbByTwos() if name == "mml" else Climb())
    run(LEARNERS[name](work), 50)
    returns = rollout(work.task, work.policy, HEIGHTS, choose=Greedy(), rng=rng).returns
    assert returns.tolist() == pytest.approx([1] * 5 if name == "mml" else [1, 1.1, 2, 2.1, 3])


@pytest.mark.parametrize("name", ["ppo", "rloo"])
def test_a_kl_penalty_leads_to_the_reference_tilted_by_the_return(name):
    work, reference = practice(problems=torch.tensor([4]), batch_size=256), Recurrent(seed=1)
    kl, adam = (
        KLPenalty(reference=reference.score, coefficient=1.0),
        AdamSettings(learning_rate=0.02, decay_over=80),
    )
    run(LEARNERS[name](work, kl, adam), 80)
    every = replay(reference, 4, climbs(4))
    optimum = (every.logprobs.sum(1) + every.returns).softmax(0)
    assert torch.allclose(work.policy.score(every).logprobs.sum(1).exp(), optimum, atol=0.02)


def test_beta_moves_by_the_controllers_rule():
    kl = KLPenalty(reference=None, coefficient=0.1, target=6)
    assert [kl.adapt(0.1, found, 500) for found in (0, 6.6, 60)] == pytest.approx([0.099, 0.1005, 0.101])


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
    adam = AdamSettings(learning_rate=0.03, decay_over=60)
    run(PPO(practice(Forever(end), policy=policy), adam, PPOSettings(gamma=0.5, lam=1)), 60)
    assert policy.step(None, torch.tensor([0]))[0].value.item() == pytest.approx(value, abs=0.02)


@pytest.mark.parametrize("name", LEARNERS)
def test_no_tensor_is_made_on_the_default_device(name):
    """With `meta` as the default, one that forgot to follow the generator's device could not be used."""
    work = practice(ClimbByTwos())
    learner = LEARNERS[name](work, KLPenalty(reference=Recurrent(1).score, coefficient=0.1))
    with torch.device("meta"):
        metrics = run(learner, 2)
    assert metrics[-1]["grad_norm"] > 0


@given(st.integers(1, 9), st.integers(1, 20))
def test_every_problem_comes_once_in_each_pass(count, batch_size):
    work = practice(problems=torch.arange(count), batch_size=batch_size)
    passes = torch.cat([work.rows(update) for update in range(count)]).view(batch_size, count)
    assert (passes.sort().values == torch.arange(count)).all()


@pytest.mark.parametrize("tensorflow", [False, True])
def test_adam_takes_the_steps_of_its_formula(tensorflow):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    adam = Adam(
        layer, AdamSettings(learning_rate=0.1, epsilon=1e-5, tensorflow_epsilon=tensorflow, decay_over=4)
    )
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
        Adam(layer, ADAM).step(0)
    assert torch.equal(layer.weight, before)
