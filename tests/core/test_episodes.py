from dataclasses import replace

import torch

from playout import Greedy, rollout
from playout.core.episodes import best_attempts, join
from tests.toys import Climb, Recurrent, replay


def test_episodes_played_in_parts_join_into_those_played_together(rng):
    def play(heights):
        return rollout(Climb(), Recurrent(), heights, samples=2, choose=Greedy(), rng=rng)

    heights = torch.tensor([1, 2, 6, 4, 3])
    parts = [play(part) for part in heights.split(2)]
    assert len({part.valid.shape[1] for part in parts}) > 1
    torch.testing.assert_close(vars(join(parts, heights)), vars(play(heights)))


def test_a_part_with_no_legal_actions_of_its_own_allows_them_all():
    limited = replay(Recurrent(), 2, [[0, 0]])
    legal = join([replace(limited, legal=None), limited], torch.tensor([2, 2])).legal
    assert legal[0].all()
    assert legal[1].equal(limited.legal[0])


def test_the_best_attempt_is_the_first_with_the_highest_return():
    episodes = replay(Recurrent(), 4, [[0, 2], [1, 1], [1, 0, 0], [2, 0], [0, 2], [2, 0]])
    assert best_attempts(episodes, 3).actions[:, :2].tolist() == [[1, 1], [2, 0]]
