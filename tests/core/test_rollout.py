import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout import Forced, Greedy, InputError, Output, Sample, Step, rollout
from playout.errors import NonFiniteError
from tests.toys import Climb, Recurrent, Slippery, climbs, replay


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.integers(1, 3),
    st.floats(0.3, 3),
    st.integers(0, 99),
)
def test_a_batch_equals_its_episodes_played_one_at_a_time(heights, samples, temperature, seed):
    task, policy, rng = Climb(), Recurrent(), torch.Generator().manual_seed(seed)
    episodes = rollout(
        task, policy, torch.tensor(heights), samples=samples, choose=Sample(temperature), rng=rng
    )
    assert episodes.problem.tolist() == [p for p in range(len(heights)) for _ in range(samples)]
    for row, problem in enumerate(episodes.problem):
        height = torch.tensor([heights[problem]])
        step, memory, t = task.reset(height, rng), policy.begin(height), 0
        while step.terminated is None or not step.terminated:
            output, memory = policy.step(memory, step.obs)
            action = episodes.actions[row, t]
            logprob = (output.logits[0].masked_fill(~step.legal[0], -math.inf) / temperature).log_softmax(0)[
                action
            ]
            assert episodes.logprobs[row, t].item() == pytest.approx(logprob.item(), abs=1e-5)
            assert episodes.values[row, t].item() == pytest.approx(output.value.item(), abs=1e-5)
            assert torch.equal(episodes.obs["left"][row, t], step.obs["left"][0])
            step = task.step(step.state, action[None], rng)
            assert episodes.rewards[row, t] == step.reward
            t += 1
        assert episodes.lengths[row] == t
    for padded in (episodes.actions, episodes.logprobs, episodes.rewards, episodes.values):
        assert not padded[~episodes.valid].any()
    assert torch.allclose(policy.score(episodes).logprobs, episodes.logprobs, atol=1e-5)


def test_sequences_are_drawn_as_often_as_their_probabilities_say(rng):
    policy, sequences = Recurrent(), climbs(4)
    chances = replay(policy, 4, sequences).logprobs.sum(1).exp()
    assert chances.sum().item() == pytest.approx(1)
    drawn = rollout(Climb(), policy, torch.tensor([4]), samples=40_000, rng=rng)
    counts = Counter(
        tuple(a[:n]) for a, n in zip(drawn.actions.tolist(), drawn.lengths.tolist(), strict=True)
    )
    assert [counts[tuple(s)] / 40_000 for s in sequences] == pytest.approx(chances.tolist(), abs=0.008)


def test_finished_rows_leave_and_problems_are_encoded_once(rng):
    sizes = []

    class Counting(Recurrent):
        def begin(self, heights):
            sizes.append(len(heights))
            return super().begin(heights)

        def step(self, memory, obs):
            sizes.append(len(memory))
            return super().step(memory, obs)

    ones = Forced(torch.zeros(5, 3, dtype=torch.long))
    episodes = rollout(
        Climb(), Counting(), torch.tensor([1, 5, 3]), samples=torch.tensor([3, 0, 2]), choose=ones, rng=rng
    )
    assert sizes == [3, 5, 2, 2]
    assert episodes.problem.tolist() == [0, 0, 0, 2, 2]


class Ends:
    """A problem is (steps, terminated, truncated). It sees ten times the step count, in a reused buffer."""

    horizon = 4

    def reset(self, problems, rng):
        self.buffer = torch.zeros(len(problems))
        return Step((problems, 0), self.buffer)

    def step(self, state, action, rng):
        problems, t = state[0], state[1] + 1
        now = problems[:, 0] == t
        obs = self.buffer[: len(problems)].fill_(10 * t)
        return Step((problems, t), obs, None, obs, now & (problems[:, 1] == 1), now & (problems[:, 2] == 1))


class Echo:
    def __init__(self, values):
        self.values = values

    def begin(self, problems):
        return torch.arange(len(problems))

    def step(self, memory, obs):
        return Output(torch.zeros(len(obs), 2), obs + memory if self.values else None), memory


@pytest.mark.parametrize("values", [True, False])
def test_truncation_bootstraps_and_termination_does_not(rng, values):
    problems = torch.tensor([[2, 1, 0], [2, 0, 1], [2, 1, 1], [9, 0, 0], [4, 1, 0], [1, 0, 1]])
    episodes = rollout(Ends(), Echo(values), problems, rng=rng)
    assert episodes.lengths.tolist() == [2, 2, 2, 4, 4, 1]
    assert episodes.truncated.tolist() == [False, True, False, True, False, True]
    assert episodes.bootstrap.tolist() == ([0, 21, 0, 43, 0, 15] if values else [0] * 6)
    assert episodes.obs[3].tolist() == [0, 10, 20, 30]
    assert episodes.rewards[3].tolist() == [10, 20, 30, 40]


def test_a_reward_is_paid_on_the_last_real_step(rng):
    def paid(reward):
        ones = Forced(torch.zeros(2, 3, dtype=torch.long))
        return rollout(
            Climb(), Recurrent(), torch.tensor([1, 3]), choose=ones, reward=reward, rng=rng
        ).rewards

    plain = paid(None)
    assert (paid(lambda e: torch.tensor([5, 7])) - plain).round().tolist() == [[5, 0, 0], [0, 0, 7]]
    assert (paid(lambda e: torch.ones(2, 3)) - plain).round().tolist() == [[1, 0, 0], [1, 1, 1]]
    with pytest.raises(InputError, match=r"shape \[2\] or \[2, 3\], found \[2, 1\]"):
        paid(lambda e: torch.ones(2, 1))
    with pytest.raises(NonFiniteError, match=r"nan in episode 1, step 2, after the actions \[0, 0, 0\]"):
        paid(lambda e: torch.tensor([0, math.nan]))


def test_the_generator_decides_everything_and_the_global_one_is_left_alone():
    def play(seed):
        rng = torch.Generator().manual_seed(seed)
        return rollout(Slippery(), Recurrent(), torch.full((20,), 6), rng=rng).rewards

    before = torch.get_rng_state()
    assert torch.equal(play(1), play(1))
    assert not torch.equal(play(1), play(2))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("choose", [Sample(), Greedy()])
def test_a_step_with_no_distribution_names_its_cause(rng, choose):
    with pytest.raises(InputError, match="no action is legal in episode 1, step 0"):
        rollout(Climb(), Recurrent(), torch.tensor([2, 0]), choose=choose, rng=rng)
    broken = Recurrent()
    broken.head.bias.data[0] = math.nan
    with pytest.raises(NonFiniteError, match="logits are not finite in episode 0, step 0"):
        rollout(Climb(), broken, torch.tensor([2]), choose=choose, rng=rng)


def test_forced_actions_must_be_legal_and_last():
    with pytest.raises(InputError, match="episode 1, step 1: 2 is not legal"):
        replay(Recurrent(), 3, [[2], [0, 2]])
    with pytest.raises(InputError, match=r"episode 0, step 1: .* run out"):
        replay(Recurrent(), 3, [[0]])
