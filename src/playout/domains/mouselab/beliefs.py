"""Beliefs as text: a value or `_` for each node, root first, and perhaps `@NODE` for the last click."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from playout.domains.mouselab.config import BeliefsConfig
from playout.domains.mouselab.env import HIDDEN, Array, Env
from playout.domains.mouselab.env_files import name_of, number
from playout.errors import InputError, brief
from playout.io.tables import read_table, table_format
from playout.io.text import read_text


def beliefs_of(env: Env, config: BeliefsConfig) -> tuple[Array, pl.Series]:
    """The beliefs [B, n + 1] that a command is given, and their texts as the user spelled them."""
    path = config.beliefs
    if path is not None and config.belief is not None:
        raise InputError("belief and beliefs contradict each other; give one of them")
    if path is None and config.belief is None:
        return env.blank(), belief_texts(env, env.blank())
    lines: Iterable[tuple[str, str]]
    if path is None:
        lines = ((f"belief {brief(line)}", line) for line in (config.belief or "").splitlines())
    elif table_format(path):
        table = read_table(path, ["state", "belief", "s"])
        places = (f"{path}, {table.unit} {place}" for place in table.places)
        lines = zip(places, table.texts(table.find("state", "belief", "s")), strict=True)
    else:
        lines = ((f"{path}, line {n}", line) for n, line in enumerate(read_text(path).split("\n"), 1))
    beliefs, texts = [], []
    for where, line in lines:
        if not line.strip():
            continue
        texts.append(" ".join(line.split()))
        try:
            beliefs.append(parse_belief(env, line))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if not beliefs:
        raise InputError(f"{path or 'belief'} is empty; expected a value or _ for each of {env.stop} nodes")
    return np.array(beliefs, np.int16), pl.Series(texts)


def parse_belief(env: Env, text: str) -> list[int]:
    shown, at, last = text.partition("@")
    tree, words = env.tree, shown.split()
    outcomes = outcomes_of(env, [None if word == "_" else word for word in words], partial=True)
    for node, parent in enumerate(tree.parents[1:], 1):
        if env.forward_only and outcomes[node] != HIDDEN and outcomes[parent] == HIDDEN:
            raise InputError(
                f"node {tree.names[node]} is shown under the hidden node {tree.names[parent]}, "
                "which forward-only clicks cannot lead to"
            )
    if not at:
        if env.distance_cost and max(outcomes[1:]) != HIDDEN:
            raise InputError("with a distance cost, a belief should end in @NODE, the last click")
        return [*outcomes, 0]
    node = tree.by_name.get(name_of(last), -1)
    if node < 0 or outcomes[node] == HIDDEN:
        raise InputError(f"the last click should be a node that is shown, found {brief(last.strip())}")
    return [*outcomes, node if env.distance_cost else 0]


def outcomes_of(env: Env, values: Sequence[object], *, partial: bool = False) -> list[int]:
    """From a value for each node in the user's order. If `partial`, None stands for a hidden one."""
    if len(values) != env.stop:
        raise InputError(f"found {len(values)} values, but the tree of --env has {env.stop} nodes")
    outcomes = [HIDDEN] * env.stop
    for node, given in zip(env.tree.listed, values, strict=True):
        name, prior = env.tree.names[node], env.priors[node]
        if not node and given in (None, ""):
            outcomes[node] = 0
        elif given is not None or not partial:
            outcome = prior.outcome(value := number(given, f"node {name}"))
            if outcome is None:
                more = ", ..." * (len(prior.values) > 12)
                support = ", ".join(f"{own:.12g}" for own in prior.values[:12]) + more
                raise InputError(f"node {name} is {value:.12g}, outside its prior's support: {support}")
            outcomes[node] = outcome
    return outcomes


def belief_texts(env: Env, beliefs: Array) -> pl.Series:
    """[B], for beliefs [B, n + 1]."""
    words = [
        pl.Series([*(f"{value:.12g}" for value in env.priors[node].values), "_"]).gather(beliefs[:, node])
        for node in env.tree.listed
    ]
    if env.distance_cost:
        words.append(pl.Series([f"@{name}" for name in env.tree.names]).gather(beliefs[:, -1]))
    return pl.select(state=pl.concat_str(list(map(pl.lit, words)), separator=" ")).to_series()


def by_action(env: Env, beliefs: Array, texts: pl.Series, **columns: Array) -> pl.DataFrame:
    """A row for each legal action of each belief, as the user numbers them, from columns [B, n + 1]."""
    order = np.argsort(env.tree.numbers)
    rows, actions = np.nonzero(env.legal(beliefs)[:, order])
    picked = {name: column[rows, order[actions]] for name, column in columns.items()}
    return pl.DataFrame({"state": texts.gather(rows), "action": actions, **picked})
