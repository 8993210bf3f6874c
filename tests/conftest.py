import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from playout.cli.main import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing onnxruntime would send usage data
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report their use
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data():
    if "PLAYOUT_DATA" not in os.environ:
        pytest.skip("PLAYOUT_DATA is not set, so the public data sets are not available")
    return Path(os.environ["PLAYOUT_DATA"])


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, asserts its exit status, and returns its stdout and stderr."""

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
