"""The labels on disk: a SQLite database, and a JSON Lines file that is kept in step with it.

A labeller holds a *ticket* for the question in front of them, and a ticket takes one answer. So a
reload shows the same question, and an answer that arrives twice counts once.
"""

import errno
import json
import os
import random
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from playout.domains.text.labelling.answers import Answer, Question, Verdict
from playout.errors import InputError
from playout.io.files import check_format, make_folder, write_text
from playout.io.terminal import logger
from playout.io.version import FORMATS

log = logger(__name__)

PATIENCE = 120.0
"""Seconds for which an unanswered question is kept from other labellers."""
GAP = 10
"""Answers that a labeller gives before a question may come back to them."""

_APPLICATION = int.from_bytes(b"Plyo")
_SCHEMA = (
    "CREATE TABLE about (subject TEXT NOT NULL)",
    "CREATE TABLE questions (number INTEGER PRIMARY KEY, wanted INTEGER NOT NULL, question TEXT NOT NULL)",
    """CREATE TABLE tickets (
        ticket TEXT PRIMARY KEY, number INTEGER NOT NULL REFERENCES questions, labeller TEXT NOT NULL,
        by_model INTEGER NOT NULL, shown TEXT NOT NULL, asked REAL NOT NULL,
        turn INTEGER UNIQUE, verdict TEXT, choice INTEGER, edit TEXT, seconds REAL)""",
    "CREATE INDEX wanted ON questions (number) WHERE wanted > 0",
    "CREATE INDEX by_question ON tickets (number)",
    "CREATE INDEX by_labeller ON tickets (labeller, turn)",
    "CREATE INDEX by_verdict ON tickets (verdict, asked)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMATS['labels']}",
)
"""`wanted` is how many more answers a question is to get, and `turn` numbers the answers as they came."""

_LABELS = "SELECT count(*) FROM tickets WHERE verdict != 'skip'"
_UNANSWERED = """SELECT count(*) FROM questions q WHERE wanted > 0
    AND NOT EXISTS (SELECT 1 FROM tickets WHERE number = q.number AND turn NOTNULL)"""
_HELD = "SELECT count(*) FROM tickets WHERE verdict ISNULL AND asked > :since"
_NEXT = """SELECT number, question FROM questions q
    WHERE wanted > 0
    AND wanted > (SELECT count(*) FROM tickets WHERE number = q.number AND turn ISNULL AND asked > :since)
    AND NOT EXISTS (SELECT 1 FROM tickets WHERE number = q.number AND +labeller = :name AND turn >= coalesce(
        (SELECT turn FROM tickets WHERE labeller = :name ORDER BY turn DESC LIMIT 1 OFFSET :gap), 0))
    ORDER BY number LIMIT 1"""
"""The first question that wants more answers than it is out for, unless the labeller has just had it."""
_DEAL = "INSERT INTO tickets (ticket, number, labeller, by_model, shown, asked) VALUES (?, ?, ?, ?, ?, ?)"
_ANSWERS = """SELECT number, question, labeller, by_model, shown, verdict, choice, edit, seconds
    FROM tickets JOIN questions USING (number) WHERE turn >= ? ORDER BY turn"""


class Ticket(NamedTuple):
    id: str
    question: Question
    """With its responses in the order to show them in. Their places here are what an answer names."""
    draft: tuple[int, str] | None
    """The place and the text of an edit that was undone."""


class Counts(NamedTuple):
    labels: int
    unanswered: int
    """Questions that have had no answer yet."""
    questions: int
    labellers: int
    """Those who are looking at a question now."""


class Store:
    """One process has it at a time, and any of its threads may use it."""

    def __init__(self, out: Path, subject: Mapping[str, Any], *, goal: int, repeat: float = 0.0) -> None:
        """`subject` is what must stay the same for the labels in `out` to belong together."""
        self.out, self.path = out, database_of(out)
        self.goal, self.repeat = goal, repeat
        self._lock, self._in_step = threading.RLock(), False
        if not self.path.exists() and out.exists() and out.stat().st_size:
            raise InputError(f"{out} exists, but its database {self.path} does not. Choose another --out.")
        make_folder(out.parent, out)
        with _plain_errors(self.path):
            self._db = _connect(self.path)
        try:
            self._open(subject)
        except BaseException:
            self._db.close()
            raise

    def _open(self, subject: Mapping[str, Any]) -> None:
        db = self._db
        with _plain_errors(self.path):
            # This keeps other processes out, and the log then needs no shared memory, which NFS lacks.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            new = _is_new(db, self.path)
            began = subject if new else json.loads(self._one("SELECT subject FROM about"))
            if changed := [key for key in {**began, **subject} if began.get(key) != subject.get(key)]:
                was, now = (each.get(changed[0]) or "none" for each in (began, subject))
                raise InputError(
                    f"{self.out} was begun with {changed[0]} {was}, and this command has {now}. "
                    "Choose another --out."
                )
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
        if new:
            with self._transaction():
                for statement in _SCHEMA:
                    db.execute(statement)
                db.execute("INSERT INTO about VALUES (?)", [json.dumps(subject)])
        self._rewrite()

    def close(self) -> None:
        with self._lock, closing(self._db), suppress(sqlite3.Error):  # a log that stays is read next time
            self._db.execute("PRAGMA journal_mode = DELETE")

    def add(self, questions: Iterable[Question]) -> None:
        """All of them or none. An evenly spaced share, `repeat`, will be asked twice."""
        with self._transaction() as db:
            for number, question in enumerate(questions, self.counts().questions):
                twice = int((number + 1) * self.repeat) > int(number * self.repeat)
                fields = number, 1 + twice, json.dumps(question._asdict(), default=str)
                db.execute("INSERT INTO questions VALUES (?, ?, ?)", fields)

    def counts(self) -> Counts:
        last = "SELECT coalesce(max(number) + 1, 0) FROM questions"
        query = f"SELECT ({_LABELS}), ({_UNANSWERED}), ({last}), ({_HELD})"
        with self._lock, _plain_errors(self.path):
            return Counts(*self._db.execute(query, {"since": time.time() - PATIENCE}).fetchone())

    def answers(self) -> list[Answer]:
        """In the order that they were given, skips included."""
        with self._lock, _plain_errors(self.path):
            rows = self._db.execute(_ANSWERS, [0]).fetchall()
        return list(map(_answer, rows))

    def latest(self, labeller: str) -> tuple[str | None, int]:
        """The ticket that a labeller answered last, and how many labels they have given."""
        own = "FROM tickets WHERE labeller = :name AND turn NOTNULL"
        last, given = f"SELECT ticket {own} ORDER BY turn DESC LIMIT 1", f"SELECT count(*) {own}"
        with self._lock, _plain_errors(self.path):
            query = f"SELECT ({last}), ({given} AND verdict != 'skip')"
            return self._db.execute(query, {"name": labeller}).fetchone()

    def ticket(self, labeller: str, *, by_model: bool = False) -> Ticket | None:
        """The one that a labeller holds, or else a new one. None if there is nothing to ask them now."""
        with self._transaction() as db:
            now, left = time.time(), self.goal - self._one(_LABELS)
            if left <= 0:
                return None
            if held := self._held(labeller):
                return held
            terms = {"since": now - PATIENCE, "name": labeller, "gap": GAP - 1}
            if self._one(_HELD, terms) >= left or not (found := db.execute(_NEXT, terms).fetchone()):
                return None
            shown = list(range(len(_question(found[1]).responses)))
            if not by_model:  # which sees each response alone
                random.SystemRandom().shuffle(shown)
            db.execute(_DEAL, (secrets.token_hex(8), found[0], labeller, by_model, json.dumps(shown), now))
            return self._held(labeller)

    def answer(
        self, ticket: str, labeller: str, verdict: Verdict, place: int | None = None, edit: str | None = None
    ) -> bool:
        """Whether the ticket now has this answer, which is then on disk. Any earlier answer to it stands."""
        with self._lock:
            with self._transaction() as db:
                found = db.execute(
                    """SELECT number, question, shown, verdict, choice, edit FROM tickets
                    JOIN questions USING (number) WHERE ticket = ? AND labeller = ?""",
                    (ticket, labeller),
                ).fetchone()
                if found is None:
                    return False
                number, question, shown, *earlier = found
                given = [verdict, *_checked(verdict, place, edit, _question(question), json.loads(shown))]
                turn = self._one("SELECT coalesce(max(turn), 0) + 1 FROM tickets")
                if fresh := earlier[0] is None:
                    db.execute(
                        """UPDATE tickets SET turn = ?, verdict = ?, choice = ?, edit = ?, seconds = ? - asked
                        WHERE ticket = ?""",
                        (turn, *given, time.time(), ticket),
                    )
                    self._want(number, -_weight(verdict))
            self._append(turn)
            return fresh or earlier == given

    def undo(self, ticket: str, labeller: str) -> None:
        """Take an answer back, if it still stands. Its labeller holds the ticket again."""
        with self._lock:
            before = self._text()
            with self._transaction() as db:
                query = (
                    "SELECT number, verdict FROM tickets WHERE ticket = ? AND labeller = ? AND turn NOTNULL"
                )
                for number, verdict in db.execute(query, (ticket, labeller)).fetchall():
                    change = "UPDATE tickets SET turn = NULL, verdict = NULL, asked = ? WHERE ticket = ?"
                    db.execute(change, (time.time(), ticket))
                    self._want(number, _weight(verdict))
            self._rewrite(before)

    def _held(self, labeller: str) -> Ticket | None:
        """After an undo there are several, and the one that was dealt first comes first."""
        found = self._db.execute(
            """SELECT ticket, question, shown, choice, edit FROM tickets JOIN questions USING (number)
            WHERE labeller = ? AND turn ISNULL ORDER BY tickets.rowid LIMIT 1""",
            [labeller],
        ).fetchone()
        if found is None:
            return None
        question, shown, (choice, edit) = _question(found[1]), json.loads(found[2]), found[3:]
        question = question._replace(responses=tuple(question.responses[index] for index in shown))
        return Ticket(found[0], question, None if edit is None else (shown.index(choice), edit))

    def _want(self, number: int, more: int) -> None:
        self._db.execute("UPDATE questions SET wanted = wanted + ? WHERE number = ?", (more, number))

    def _one(self, query: str, terms: Any = ()) -> Any:
        return self._db.execute(query, terms).fetchone()[0]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _plain_errors(self.path), self._db as db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def _text(self, first_turn: int = 0) -> str:
        with _plain_errors(self.path):
            answers = map(_answer, self._db.execute(_ANSWERS, [first_turn]))
            return "".join(answer.line() for answer in answers if answer.verdict != "skip")

    def _append(self, first_turn: int) -> None:
        if not (self._in_step and self.out.exists()):  # as after a full disk
            self._rewrite()
            return
        self._in_step = False
        with self.out.open("ab") as file:
            file.write(self._text(first_turn).encode())
        self._in_step = True

    def _rewrite(self, expected: str | None = None) -> None:
        """If the file is not `expected`, or the start of that, someone has edited it, and it is set aside."""
        self._in_step, text = False, self._text()
        if self.out.exists() and not (expected or text).encode().startswith(self.out.read_bytes()):
            names = (self.out.with_suffix(f".edited-{n}.jsonl") for n in count(1))
            aside = self.out.rename(next(name for name in names if not name.exists()))
            log.warning(
                "%s differs from its database, so it is written again; it was moved to %s", self.out, aside
            )
        write_text(self.out, text)
        self._in_step = True


def database_of(out: Path) -> Path:
    return out.with_suffix(".sqlite")


def read_answers(out: Path) -> list[Answer]:
    """Those of a store that no process has open, or none if there is no such store."""
    if not (path := database_of(out)).exists():
        return []
    with _plain_errors(path), closing(_connect(path)) as db:
        return [] if _is_new(db, path) else list(map(_answer, db.execute(_ANSWERS, [0])))


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path.absolute(), timeout=0, isolation_level=None, check_same_thread=False)


def _is_new(db: sqlite3.Connection, path: Path) -> bool:
    """It refuses a database that is not empty, and that this release cannot read."""
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return True
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise InputError(f"{path} is another program's database. Choose another --out.")
    check_format("labels", db.execute("PRAGMA user_version").fetchone()[0], path)
    return False


def _question(text: str) -> Question:
    fields = json.loads(text)
    return Question(**fields | {"responses": tuple(fields["responses"])})


def _answer(fields: tuple[Any, ...]) -> Answer:
    number, question, labeller, by_model, shown, *given = fields
    return Answer(number, _question(question), labeller, bool(by_model), json.loads(shown), *given)


def _weight(verdict: Verdict) -> int:
    """A question that is skipped is not repeated."""
    return 2 if verdict == "skip" else 1


def _checked(
    verdict: Verdict, place: int | None, edit: str | None, question: Question, shown: list[int]
) -> tuple[int | None, str | None]:
    """The index of the response at `place`, and the edit as it is stored."""
    if (place is not None) != (verdict in ("best", "edited")) or (edit is not None) != (verdict == "edited"):
        raise InputError("a choice needs a place, an edit needs its text too, and other answers take neither")
    if place is None:
        return None, None
    if not 0 <= place < len(shown):
        raise InputError(f"the place should be from 0 to {len(shown) - 1}, found {place}")
    if edit is not None and not edit.strip():
        raise InputError("a demonstration cannot be blank")
    # A continuation is joined to its prompt as it stands, and whoever retypes one cannot see its space.
    if edit and question.responses[shown[place]].startswith(" ") and edit[0].isalnum():
        edit = f" {edit}"
    return shown[place], edit


@contextmanager
def _plain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise InputError(f"another process is writing {path}; wait for it or stop it") from None
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise InputError(f"{path} is damaged: {error}") from None
        if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
            raise InputError(f"cannot write to {path}: {error}") from None
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            number = errno.ENOSPC if name == "SQLITE_FULL" else errno.EIO
            raise OSError(number, os.strerror(number), str(path)) from None
        raise
