"""Stores, pages and labellers for the tests of labelling."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import urllib3

from playout.domains.text.labelling.answers import Question
from playout.domains.text.labelling.desk import Desk
from playout.domains.text.labelling.server import Server
from playout.domains.text.labelling.store import Store

OUT = Path("labels.jsonl")


def questions(count, responses=(" good", " bad", " cat", " dog")):
    return [Question(f"prompt {number}", responses) for number in range(count)]


@contextmanager
def stocked(asked=(), goal=100, repeat=0.0, subject=None):
    with closing(Store(OUT, subject or {}, goal=goal, repeat=repeat)) as store:
        store.add(asked)
        yield store


def serving(store, host=None, port=None, **more):
    return closing(Server(Desk(store, **more), Path(".link"), host, port))


def rows(path=OUT):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def choose(store, name, response=" good"):
    """Answers the question that `name` has, and returns its ticket."""
    ticket = store.ticket(name)
    assert store.answer(ticket.id, name, "best", ticket.question.responses.index(response))
    return ticket


def fetch(url, method="GET", **more):
    with urllib3.PoolManager(retries=False, timeout=60) as pool:
        return pool.request(method, url, **more)


def post(url, action, name="Ana", **fields):
    reply = fetch(url + action, "POST", json={"name": name, **fields})
    assert reply.status == 200, reply.data
    return reply.json()
