"""The buffers, and each objective's gradient against enumeration."""

from dataclasses import replace

import pytest
import torch

from playout import InputError
from playout.algorithms.mapo import MAPO, Candidates, drawn, heaviest
from playout.core.backend import generator
from playout.core.buffers import BufferedRollouts, SuccessBuffers
from tests.algorithms.test_gradients import MICRO_BATCHES, gradient, optimizer, spy
from tests.toys import Climb, ClimbByTwos, Recurrent, Slippery, climbs, learn, replay, rollouts

BUFFERS = {4: climbs(4)[:5], 2: [], 6: climbs(6)[3:5], 3: [[2]]}


def learner_of(work, solutions, objective="mml", *, capacity=10, samples=0, add_greedy=False, **settings):
    buffers, adam = SuccessBuffers(solutions, capacity), optimizer(work, settings.pop("micro_batch", None))
    collector = BufferedRollouts(replace(work, samples=samples), buffers, add_greedy=add_greedy)
    return collector, MAPO(optimizer=adam, objective=objective, **settings)


def clipped_expected_return(logp, returns):
    """MAPO's surrogate: the buffer's share of E[R], scaled up as if the buffer had probability 0.1."""
    share = logp.exp().sum().detach()
    return (logp.exp() * returns).sum() * share.clamp(min=0.1) / share


OBJECTIVES = {
    "iml": lambda logp, returns: logp.mean(),
    "raml": lambda logp, returns: ((returns / 0.2).softmax(0) * logp).sum(),
    "mml": lambda logp, returns: logp.logsumexp(0),
    "mapo": clipped_expected_return,
}


@MICRO_BATCHES
@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_follows_its_gradient_with_the_entropy_bonus(name, micro_batch):
    twice = [buffer * 2 for buffer in BUFFERS.values()]
    learner = learner_of(rollouts([*BUFFERS]), twice, name, micro_batch=micro_batch, entropy=0.1)
    _, [(policy, found)] = spy(*learner)
    total, shares = 0, []
    for episodes in (replay(policy, height, buffer) for height, buffer in BUFFERS.items() if buffer):
        logp, entropy, _ = policy.score(episodes)
        total += OBJECTIVES[name](logp.sum(1), episodes.returns) + 0.1 * entropy.sum()
        shares.append(logp.sum(1).exp().sum())
    assert min(shares) < 0.1 < max(shares), "both sides of MAPO's floor are tested"
    torch.testing.assert_close(found, gradient(-total / 3, policy))


def test_mapo_with_its_samples_estimates_the_enumerated_gradient_of_the_return():
    learner = learner_of(rollouts([4]), [climbs(4)[-2:]], "mapo", capacity=2, samples=40_000)
    _, [(policy, found)] = spy(*learner)
    every = replay(policy, 4, climbs(4))
    chances = policy.score(every).logprobs.sum(1).exp()
    assert 0.1 < chances[-2:].sum() < 0.9
    exact = gradient(-(chances * every.returns).sum(), policy)
    assert (found - exact).norm() < 0.03 * exact.norm()


def test_below_its_floor_mapo_gives_the_buffer_a_tenth_and_the_rest_nine():
    learner = learner_of(rollouts([5]), [climbs(5)[-1:]], "mapo", capacity=1, samples=40_000)
    _, [(policy, found)] = spy(*learner)
    every = replay(policy, 5, climbs(5))
    paid = (chances := policy.score(every).logprobs.sum(1).exp()) * every.returns
    inside = chances[-1].detach()
    assert inside < 0.1
    exact = gradient(-0.1 * paid[-1] / inside - 0.9 * paid[:-1].sum() / (1 - inside), policy)
    assert (found - exact).norm() < 0.03 * exact.norm()


def test_raml_weighs_each_distinct_failure_and_cools_to_iml():
    def found(name, **settings):
        return spy(*learner_of(rollouts([4], ClimbByTwos()), [[[1, 1]]], name, samples=500, **settings))[1][0]

    policy, warm = found("raml", raml_temperature=0.5)
    every = replay(policy, 4, [[1, 1], [0], [1, 0], [2, 0]], ClimbByTwos())
    logp = policy.score(every).logprobs.sum(1)
    torch.testing.assert_close(warm, gradient(-((every.returns / 0.5).softmax(0) * logp).sum(), policy))
    torch.testing.assert_close(found("raml", raml_temperature=1e-3)[1], found("iml")[1])


def test_an_auxiliary_reward_counts_a_solution_e_to_the_s_times():
    learner = learner_of(rollouts([4]), [climbs(4)], prefer=lambda rows, episodes: episodes.lengths.float())
    _, [(policy, found)] = spy(*learner)
    every = replay(policy, 4, climbs(4))
    exact = (policy.score(every).logprobs.sum(1) + every.lengths).logsumexp(0)
    torch.testing.assert_close(found, gradient(-exact, policy))


def test_draws_from_a_buffer_are_unbiased_and_its_top_keeps_its_total(rng):
    problem, buffered = torch.tensor([0, 0, 0, 0, 2, 3]), torch.tensor([1, 1, 1, 0, 1, 0]).bool()
    found = Candidates(replace(replay(Recurrent(), 1, [[0]]), problem=problem), buffered, None)
    exact = torch.tensor([0.1, 0.3, 0.2, 0.7, 0.5, 0.9])
    torch.testing.assert_close(drawn(found, exact, 20_000, rng), exact, atol=0.01, rtol=0)
    assert drawn(found, exact, 1, rng)[:3].count_nonzero() == 1
    assert heaviest(found, exact, 2).tolist() == pytest.approx([0, 0.36, 0.24, 0.7, 0.5, 0.9])


def test_the_top_of_a_buffer_is_all_that_is_learned_from():
    _, [(policy, found)] = spy(*learner_of(rollouts([4]), [climbs(4)], buffer_top=1))
    best = policy.score(replay(policy, 4, climbs(4))).logprobs.sum(1).max()
    torch.testing.assert_close(found, gradient(-best, policy))


def test_buffers_hold_distinct_successes_up_to_their_capacity():
    learner = learner_of(rollouts(task=ClimbByTwos()), [[]] * 5, capacity=1, samples=32)
    learn(*learner, 1)
    assert [len(buffer) for buffer in learner[0].buffers.solutions] == [1] * 5
    learner[0].buffers.capacity = 10
    learn(*learner, 1)
    assert sorted(learner[0].buffers.solutions[3]) == [(1, 2), (2, 1)]


def test_greedy_successes_join_the_buffers_on_request():
    learner = learner_of(rollouts(task=Climb()), [[[1]], [], [], [], []], add_greedy=True)
    assert learn(*learner, 1)[0]["empty_buffers"] == 0


@pytest.mark.parametrize(("kind", "plays"), [(Climb, 2), (Slippery, 4)])
def test_a_solution_is_played_once_unless_the_task_is_random(kind, plays):
    class Counted(kind):
        resets = 0

        def reset(self, heights, rng):
            self.resets += 1
            return super().reset(heights, rng)

    work, buffers = rollouts([2, 6], Counted()), SuccessBuffers([[[1]], [[0] * 6]])
    replays = BufferedRollouts(work, buffers).replay
    for rows in ([0, 1], [1, 1]):
        replays(torch.tensor(rows), generator("cpu", 0))
    buffers.offer(0, (0, 0))
    for _ in range(2):
        found = replays(torch.tensor([0]), generator("cpu", 0))
    fresh = replay(work.policy, 2, [[1], [0, 0]])
    for name in ("problems", "problem", "obs", "legal", "actions", "valid"):
        torch.testing.assert_close(getattr(found, name), getattr(fresh, name))
    assert work.task.resets == plays


@pytest.mark.parametrize(
    ("wrong", "message"),
    [([0], r"\[0\] do not solve training problem 2"), ([1], "run out"), ([1, 1, 1], "do not solve")],
)
def test_a_wrong_solution_is_refused(wrong, message):
    with pytest.raises(InputError, match=message):
        learn(*learner_of(rollouts(task=ClimbByTwos()), [[], [], [wrong], [], []]), 1)
