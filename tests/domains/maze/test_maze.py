import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import playout
from playout import Greedy, InputError, Sample, Scores, rollout
from playout.algorithms.mapo import MAPO
from playout.algorithms.optimizer import Optimizer
from playout.core.backend import seeded_globals
from playout.core.buffers import BufferedRollouts, SuccessBuffers
from playout.core.collectors import Rollouts
from playout.domains.maze.files import read_mazes, write_mazes
from playout.domains.maze.generate import generate, random_grid
from playout.domains.maze.maze import Maze, search_paths
from playout.domains.maze.pictures import draw
from playout.domains.maze.policy import NETWORKS, RelativePolicy
from playout.domains.maze.task import MazeTask, stack, taken_paths
from tests.toys import learn

GRID = [[-1] * 5, [-1, 0, 0, 0, -1], [-1, 0, -1, 0, -1], [-1, 0, 0, 1, -1], [-1] * 5]
SMALL = Maze("small", GRID, [3, 3, 2, 2], (1, 1), 8)


@pytest.fixture(scope="module")
def mazes():
    return generate(1000, "test", seed=0).mazes


def test_generated_mazes_have_the_published_statistics(mazes):
    rng = random.Random(0)
    solvable = [bool(search_paths(random_grid(rng, 7, 14), (3, 3), 15, 1, rng)) for _ in range(2000)]
    assert sum(solvable) / 2000 == pytest.approx(0.75, abs=0.045)  # 3 standard errors, theirs and ours
    assert sum(len(maze.instruction) for maze in mazes) / 1000 == pytest.approx(8.7, abs=0.3)
    assert sum(len(maze.paths) < 10 for maze in mazes) / 1000 == pytest.approx(0.05, abs=0.025)
    assert sum(len(maze.gold) == len(maze.paths[0]) for maze in mazes) / 1000 == pytest.approx(0.36, abs=0.05)
    for maze in mazes:
        assert (maze.start, maze.limit) == ((3, 3), 16)
        assert sum(row[1:7].count(-1) for row in maze.grid[1:7]) == 14
        assert [token - 1 for token in reversed(maze.instruction)] == maze.gold


def test_the_search_finds_the_shortest_of_all_walks():
    every, walks = [], [[]]
    for _ in range(8):
        walks = [[*w, a] for w in walks for a in range(4) if len(SMALL.walk([*w, a])) == len(w) + 2]
        every += [walk for walk in walks if SMALL.is_solved_by(walk)]
    assert sorted(search_paths(GRID, (1, 1), 8, 10_000, random.Random(0))) == sorted(every)
    ten = search_paths(GRID, (1, 1), 8, 10, random.Random(0))
    assert [len(path) for path in ten] == [len(path) for path in every[:10]]


def test_the_tensor_task_equals_the_plain_rules(mazes, rng):
    mixed = [*mazes[:50], SMALL, replace(SMALL, limit=2)]
    episodes = rollout(MazeTask(), RelativePolicy(4), stack(mixed), samples=300, rng=rng)
    assert episodes.returns.sum() > 10
    assert not episodes.truncated.any()
    for (maze, path), reward in zip(taken_paths(episodes), episodes.returns.tolist(), strict=True):
        assert len(maze.walk([*path, 0])) == len(path) + 1
        assert reward == maze.is_solved_by(path)


def test_the_network_equals_its_formula(rng):
    policy, instruction = RelativePolicy(4), [3, 1, 4]
    for parameter in policy.parameters():
        parameter.data.normal_(generator=rng)
    plan = policy.plan(torch.tensor([[*instruction, 0, 0], [1] * 5]), 4)[0]
    for t in range(4):
        logits = torch.stack(
            [policy.from_start[16 + i - t] + policy.from_end[16 + 2 - i - t] for i in range(3)]
        )
        assert torch.allclose(plan[t], logits.softmax(0) @ policy.meaning[instruction], atol=1e-6)


def test_the_original_network_starts_as_keras_would_start_it():
    with seeded_globals(0):
        policy = NETWORKS["original"](4)
    given, kept, *biases = policy.encoder._weights()
    fans = [
        (given[:, 1:], 4 + 48),
        (kept, 16 + 48),
        (policy.decoder.weight_ih, 16 + 48),
        (policy.key.weight, 32),
    ]
    limits = [(policy.embed.weight, 0.05), *((weight, (6 / fan) ** 0.5) for weight, fan in fans)]
    assert all(0.8 * limit < weight.abs().max() <= limit for weight, limit in limits)
    assert not any(bias.any() for bias in (*biases, policy.decoder.bias_ih, policy.head.bias))


@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_scores_as_it_acts_and_ignores_the_padding_of_other_instructions(network, mazes, rng):
    policy, batch = NETWORKS[network](4), stack([replace(SMALL, limit=30), *mazes[:4]])
    playout.check_policy(policy, MazeTask(), batch)
    torch.testing.assert_close(
        policy.plan(batch.instruction, 20)[0], policy.plan(batch.instruction[:1, :4], 20)[0]
    )
    episodes = rollout(MazeTask(), policy, batch, samples=3, choose=Sample(0.7), rng=rng)
    plan = policy.plan(batch.instruction, episodes.valid.shape[1])
    torch.testing.assert_close(
        policy.score(episodes)[:2], Scores.from_logits(plan[episodes.problem], episodes)[:2]
    )


def test_nothing_assumes_what_tokens_mean_or_which_way_they_run(mazes, rng):
    recoded = [replace(maze, instruction=[(3, 1, 4, 2)[action] for action in maze.gold]) for maze in mazes]
    with seeded_globals(0):
        work = Rollouts(
            task=MazeTask(),
            policy=RelativePolicy(4),
            problems=stack(recoded[:240]),
            batch_size=240,
            samples=0,
        )
    buffers = SuccessBuffers([maze.paths for maze in recoded[:240]])
    learner = BufferedRollouts(work, buffers), MAPO(optimizer=Optimizer(work.policy, 0.1), objective="mml")
    with torch.device("meta"):  # so that a tensor made without a device would fail
        learn(*learner, 100)
    assert (
        rollout(work.task, work.policy, stack(recoded[240:]), choose=Greedy(), rng=rng).returns.mean() > 0.95
    )


def test_the_demo_learns_and_its_run_reads_a_users_mazes(cli):
    printed = cli("demo", "--out", "run").out
    result = playout.load("run").evaluate()
    assert result.episodes == 1000
    assert result.metrics["success"] >= result.metrics["exact_match"] >= 0.95
    assert f"Held out: success {result.mean_return:.1%}" in printed
    assert printed.count("told ") == 4

    Path("mine.jsonl").write_text(json.dumps({"name": "\x1b[2J", "grid": GRID, "instruction": [3, 3, 2, 2]}))
    assert playout.load("run").sample(problems="mine.jsonl", greedy=True)["actions"].to_list() == [
        [1, 1, 2, 2]
    ]
    assert "exact_match" not in cli("eval", "run", "--problems", "mine.jsonl", "--json").out
    assert cli("sample", "run", "--problems", "mine.jsonl", "--greedy").out.startswith("\\x1b[2J: success")


def test_a_drawing_shows_the_walk_and_where_it_failed():
    assert draw(SMALL, [1, 2]).split("\n") == [
        *(
            "small: failure",
            "# # # # #",
            "# S ↓ · #",
            "# · X · #",
            "# · · G #",
            "# # # # #",
            "told 3322",
            "went →↓",
        )
    ]


def test_a_drawing_shows_the_instructed_path_beside_another():
    maze = replace(SMALL, gold=[2, 2, 1, 1])
    assert draw(maze, maze.gold) == draw(SMALL, maze.gold)
    assert draw(maze, [1, 1, 2, 2]).split("\n") == [
        "small: success by another path",
        "# # # # #   # # # # #",
        "# S → ↓ #   # S · · #",
        "# · # ↓ #   # ↓ # · #",
        "# · · G #   # → → G #",
        "# # # # #   # # # # #",
        "told 3322",
        "went →→↓↓   meant ↓↓→→",
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_mazes_read_back(mazes, name):
    write_mazes(Path(name), [SMALL, *mazes[:3]])
    assert read_mazes(Path(name), 4) == [SMALL, *mazes[:3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": [*GRID, [-1]]}, "the grid should be a rectangle"),
        ({"grid": [row[1:] for row in GRID]}, "the grid should include its border"),
        ({"grid": [[-1] * 3] * 3}, "no goal"),
        ({"grid": [[-1, "x"]]}, r"grid\[0\]\[1\]: Input should be a valid integer"),
        ({"instruction": [1, 5]}, "from 1 to 4, found 5"),
        ({"instruction": []}, "1 to 1000 tokens, found 0"),
        ({"instruction": None}, "instruction is missing"),
        ({"start": [2, 2]}, "should be a free cell"),
        ({"limit": 0}, "limit should be from 1"),
        ({"paths": [[1, 1, 2, 2], [1, 2]]}, r"the path \[1, 2\] does not end at the goal"),
        ({"gold": [7]}, "does not end at the goal"),
    ],
)
def test_a_malformed_maze_is_named(change, message):
    Path("a.jsonl").write_text(json.dumps(vars(SMALL)) + "\n" + json.dumps(vars(SMALL) | change))
    with pytest.raises(InputError, match=f"a.jsonl, line 2: maze 'small': .*{message}"):
        read_mazes(Path("a.jsonl"), 4)
