"""What the page may ask and be told. It never learns which model wrote a response."""

import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

from playout.domains.text.data.chat import Text, plain
from playout.domains.text.labelling.answers import Verdict
from playout.domains.text.labelling.store import Store
from playout.domains.text.labelling.summary import summarize, win_rate

_TAKEN = (
    "That question had been answered in another tab, or was no longer needed. This answer was not counted."
)


def _name(text: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split())
    if not name or any(unicodedata.category(letter) == "Cc" for letter in name):
        raise ValueError("a name needs a letter, and no control character")
    return name


class Visit(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    name: Annotated[str, StringConstraints(max_length=60), AfterValidator(_name)]


class Undo(Visit):
    ticket: str


class Reply(Undo):
    verdict: Verdict
    place: int | None = None
    edit: str | None = None


@dataclass
class Desk:
    store: Store
    instructions: str = ""
    rivals: tuple[str, str] | None = None
    """In a blind comparison, the names of the models that wrote each first and second response."""
    last: bool = True
    """Whether nothing follows once the store has reached its goal."""
    pause: str = "The next question is being written."
    """What a labeller reads while there is none for them."""

    def visit(self, visit: Visit, note: str = "") -> dict[str, Any]:
        store = self.store
        ticket, (undo, own) = store.ticket(visit.name), store.latest(visit.name)
        counts = store.counts()
        question = ticket and {
            "ticket": ticket.id,
            "prompt": _turns(ticket.question.prompt),
            "responses": ticket.question.responses,
            "draft": ticket.draft,
        }
        others_have_them = counts.labellers and counts.labels + counts.labellers >= store.goal
        return {
            "name": visit.name,
            "instructions": self.instructions,
            "blind": self.rivals is not None,
            "question": question,
            "undo": undo,
            "labels": counts.labels,
            "own": own,
            "goal": store.goal,
            "done": self.last and counts.labels >= store.goal,
            "pause": "Other labellers have the last questions." if others_have_them else self.pause,
            "note": note,
        }

    def answer(self, reply: Reply) -> dict[str, Any]:
        counted = self.store.answer(reply.ticket, reply.name, reply.verdict, reply.place, reply.edit)
        return self.visit(reply, "" if counted else _TAKEN)

    def undo(self, undo: Undo) -> dict[str, Any]:
        self.store.undo(undo.ticket, undo.name)
        return self.visit(undo)

    def summary(self, visit: Visit) -> dict[str, Any]:
        """A win rate waits for the last label, since watching it move would tell the models apart."""
        answers, finished = self.store.answers(), self.store.counts().labels >= self.store.goal
        wins = win_rate(answers) if self.rivals and finished else None
        comparison = wins and {"rivals": self.rivals, **wins._asdict()}
        return summarize(answers).as_dict() | {"comparison": comparison}


def _turns(prompt: Text) -> list[dict[str, str | None]]:
    """Plain text is one turn with no role."""
    if isinstance(prompt, str):
        return [{"role": None, "text": prompt}]
    return [{"role": message["role"], "text": plain([message])} for message in prompt]
