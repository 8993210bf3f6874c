"""Every reader of users' files, each with a small clean sample and a result that can be compared."""

import json
from pathlib import Path

import torch

from playout.domains.custom import sequences
from playout.domains.custom.problems import read_like
from playout.domains.gym.config import GymConfig
from playout.domains.gym.recipe import _read_seeds
from playout.domains.maze.files import read_mazes
from playout.domains.mouselab.beliefs import beliefs_of
from playout.domains.mouselab.config import BeliefsConfig, EnvConfig
from playout.domains.mouselab.env import ROOT_PRIOR, Env, Prior, Tree
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.people import read_people, read_trials
from playout.domains.mouselab.policies import find_policy
from playout.domains.text.data.labels import read_labels
from playout.domains.text.data.prompts import read_prompts
from playout.io.settings import read_config
from playout.trainer.passfail import read_auxiliary

GRID = [[-1] * 5, [-1, 0, 0, 1, -1], [-1, 0, 0, 0, -1], [-1, 0, 0, 0, -1], [-1] * 5]
LONG_ID, TEXT = "9223372036854775807", 'café, "two"\nlines'
CHAT = [{"role": "user", "content": "café?"}]
ENV = Env(
    tree=Tree.from_branching([2]), priors=(ROOT_PRIOR, *[Prior((-1.5, 2), (0.5, 0.5))] * 2), costs=(1,) * 3
)


def _problems(path):
    like = {"x": torch.zeros(1), "flag": torch.zeros(1, dtype=torch.bool), "id": ["a"]}
    return {key: list(map(str, cells)) for key, cells in read_like(like, path).items()}


def _prompts(path):
    return [(x.text, {key: str(cell) for key, cell in x.columns.items()}) for x in read_prompts(path)]


def _people(path):
    people = read_people(ENV, path)
    return people.labels.rows(), people.truths.tolist(), people.clicks


def _trials(path):
    trials = read_trials(ENV, path)
    return trials.ids, trials.truths.tolist()


def _beliefs(path):
    return beliefs_of(ENV, BeliefsConfig(beliefs=path))[0].tolist()


def _env(path):
    return env_of(EnvConfig(env=str(path)))


TABLES = {
    "prompts": (_prompts, ["prompt", "id", "target"], [TEXT, "007", 1.5], [CHAT, LONG_ID, -2.25]),
    "ratings": (read_labels, ["text", "score"], [TEXT, 1.5], ["007", -2.25]),
    "choices": (
        read_labels,
        ["query", "sample0", "sample1", "best"],
        [TEXT, "a", "b", True],
        ["q", "c", "d", False],
    ),
    "pairs": (read_labels, ["prompt", "chosen", "rejected"], [CHAT, TEXT, "007"], [CHAT, "a", "b"]),
    "problems": (_problems, ["x", "flag", "id"], [1.5, True, "007"], [-2.25, False, LONG_ID]),
    "cases": (
        lambda path: sequences._read([{"text": "", "hard": False, "tags": []}], path),
        ["text", "hard", "tags"],
        [TEXT, True, ["é", "007"]],
        [LONG_ID, False, []],
    ),
    "mazes": (
        lambda path: read_mazes(path, 4),
        ["name", "grid", "instruction", "gold", "limit"],
        [TEXT, GRID, [2, 2], [1, 1], 8],
        ["007", GRID, [1], [1, 1], 5],
    ),
    "seeds": (lambda path: _read_seeds(path).tolist(), ["seed"], [int(LONG_ID)], [7]),
    "beliefs": (_beliefs, ["state", "note"], ["0 _ -1.5", TEXT], ["0 2 _", "b"]),
    "trials": (_trials, ["trial_id", "stateRewards"], [LONG_ID, [0, -1.5, 2]], ["007", [0, 2, 2]]),
    "people": (
        _people,
        ["pid", "trial_id", "state_rewards", "clicks", "score"],
        ["007", LONG_ID, [0, -1.5, 2], [2, 1], 1.5],
        ["é", "3", [0, 2, 2], [], -2.25],
    ),
}
"""The reader, the header and the rows."""

_STRUCTURE = {
    "initial": "é",
    "graph": {"é": {"up": [0, "1"], "down": [0, "2"]}, "1": {}, "2": {}},
    "layout": {"é": [0, 0], "1": [0, 1.5], "2": [0, -1]},
    "nodes": {"1": {"mean": 1, "sd": 2}, "2": {"values": [-1, 1], "probs": [0.25, 0.75]}},
    "costs": [0, 1, 2],
}
DOCUMENTS = {
    "prompts.txt": (read_prompts, 'café, "two"\n007\n'),
    "beliefs.txt": (_beliefs, "0 _ -1.5\n0 2 _ @1\n"),
    "env.json": (_env, '{"branching": [2, 1],\n"levels": [{"sd": 2}, {"values": [-4, 4]}]}\n'),
    "structure.json": (_env, json.dumps(_STRUCTURE, indent=1, ensure_ascii=False)),
    "weights.json": (lambda path: find_policy(str(path), EnvConfig()), '{"weights":\n[0.5, 1, 2, 1, 1]}\n'),
    "scorer.json": (read_auxiliary, '{"format": 1,\n"weights": [0.5, 1, -2.25]}\n'),
    "config.toml": (
        lambda path: read_config(path, GymConfig),
        'env-id = "é"\nsteps = 3\nlearning_rate = 0.1\n',
    ),
}
"""The reader and the text."""


def saved(name, content):
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
