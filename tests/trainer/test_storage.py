import contextlib
from pathlib import Path

import pytest
import torch

from playout import InputError
from playout.io.version import FORMATS
from playout.trainer.storage import DamagedFileError, load_state, save_state

PATH = Path("state.safetensors")


def test_nested_state_comes_back_whole():
    tied = torch.arange(6.0).view(2, 3).T
    state = {
        "a": [tied, {"b": tied}],
        "half": torch.ones((), dtype=torch.bfloat16),
        "empty": torch.ones(0, 2),
    }
    plain = {"beta": 0.1 + 0.2, "none": None, "name": "x"}
    save_state(PATH, "checkpoint", state | plain)
    found = load_state(PATH, "checkpoint")
    torch.testing.assert_close({key: found.pop(key) for key in state}, state, rtol=0, atol=0)
    assert found == plain
    Path("other").touch()
    assert PATH.stat().st_mode == Path("other").stat().st_mode


def test_no_flipped_bit_or_lost_tail_changes_what_is_loaded():
    save_state(PATH, "checkpoint", {"w": torch.arange(4.0), "step": 10})
    whole = PATH.read_bytes()
    for place in range(len(whole)):
        PATH.write_bytes(whole[:place])
        with pytest.raises(DamagedFileError):
            load_state(PATH, "checkpoint")
        PATH.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with contextlib.suppress(InputError):  # it is damaged, or seems to be of a later version
            found = load_state(PATH, "checkpoint")
            assert (found["w"].tolist(), found["step"]) == ([0, 1, 2, 3], 10)


def test_a_newer_format_is_refused_and_not_taken_for_damage(monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(FORMATS, "policy", 2)
        save_state(PATH, "policy", {})
    with pytest.raises(InputError, match=r"policy format 2, .* Upgrade") as caught:
        load_state(PATH, "policy")
    assert not isinstance(caught.value, DamagedFileError)
