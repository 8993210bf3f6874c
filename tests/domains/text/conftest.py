from pathlib import Path

import pytest

import playout
from playout.domains.text import TextConfig
from playout.domains.text.engine import layers
from tests.tiny_text import PROMPTS, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its dropout is GPT-2's usual 0.1."""
    return save_model(tmp_path_factory.mktemp("gpt2"), chat=True)


@pytest.fixture
def tune(model):
    """Trains the tiny model briefly, by default to say good and not bad."""
    Path("prompts.txt").write_text("\n".join(PROMPTS))

    def run(out="run", **settings):
        usual = {"model": model, "prompts": Path("prompts.txt"), "reward": "tests.tiny_text:goodness"}
        usual |= {"response_length": 6, "steps": 2, "threads": 1}
        return playout.train(TextConfig(**usual | settings), out)

    return run


@pytest.fixture
def every_matrix_takes_the_fast_path(monkeypatch):
    monkeypatch.setattr(layers, "_SMALL", 0)
    monkeypatch.setattr(layers, "_TILE", 40)
    monkeypatch.setattr(layers, "_FEW", 4)
