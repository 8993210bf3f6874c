"""Tuned decisions as a shell script and its answers, which a build can use with no Python."""

import re
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from playout.domains.inline.decisions import MANIFEST
from playout.errors import InputError
from playout.io.files import atomic, make_folder, read_manifest, write_manifest

REPLAYS = "replays.json"
_SCRIPT = Path(__file__).with_name("cc.sh")
_DIGITS = 32


class Replay(NamedTuple):
    key: str
    questions: str
    """A hash of all that clang sends, when it is given the `answers`."""
    answers: str
    """A 0 or a 1 for each."""


def replay_of(key: str, digest: str, answers: Iterable[bool]) -> Replay:
    return Replay(key, digest[:_DIGITS], "".join("01"[bool(answer)] for answer in answers))


def save_replays(tuned: Path, replays: Iterable[Replay]) -> None:
    rows = [each._asdict() for each in replays if each.key and each.answers]
    write_manifest(tuned / REPLAYS, "replays", {"replays": rows})


def export(tuned: Path, out: Path) -> int:
    """Write `out`/cc and `out`/answers, over an earlier export's. Return how many commands they serve."""
    replays = _load(tuned)
    script, folder = out / "cc", out / "answers"
    ours = script.is_file() and b"playout inline export" in script.read_bytes()
    if not ours and (script.exists() or folder.exists()):
        raise InputError(f"{out} has a cc or an answers that is not an export's. Choose another --out.")
    make_folder(out, out)
    with atomic(script) as scratch:
        shutil.copyfile(_SCRIPT, scratch)
        scratch.chmod(0o755)
    files = {folder / f"{each.key}-{each.questions}": each.answers for each in replays}
    for path, answers in files.items():
        with atomic(path) as scratch:
            scratch.write_bytes(struct.pack(f"<{len(answers)}q", *map(int, answers)))
    for path in set(folder.glob("*-*")) - files.keys():
        path.unlink()
    return len(files)


def _load(tuned: Path) -> list[Replay]:
    if not (tuned / MANIFEST).is_file():
        raise InputError(f"{tuned} has no {MANIFEST}; expected a folder from: playout inline tune")
    if not (path := tuned / REPLAYS).is_file():
        raise InputError(f"{tuned} has no {REPLAYS}. To write it, run the same tune again with --rounds 0.")
    try:
        replays = [Replay(**row) for row in read_manifest(path, "replays")["replays"]]
        if not all(re.fullmatch("[0-9a-f]+ [0-9a-f]+ [01]+", " ".join(each)) for each in replays):
            raise TypeError
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: expected a list of keys, questions and answers") from None
    if not replays:
        raise InputError(
            f"{tuned} has nothing to export. Either tuning gained nothing, or its corpus is from a Playout "
            "that kept no hash of the sources; then make the corpus again, and tune with the same --out."
        )
    return replays
