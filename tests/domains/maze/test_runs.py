"""The maze's commands, and every buffer learner as a run."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import playout
from playout.algorithms.merl import MeRL
from playout.domains.maze import MazeConfig, joint_features, load_mazes
from playout.domains.maze.files import read_mazes, write_mazes
from playout.domains.maze.generate import generate
from playout.trainer import loop
from tests.domains.maze.test_maze import GRID, SMALL
from tests.kinds import learned

FEW = ["--train-mazes", 12, "--dev-mazes", 4, "--test-mazes", 6]
WALLED_IN = replace(SMALL, name="shut", grid=[*GRID[:2], [-1] * 5, *GRID[3:]])


def stored(run, split="train"):
    return read_mazes(Path(run, "data", f"{split}.jsonl"), 9)


def test_generate_writes_what_a_run_with_the_same_recipe_trains_on(cli):
    recipe = [*FEW, "--size", 5, "--traps", 7, "--order", "forward", "--vocabulary", 9, 1, 4, 2, "--seed", 3]
    summary = json.loads(cli("maze", "generate", *recipe, "--max-paths", 3, "--json").out)
    assert summary.pop("unsolvable") > 0
    assert summary == {"out": "mazes", "train": 12, "dev": 4, "test": 6}
    cli("maze", "train", *recipe, "--max-paths", 3, "--steps", 1, "--out", "run")
    assert stored("run") == read_mazes(Path("mazes/train.jsonl"), 9)
    for maze in stored("run"):
        assert (len(maze.grid), maze.start, maze.limit) == (7, (2, 2), 12)
        assert sum(row[1:6].count(-1) for row in maze.grid[1:6]) == 7
        assert 1 <= len(maze.paths) <= 3
        assert maze.instruction == [(9, 1, 4, 2)[action] for action in maze.gold]
    assert "exists already" in cli("maze", "generate", status=2).err


def test_a_users_files_get_their_paths_searched_and_their_unsolvable_mazes_counted(cli):
    bare = [replace(maze, paths=None, gold=None) for maze in generate(40, "mine", seed=0).mazes]
    write_mazes(Path("train.jsonl"), [WALLED_IN, *bare])
    write_mazes(Path("dev.csv"), [bare[0], replace(SMALL, instruction=[1, 2] * 9), WALLED_IN, bare[-1]])
    flags = ["--train", "train.jsonl", "--train-mazes", 20, "--dev", "dev.csv", "--steps", 2]
    printed = cli("maze", "train", *flags, "--out", "run")
    assert "1 of 20 mazes are unsolvable, such as 'shut'" in printed.err
    assert "the result is on the --dev mazes" in printed.err
    assert [bool(maze.paths) for maze in stored("run")] == [False] + [True] * 19

    Path("train.jsonl").unlink()
    result = json.loads(cli("eval", "run", "--json").out)
    assert (result["empty_buffers"], result["unsolvable"], result["unseen"]) == (1 / 20, 1 / 4, 2 / 4)
    rewards = playout.load("run").sample(greedy=True)["reward"]
    assert result["unseen_success"] == rewards[[1, 3]].mean()
    assert "exact_match" not in result


def buffers(run):
    collector, _ = learned(run)
    return collector.get("train", collector)["buffers"]


def test_training_is_given_all_paths_or_gold_or_none_or_the_top_under_a_scorer(cli):
    Path("ideal.json").write_text(json.dumps({"weights": [*torch.eye(4).flatten().tolist(), 0, 1]}))
    options = {
        "all": [],
        "gold": ["--paths", "gold"],
        "none": ["--paths", "none"],
        "top": ["--scorer", "ideal.json"],
    }
    options |= {"merl": ["--learner", "merl", "--auxiliary", "features"], "again": ["--scorer", "merl"]}
    for name, flags in options.items():
        cli("maze", "train", *FEW, "--steps", 1, *flags, "--out", name)
    counts = {name: int(buffers(name)["counts"].sum()) for name in options}
    assert counts["none"] < counts["gold"] == 12 <= counts["top"] < 30 < counts["all"]
    assert counts["again"] < counts["merl"] == counts["all"]
    assert all(maze.gold in maze.paths for maze in stored("top"))
    assert [a for a in buffers("gold")["actions"][0].tolist() if a >= 0] == stored("gold")[0].gold


def test_borl_with_a_reward_of_zero_is_mml_and_in_the_original_form_mapo(cli):
    borl = ["borl", "--auxiliary", "features", "--trials", 1, "--trial-steps", 1, "--merl-form"]
    weights = []
    for flags in (["mml"], [*borl, "posterior"], ["mapo"], [*borl, "original"]):
        cli("maze", "train", *FEW, "--steps", 3, "--learner", *flags, "--out", flags[-1])
        weights.append(Path(flags[-1], "policy/weights.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2] == weights[3]


def test_after_a_warm_start_merl_goes_on_from_the_weights_that_validation_selected(monkeypatch):
    """Validation is made to prefer the weights after two updates to those after four."""
    seen, validate, update = [], loop._validate, MeRL.update

    def watched(self, *arguments):
        seen.append(torch.nn.utils.parameters_to_vector(self.parameters).tolist())
        return update(self, *arguments)

    monkeypatch.setattr(MeRL, "update", watched)
    monkeypatch.setattr(loop, "_validate", lambda stage, now: validate(stage, now) if now.step < 3 else {})
    sizes = {"train_mazes": 12, "dev_mazes": 20, "test_mazes": 2}
    playout.train(MazeConfig(learner="merl", warm_start=4, steps=5, eval_every=2, **sizes))
    assert seen[4] == seen[2] != seen[3]


def test_sampled_greedy_and_replayed_episodes_come_with_rewards_and_features(cli, rng):
    cli("maze", "train", *FEW, "--steps", 20, "--out", "run")
    run, mazes = playout.load("run"), load_mazes("run/data/test.jsonl")
    for greedy in (False, True):
        table = run.sample(features=True, greedy=greedy)
        forced = playout.Forced(
            torch.tensor([row + [-1] * (16 - len(row)) for row in table["actions"].to_list()])
        )
        replayed = playout.rollout(run.task, run.policy, mazes, choose=forced, rng=rng)
        assert joint_features(replayed).shape == (6, 272)
        assert {*table["features"].explode()} == {0, 0.05}
        torch.testing.assert_close(joint_features(replayed), torch.tensor(table["features"].to_list()))
        assert replayed.rewards[replayed.valid].tolist() == table["rewards"].explode().to_list()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train", "a.jsonl"], "train and dev go together"),
        (["--train", "a.jsonl", "--dev", "a.jsonl", "--size", 9], "size shapes generated mazes"),
        (["--train", "a.jsonl", "--dev", "a.jsonl", "--dev-mazes", 2], "has 1 mazes, fewer than the 2"),
        (["--train", "a.jsonl", "--dev", "a.jsonl", "--paths", "gold"], "train maze 'small' has none"),
        (["--traps", 35], "at most 34"),
        (["--traps", 34], "has a path; use fewer"),
        (["--vocabulary", 1, 2, 3, 5, "--tokens", 4], "at least the vocabulary's 5"),
        (["--learner", "rloo", "--paths", "gold"], "cannot use gold"),
        (["--learner", "rloo", "--add-greedy"], "rloo keeps none"),
        (["--dev-paths", "gold"], "dev_paths is a setting of merl"),
        (["--warm-start", 5], "warm_start is a setting of merl"),
        (["--paths", "none", "--samples-per-problem", 0], "given no solution"),
        ([*FEW, "--scorer", "a.jsonl"], "a.jsonl: expected a JSON object such as"),
        ([*FEW, "--scorer", "b.json"], "expected 18 or 272 weights, found 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_written(cli, flags, message, monkeypatch):
    monkeypatch.setattr("playout.domains.maze.generate.SPLITS", dict.fromkeys(["train", "dev", "test"], 3))
    monkeypatch.setattr("playout.domains.maze.generate._PATIENCE", 100)
    write_mazes(Path("a.jsonl"), [SMALL])
    Path("b.json").write_text('{"weights": [1]}')
    assert message in cli("maze", "train", *flags, status=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"learner": "raml", "network": "original", "buffer_draws": 2},
        {"learner": "mapox", "paths": "none", "explore": 3, "buffer_size": 2},
        {"learner": "merl", "network": "gru", "warm_start": 1},
        {"learner": "merl", "paths": "none", "explore": 3, "merl_form": "original", "warm_start": 2},
        {"learner": "borl", "network": "position", "trials": 3, "trial_steps": 2},
        {"learner": "inverse", "inverse_steps": 3, "samples_per_problem": 8, "buffer_size": 20},
    ],
    ids=lambda settings: settings["learner"],
)
def test_a_run_that_dies_after_every_checkpoint_of_every_phase_ends_as_an_unbroken_one(settings, monkeypatch):
    sizes = {"size": 4, "traps": 1, "train_mazes": 10, "dev_mazes": 4, "test_mazes": 2, "batch_size": 4}
    config = MazeConfig(**sizes, **settings, steps=4, eval_every=2, checkpoint_every=2)
    playout.train(config, "whole")
    save, deaths = loop.save_checkpoint, 0

    def save_and_die(folder, step, *rest):
        save(folder, step, *rest)
        if step:
            raise MemoryError

    monkeypatch.setattr(loop, "save_checkpoint", save_and_die)
    while not Path("run/run.json").exists() or "result" not in json.loads(Path("run/run.json").read_text()):
        with suppress(MemoryError):
            playout.resume("run") if deaths else playout.train(config, "run")
        deaths += 1
    assert deaths > 2
    for name in (file.relative_to("whole") for file in Path("whole").rglob("weights.safetensors")):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()
    torch.testing.assert_close(learned("run"), learned("whole"), rtol=0, atol=0)
