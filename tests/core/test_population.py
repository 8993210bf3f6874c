import pytest
import torch

from playout import Greedy, get_vector, rollout
from playout.core.backend import seeded_globals
from playout.core.population import play_in_turn, play_population, play_together
from playout.domains.maze.config import GenerateConfig
from playout.domains.maze.generate import write_splits
from playout.domains.maze.policy import PositionPolicy, RelativePolicy
from playout.domains.maze.task import MazeTask, load_mazes
from playout.nn.mlp import MLPPolicy
from tests.toys import Climb, Recurrent


def mazes(folder):
    write_splits(GenerateConfig(train_mazes=6, dev_mazes=1, test_mazes=1), folder)
    return load_mazes(folder / "train.jsonl")


def population(policy, rng):
    own = get_vector(policy)
    return own + torch.randn(5, len(own), generator=rng)


def player(task):
    return lambda policy, problems: rollout(task, policy, problems, rng=torch.Generator(), choose=Greedy())


@pytest.mark.parametrize("network", [MLPPolicy, RelativePolicy, PositionPolicy])
def test_one_batch_plays_as_the_members_do_one_by_one(network, rng, tmp_path):
    with seeded_globals(0):
        policy = MLPPolicy(7, 3, 8) if network is MLPPolicy else network(4)
    task, problems = (Climb(), torch.arange(2, 7)) if network is MLPPolicy else (MazeTask(), mazes(tmp_path))
    vectors, own = population(policy, rng), get_vector(policy)
    fast, plain = (way(player(task), policy, vectors, problems) for way in (play_together, play_in_turn))
    for field in ("actions", "rewards", "valid", "problem"):
        assert getattr(fast, field).equal(getattr(plain, field))
    assert len(fast.lengths.unique()) > 1
    assert len(fast.actions.view(5, -1).unique(dim=0)) > 1
    assert get_vector(policy).equal(own)


def test_a_policy_that_vmap_cannot_map_plays_all_the_same(rng):
    class Branching(Recurrent):
        def begin(self, heights):
            return super().begin(heights) * (1 if self.head.bias[0].item() > 0 else -1)

    policy, heights = Branching(), torch.arange(2, 7)
    vectors = population(policy, rng)
    found, plain = (way(player(Climb()), policy, vectors, heights) for way in (play_population, play_in_turn))
    assert found.actions.equal(plain.actions)
