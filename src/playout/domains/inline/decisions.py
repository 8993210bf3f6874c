"""Tuned decisions, keyed by content: by what the inliner is asked about a module, not by its path.

So they hold for a copy of the project elsewhere, with or without debug information, and after
an edit that leaves the calls as they were. A module's file is named after its first question.
It has a byte for each decision: the answer, and seven bits of a hash of the question.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from playout.domains.inline.compiler.clang import Advisor, Answer, Question, columns
from playout.errors import InputError
from playout.io.files import read_manifest, write_manifest

MANIFEST = "decisions.json"
FOLDER = "decisions"
_HASHED = (
    "node_count",
    "edge_count",
    "cost_estimate",
    "callsite_height",
    "callee_users",
    "caller_users",
    "caller_basic_block_count",
)


def _hasher(names: Sequence[str]) -> Callable[[Question], bytes]:
    where = columns(names, _HASHED)
    return lambda question: hashlib.sha256(",".join(str(question[i]) for i in where).encode()).digest()


def record(names: Sequence[str], questions: Sequence[Question], answers: Iterable[bool]) -> tuple[str, bytes]:
    """The key of a compile that has some decisions, and its bytes."""
    hashes = list(map(_hasher(names), questions))
    steps = bytes(each[0] & 0xFE | answer for each, answer in zip(hashes, answers, strict=True))
    return hashes[0][:8].hex(), steps


@dataclass(frozen=True)
class Recorded:
    """The advisor that follows one of `records` while its questions are those asked, and then `fallback`."""

    records: Sequence[bytes]
    fallback: Advisor

    def __call__(self, names: Sequence[str]) -> Answer:
        return _Follower(names, lambda key: self.records, self.fallback)


class Tuned:
    """The advisor that looks a module up in the folder that `tune` wrote.

    Of modules that are asked the same, it follows the one with the key `source`, or else the first.
    """

    def __init__(self, path: Path, fallback: Advisor, source: str = "") -> None:
        self.path, self.fallback, self.source = path, fallback, source
        self.follower: _Follower | None = None
        self.linked = bool(read_manifest(path / MANIFEST, "decisions").get("linked"))
        """Whether the decisions were judged by a link, and not object by object."""

    def __call__(self, names: Sequence[str]) -> Answer:
        self.follower = _Follower(names, self.records, self.fallback)
        return self.follower

    def records(self, key: str) -> list[bytes]:
        found = [_read(path) for path in sorted((self.path / FOLDER).glob(f"{key}-*.json"))]
        return [steps for steps, source in sorted(found, key=lambda each: each[1] != self.source)]

    @property
    def followed(self) -> int:
        """How many answers of the latest compile were tuned ones."""
        return self.follower.followed if self.follower else 0


class _Follower:
    def __init__(
        self, names: Sequence[str], find: Callable[[str], Sequence[bytes]], fallback: Advisor
    ) -> None:
        self.names, self.find, self.fallback, self.hash = names, find, fallback, _hasher(names)
        self.records: Sequence[bytes] | None = None
        self.rest: Answer | None = None
        self.followed = 0

    def __call__(self, question: Question) -> bool:
        if self.records is None or self.records:
            found, at = self.hash(question), self.followed
            records = self.find(found[:8].hex()) if self.records is None else self.records
            self.records = [steps for steps in records if at < len(steps) and steps[at] >> 1 == found[0] >> 1]
        if not self.records:
            self.rest = self.rest or self.fallback(self.names)
            return self.rest(question)
        answer = self.records[0][at] & 1
        self.records = [steps for steps in self.records if steps[at] & 1 == answer]
        self.followed += 1
        return bool(answer)


def stored(tuned: Path, digest: str) -> dict[str, bytes]:
    """By key, the record of the module or the link that has this digest."""
    paths = sorted((tuned / FOLDER).glob(f"*-{digest}.json"))
    return {path.name.partition("-")[0]: _read(path)[0] for path in paths}


def store(tuned: Path, digest: str, recorded: tuple[str, bytes] | None, fields: dict[str, str]) -> None:
    """Make it the only record with this digest. A link's first question changes with earlier decisions."""
    earlier = stored(tuned, digest)
    if recorded and earlier.pop(recorded[0], None) != recorded[1]:
        path = tuned / FOLDER / f"{recorded[0]}-{digest}.json"
        write_manifest(path, "decisions", fields | {"steps": recorded[1].hex()})
    for key in earlier:
        (tuned / FOLDER / f"{key}-{digest}.json").unlink()


def _read(path: Path) -> tuple[bytes, str]:
    fields = read_manifest(path, "decisions")
    try:
        return bytes.fromhex(fields["steps"]), fields.get("source", "")
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged: expected steps in hexadecimal") from None
