"""Auxiliary rewards, and the three ways to get one: meta-gradients, Bayesian search and an inverse model."""

import copy
import itertools
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from playout.algorithms.auxiliary import (
    CountReward,
    LinearReward,
    count_features,
    set_weights,
    top_solutions,
    weights_of,
)
from playout.algorithms.inverse import InverseModel, InversePreference, fit_inverse
from playout.algorithms.mapo import MAPO, Candidates, drawn
from playout.algorithms.merl import MeRL, OriginalMeRL, TrainAndDev
from playout.algorithms.optimizer import Optimizer
from playout.core.backend import CPU, generator, seeded_globals
from playout.core.buffers import BufferedRollouts, SuccessBuffers
from playout.core.collectors import Rollouts
from playout.domains.maze.generate import generate
from playout.domains.maze.policy import PositionPolicy
from playout.domains.maze.task import MazeTask, instructions, stack
from tests.toys import Recurrent, climbs, learn, replay, rollouts

PAIRS = st.lists(
    st.tuples(*(st.lists(st.integers(0, top), min_size=1, max_size=7) for top in (2, 1))),
    min_size=1,
    max_size=4,
)
"""Sequences of three actions, each with a context of two tokens."""


def episodes_of(pairs):
    actions = pad_sequence([torch.tensor(a) + 1 for a, _ in pairs], batch_first=True)
    context = pad_sequence([torch.tensor(x) + 1 for _, x in pairs[::-1]], batch_first=True)
    return replace(
        replay(Recurrent(), 1, [[0]]),
        problems=context,
        problem=torch.arange(len(pairs)).flip(0),
        actions=(actions - 1).clamp(min=0),
        valid=actions > 0,
    )


@given(PAIRS)
def test_count_features_equal_their_definition(pairs):
    def plain(actions, tokens):
        a, x = (Counter([*zip(s), *itertools.pairwise(s)]) for s in (actions, tokens))
        grams = [
            (itertools.product(range(3), repeat=n), itertools.product(range(2), repeat=n)) for n in (1, 2)
        ]
        return [(a[g] == x[h] > 0) / 20 for both in grams for g, h in itertools.product(*both)]

    episodes = episodes_of(pairs)
    expected = torch.tensor([plain(*pair) for pair in pairs])
    torch.testing.assert_close(count_features(episodes, episodes.problems, 3, 2), expected)


@given(PAIRS)
def test_the_tied_reward_is_linear_in_the_count_features(pairs):
    episodes, reward = episodes_of(pairs), CountReward(lambda context: context, 3, 2)
    reward.orders.data = torch.tensor([0.3, -2])
    k = reward.pairs
    bigrams = 0.3 * torch.einsum("il,jm->ijlm", k, k) - 2 * torch.einsum("im,jl->ijlm", k, k)
    expected = count_features(episodes, episodes.problems, 3, 2) @ torch.cat([k.flatten(), bigrams.flatten()])
    torch.testing.assert_close(reward(episodes), expected)


def replays_of(mazes, policy):
    work = Rollouts(task=MazeTask(), policy=policy, problems=stack(mazes), batch_size=len(mazes), samples=0)
    return BufferedRollouts(work, SuccessBuffers([maze.paths for maze in mazes]))


def merl(policy, rate, reward, meta_rate, actions=4, form="posterior", warm_start=0, **settings):
    kind, objective = (MeRL, "mml") if form == "posterior" else (OriginalMeRL, "mapo")
    inner = MAPO(optimizer=Optimizer(policy, rate), objective=objective, **settings)
    return kind(
        inner=inner, reward=reward, actions=actions, meta_learning_rate=meta_rate, warm_start=warm_start
    )


def gold_on_top(mazes, top):
    """For each maze, the chance that a draw from its top solutions is gold."""
    return torch.tensor([(tuple(m.gold) in kept) / len(kept) for m, kept in zip(mazes, top, strict=True)])


def test_the_ideal_tied_reward_puts_gold_on_top_in_three_buffers_of_four(rng):
    mazes, reward = generate(600, "a", seed=0).mazes, CountReward(instructions, 4, 4)
    reward.load_state_dict({"pairs": torch.eye(4), "orders": torch.tensor([0.0, 1.0])})
    top = top_solutions(replays_of(mazes, PositionPolicy(4)), reward, rng)
    assert gold_on_top(mazes, top).min() > 0, "gold matches every count, so none beats it"
    assert gold_on_top(mazes, top).mean() == pytest.approx(0.77, abs=0.04)


@pytest.mark.parametrize("form", ["posterior", "original"])
def test_the_meta_gradient_equals_finite_differences_of_the_dev_objective(form, rng):
    """The optimiser is replaced by the plain scaled step that MeRL assumes, so the two agree exactly."""
    mazes, rate = generate(9, "a", seed=1).mazes, 0.5
    if form == "original":  # whose one draw from a dev buffer is then exact
        mazes[5:] = [replace(maze, paths=[maze.gold]) for maze in mazes[5:]]
    with seeded_globals(0):
        start, reward = PositionPolicy(4, width=4).double(), CountReward(instructions, 4, 4, 0.5).double()
        scales = [torch.rand_like(p) + 0.5 if form == "posterior" else 1 for p in start.parameters()]

    def update(reward):
        policy = copy.deepcopy(start)
        train, dev, meta_gradient = replays_of(mazes[:5], policy), replays_of(mazes[5:], policy), []
        learner = merl(policy, rate, reward, 1, form=form)

        def ascend(update):
            for parameter, scale in zip(policy.parameters(), scales, strict=True):
                parameter.data -= rate * scale * parameter.grad
            return {}

        learner.optimizer.step, learner.scales, learner._clip = ascend, lambda: scales, float
        learner.meta.step = lambda update: meta_gradient.extend(-p.grad for p in reward.parameters())
        learn(TrainAndDev(train, dev), learner, 1)
        episodes = dev.replay(torch.arange(4), rng)
        logp = policy.score(episodes).logprobs.sum(1) + (form == "posterior") * episodes.lengths * math.log(4)
        totals = [logp[episodes.problem == problem].logsumexp(0).item() for problem in range(4)]
        assert form == "posterior" or max(totals) < math.log(0.1)  # where MAPO ascends a tenth of log π_B
        return sum(totals) / 4 * (1 if form == "posterior" else 0.1), meta_gradient

    def nudged(index, by):
        other = copy.deepcopy(reward)
        flat = torch.nn.utils.parameters_to_vector(other.parameters()).detach()
        flat[index] += by
        torch.nn.utils.vector_to_parameters(flat, other.parameters())
        return update(other)[0]

    expected = torch.tensor(
        [(nudged(i, 1e-5) - nudged(i, -1e-5)) / 2e-5 for i in range(18)], dtype=torch.double
    )
    found = torch.cat([part.flatten() for part in update(reward)[1]])
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("top", [None, 3])
def test_the_original_form_descends_the_authors_loss_written_out_draw_by_draw(top, rng):
    with seeded_globals(0):
        policy, reward = PositionPolicy(4, width=4).double(), CountReward(instructions, 4, 4, 0.5).double()
    train, count = replays_of(generate(3, "a", seed=1).mazes, policy), top or 10
    episodes = train.replay(torch.arange(3), rng)
    scores, s, losses = policy.score(episodes), reward(episodes).detach(), []
    logp = scores.logprobs.sum(1)
    found, p = Candidates.of(episodes), logp.detach().exp()
    times = (10 * drawn(found, found.softmax(p.log()), 10, generator("cpu", 0, 0))).round().long()
    assert times.max() > 1, "a solution that is drawn twice counts twice in the softmax"
    for rows in ((episodes.problem == problem).nonzero()[:, 0] for problem in range(3)):
        draws = rows[p[rows].topk(top).indices] if top else rows.repeat_interleave(times[rows])
        weight = p[rows].sum().clamp(min=0.1) * (p[draws] / p[draws].sum() if top else 1 / 10)
        losses += [*-weight * s[draws].softmax(0) * logp[draws] - 2e-3 * scores.entropy[draws].sum(1)]
    expected = torch.autograd.grad(torch.stack(losses).mean(), [*policy.parameters()])

    learner = merl(policy, 0.1, reward, 0, form="original", entropy=2e-3 * count**2, buffer_top=top)
    learner.optimizer.step = lambda update: {}
    learn(TrainAndDev(train, train), learner, 1)
    torch.testing.assert_close([parameter.grad for parameter in policy.parameters()], [*expected])


def test_an_outlying_meta_gradient_is_brought_down_to_the_running_mean_and_any_to_a_half():
    reward = LinearReward(lambda episodes: episodes.lengths[:, None], 1)
    learner = merl(Recurrent(), 0.1, reward, 0.1)

    def clipped(norm):
        reward.weights.grad = torch.tensor([norm])
        assert learner._clip() == pytest.approx(norm)
        learner.meta.steps += 1
        return reward.weights.grad.item()

    assert [clipped(0.01) for _ in range(12)] == pytest.approx([0.01] * 12)
    assert clipped(0.4) == pytest.approx(0.01**0.9 * 0.4**0.1)
    assert [clipped(2.0) for _ in range(5)][-1] == pytest.approx(0.5)


def test_dev_problems_come_once_in_so_many_updates_after_the_warm_start(rng):
    known = BufferedRollouts(rollouts([4], samples=0), SuccessBuffers([climbs(4)]))
    collector = TrainAndDev(known, known, warm_start=2, every=3)
    assert [step for step in range(9) if collector.collect(step, rng)[1]] == [2, 5, 8]


def test_gold_dev_paths_teach_the_reward_to_put_gold_on_top(rng):
    mazes = generate(120, "a", seed=2).mazes
    with seeded_globals(0):
        policy, reward = PositionPolicy(4), CountReward(instructions, 4, 4, 0.5)
    train = replays_of(mazes[:80], policy)
    dev = replays_of([replace(maze, paths=[maze.gold]) for maze in mazes[80:]], policy)
    before = gold_on_top(mazes[:80], top_solutions(train, reward, rng)).mean()
    learn(TrainAndDev(train, dev), merl(policy, 0.02, reward, 0.1), 80)
    assert before < 0.3 < 0.5 < gold_on_top(mazes[:80], top_solutions(train, reward, rng)).mean()


def test_merl_leaves_its_reward_alone_during_a_warm_start_and_gathers_greedy_dev_successes():
    work, reward = rollouts([4, 5], samples=0), LinearReward(lambda episodes: episodes.lengths[:, None], 1)
    train = BufferedRollouts(work, SuccessBuffers([climbs(4), climbs(5)]))
    dev = BufferedRollouts(
        replace(work, problems=torch.tensor([3, 6])), SuccessBuffers([[], []]), add_greedy=True
    )
    learner, seen = (
        (TrainAndDev(train, dev, warm_start=2), merl(work.policy, 0.01, reward, 0.1, 3, warm_start=2)),
        [],
    )
    for update in range(3):
        learn(*learner, [update])
        seen.append((weights_of(reward) == [0], dev.buffers.empty_share))
    assert seen == [(True, 1), (True, 1), (False, 0)]
    assert {int(state["step"]) for state in learner[1].optimizer.adam.state.values()} == {1}


def test_the_top_solutions_are_all_that_tie_for_the_highest_reward(rng):
    reward = LinearReward(lambda episodes: episodes.lengths[:, None], 1)
    known = BufferedRollouts(rollouts([4, 2]), SuccessBuffers([climbs(4), []]))
    assert top_solutions(known, reward, rng) == known.buffers.solutions
    set_weights(reward, [0.5])
    assert top_solutions(known, reward, rng) == [[(0, 0, 0, 0)], []]


def test_the_inverse_model_finds_the_solution_that_the_context_describes():
    """Each buffer holds a short decoy, a long one, and what the context spells in other tokens."""
    meant = [*itertools.product(range(3), repeat=3)]
    buffers = SuccessBuffers([[(n % 2,), each, meant[n * n % 11][:2] * 2] for n, each in enumerate(meant)])
    with seeded_globals(0):
        model = InverseModel(3 - torch.tensor(meant), actions=3)
    learn(*fit_inverse(model, buffers, 0, CPU), 120)
    scores = InversePreference(model, buffers)(torch.arange(27), None).view(27, 3)
    assert (scores.argmax(1) == 1).float().mean() > 0.85
