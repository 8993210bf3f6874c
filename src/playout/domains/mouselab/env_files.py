"""From settings to an environment: the named ones, and those in users' files."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env import ROOT_PRIOR, Env, Prior, Tree
from playout.errors import InputError, brief
from playout.io.files import check_format
from playout.io.json_text import read_json
from playout.io.limits import PRIOR_VALUES, TREE_DEPTH, TREE_NODES
from playout.io.terminal import logger

log = logger(__name__)

Fields = dict[str, Any]
Pricing = Callable[..., Env]
"""Gives the environment, with any of the COSTS as keywords in place of the settings'."""

_KEYS = ("branching", "graph", "initial", "layout", "levels", "nodes", "costs", "format")


def _normal(*sds: float) -> list[Fields]:
    priors = (Prior.normal(0, sd, 6) for sd in sds)
    return [{"values": list(prior.values), "probs": list(prior.probs)} for prior in priors]


def _uniform(*pairs: tuple[int, int]) -> list[Fields]:
    return [{"values": [-large, -small, small, large]} for small, large in pairs]


NAMED: dict[str, Fields] = {
    "constant_high": {"branching": [4, 1, 2], "levels": _normal(20, 20, 20)},
    "constant_low": {"branching": [4, 1, 2], "levels": _normal(1, 1, 1)},
    "increasing": {"branching": [4, 1, 2], "levels": _normal(2, 4, 20)},
    "decreasing": {"branching": [4, 1, 2], "levels": _normal(20, 10, 5)},
    "low_constant": {"branching": [3, 1, 2], "levels": _uniform((5, 10), (5, 10), (5, 10))},
    "high_increasing": {"branching": [3, 1, 2], "levels": _uniform((2, 4), (4, 8), (24, 48))},
    "high_decreasing": {"branching": [3, 1, 2], "levels": _uniform((24, 48), (4, 8), (2, 4))},
    "large_increasing": {"branching": [3, 1, 1, 2, 3], "levels": [{"sd": sd} for sd in (1, 2, 4, 8, 32)]},
}


def env_of(config: EnvConfig) -> Env:
    return pricing(config)()


def pricing(config: EnvConfig) -> Pricing:
    fields = _fields(config.env)
    tree = _tree(fields, config.env)
    source = config.priors or config.env
    priors = _priors(_fields(source) if config.priors else fields, tree, config.resolution, source)
    given = {node: number(x, where) for node, x, where in _by_node(fields, "costs", tree, config.env)}
    own = dict(zip(given, as_meant([*given.values()], f"the costs of {config.env}", config), strict=True))
    [usual] = as_meant([config.cost], "--cost", config)
    return partial(_priced, replace(config, cost=usual), tree, priors, own)


def as_meant(costs: Sequence[float], where: str, config: EnvConfig) -> list[float]:
    """The original code writes a cost as a negative reward, so signs count only if the user says so."""
    if config.signed_cost or (least := min(costs, default=0)) >= 0:
        return list(costs)
    said = "in %s, %g is read as %g. If a click is meant to pay, add --signed-cost."
    log.warning(said, where, least, -least)
    return [abs(cost) for cost in costs]


def _priced(
    config: EnvConfig, tree: Tree, priors: tuple[Prior, ...], own: dict[int, float], **costs: Any
) -> Env:
    config = replace(config, **costs)
    env = Env(
        tree=tree,
        priors=priors,
        costs=tuple(own.get(node, config.cost) + config.depth_cost * d for node, d in enumerate(tree.depths)),
        parent_surcharge=config.parent_surcharge,
        child_surcharge=config.child_surcharge,
        distance_cost=config.distance_cost,
        forward_only=config.forward_only,
        term_belief=config.term_belief,
        one_path=config.one_path,
    )
    least = min(env.costs[1:]) + min(env.parent_surcharge, 0) + min(env.child_surcharge, 0)
    if least < -1e-12 and not config.signed_cost:
        raise InputError(f"with these costs a click can cost {least:g}. If that is meant, add --signed-cost.")
    if env.distance_cost and tree.layout is None:
        raise InputError(f"distance_cost needs the layout of a structure file, and {config.env} has none")
    if env.one_path and env.term_belief:
        raise InputError("one_path says which true path is paid, so it needs --no-term-belief")
    return env


def is_named(name: str) -> bool:
    return name.replace("-", "_") in NAMED


def _fields(name: str) -> Fields:
    if is_named(name):
        return NAMED[name.replace("-", "_")]
    path = Path(name)
    if not path.exists():
        raise InputError(
            f"there is no environment {name!r}; expected a JSON file or one of {', '.join(NAMED)}"
        )
    fields = read_json(path)
    if not isinstance(fields, dict):
        raise InputError(f"{path}: expected a JSON object with a tree or priors, found {brief(fields)}")
    check_format("environment", fields.get("format", 1), path)
    if unknown := sorted(fields.keys() - _KEYS):
        log.warning("%s: ignoring %s; the known keys are %s", path, brief(unknown), ", ".join(_KEYS))
    return fields


def _tree(fields: Fields, source: str) -> Tree:
    if ("graph" in fields) == ("branching" in fields):
        raise InputError(f'{source}: expected either "branching" or "graph", found {brief(list(fields))}')
    tree = _from_graph(fields, source) if "graph" in fields else _from_branching(fields["branching"], source)
    if len(tree) < 2:
        raise InputError(f"{source}: the tree has no node to click")
    if "layout" not in fields:
        return tree
    places = {}
    for node, place, where in _by_node(fields, "layout", tree, source):
        if not isinstance(place, list) or len(place) != 2:
            raise InputError(f"{where} should be [x, y], found {brief(place)}")
        places[node] = number(place[0], where), number(place[1], where)
    if missing := [name for node, name in enumerate(tree.names) if node not in places]:
        raise InputError(f"{source}: layout has no place for node {missing[0]}")
    return replace(tree, layout=tuple(places[node] for node in range(len(tree))))


def _from_branching(branching: Any, source: str) -> Tree:
    if isinstance(branching, list):
        branching = [int(n) if type(n) is float and n.is_integer() else n for n in branching]
    if not isinstance(branching, list) or any(type(count) is not int or count < 1 for count in branching):
        raise InputError(f"{source}: branching should be whole numbers from 1 up, found {brief(branching)}")
    # Before the products, which could take long.
    _check_size(max(branching, default=0), len(branching), source)
    _check_size(sum(math.prod(branching[:d]) for d in range(len(branching) + 1)), 0, source)
    return Tree.from_branching(branching)


def _check_size(nodes: int, depth: int, source: str) -> None:
    if nodes > TREE_NODES or depth > TREE_DEPTH:
        raise InputError(f"{source}: a tree may have {TREE_NODES:,} nodes and {TREE_DEPTH} levels at most")


def _from_graph(fields: Fields, source: str) -> Tree:
    if not isinstance(fields["graph"], dict):
        raise InputError(f"{source}: graph should map each node to its edges, found {brief(fields['graph'])}")
    graph = {name_of(name): edges for name, edges in fields["graph"].items()}
    parents: dict[str, str | None] = {}
    rewarded = []

    def visit(name: str, parent: str | None, depth: int) -> None:
        if name in parents:
            other = "it is the root" if parents[name] is None else f"so does node {parents[name]}"
            raise InputError(
                f"{source}: the graph is not a tree: node {parent} leads to node {name}, and {other}"
            )
        if not isinstance(graph.get(name), dict):
            found = brief(graph[name]) if name in graph else "nothing"
            raise InputError(f"{source}: graph should map node {name} to its edges or to {{}}, found {found}")
        parents[name] = parent
        _check_size(len(parents), depth, source)
        for edge in graph[name].values():
            if not isinstance(edge, list) or len(edge) != 2:
                raise InputError(
                    f"{source}: node {name} has the edge {brief(edge)}; expected [reward, child]"
                )
            rewarded.extend([name] if edge[0] else [])
            visit(name_of(edge[1]), name, depth + 1)

    visit(name_of(fields.get("initial", 0)), None, 0)
    if apart := [name for name in graph if name not in parents]:
        raise InputError(f"{source}: the graph is not a tree: no path leads from the root to node {apart[0]}")
    if rewarded:
        log.warning(
            "%s: ignoring the rewards on edges, as from node %s; nodes hold them", source, rewarded[0]
        )
    places = {name: node for node, name in enumerate(parents)}
    return Tree(
        tuple(-1 if parent is None else places[parent] for parent in parents.values()), tuple(parents)
    )


def _by_node(fields: Fields, key: str, tree: Tree, source: str) -> Iterable[tuple[int, Any, str]]:
    """The entries of a map from nodes' names, or of a list with one for each node, and where they stand."""
    given = fields.get(key, {})
    if isinstance(given, list) and len(given) == len(tree):
        given = {tree.names[node]: entry for node, entry in zip(tree.listed, given, strict=True)}
    if not isinstance(given, dict):
        raise InputError(
            f"{source}: {key} should be an object by node, or a list of {len(tree)}; found {brief(given)}"
        )
    for name, entry in given.items():
        if name_of(name) not in tree.by_name:
            raise InputError(f"{source}: {key} names node {brief(name)}, which is not in the tree")
        if entry is not None:
            yield tree.by_name[name_of(name)], entry, f"{source}: {key} of node {name}"


def _priors(fields: Fields, tree: Tree, bins: int, source: str) -> tuple[Prior, ...]:
    levels, deepest = fields.get("levels"), max(tree.depths)
    if levels is None and "nodes" not in fields:
        raise InputError(f'{source} has no priors; add "levels" or "nodes" to it, or give --priors NAME|FILE')
    if levels is not None and (not isinstance(levels, list) or len(levels) != deepest):
        found = len(levels) if isinstance(levels, list) else brief(levels)
        raise InputError(f"{source}: levels should hold a prior for each of {deepest} depths, found {found}")
    by_depth = {d: _prior(level, bins, f"{source}: depth {d}") for d, level in enumerate(levels or [], 1)}
    own = {
        node: _prior(entry, bins, f"{source}: node {tree.names[node]}")
        for node, entry, _ in _by_node(fields, "nodes", tree, source)
        if node
    }
    priors = [ROOT_PRIOR]
    for node, depth in enumerate(tree.depths[1:], 1):
        if node not in own and not by_depth:
            raise InputError(f"{source}: node {tree.names[node]} has no prior")
        priors.append(own.get(node) or by_depth[depth])
    return tuple(priors)


def _prior(fields: Any, bins: int, where: str) -> Prior:
    keys = set(fields) if isinstance(fields, dict) else set()
    if keys in ({"sd"}, {"mean", "sd"}):
        mean, sd = number(fields.get("mean", 0), f"{where}: mean"), number(fields["sd"], f"{where}: sd")
        if sd <= 0:
            raise InputError(f"{where}: sd should be above 0, found {sd:g}")
        return Prior.normal(mean, sd, bins)
    lists = keys in ({"values"}, {"values", "probs"}) and all(isinstance(fields[key], list) for key in keys)
    if not lists or not 0 < len(fields["values"]) <= PRIOR_VALUES:
        raise InputError(
            f'{where}: expected a prior, as lists of up to {PRIOR_VALUES:,} "values" and their "probs", '
            f'or as "mean" and "sd"; found {brief(fields)}'
        )
    values = [number(value, f"{where}: a value") for value in fields["values"]]
    probs = [
        number(p, f"{where}: a probability") for p in fields.get("probs", [1 / len(values)] * len(values))
    ]
    if len(probs) != len(values):
        raise InputError(f"{where}: found {len(values)} values but {len(probs)} probabilities")
    if min(probs) < 0:
        raise InputError(f"{where}: probabilities should be 0 or more, found {min(probs):g}")
    if abs((total := math.fsum(probs)) - 1) > 1e-6:
        raise InputError(f"{where}: the probabilities sum to {total:.7g}; expected 1")
    merged: dict[float, float] = {}
    for value, prob in sorted(zip(values, probs, strict=True)):
        if prob:
            merged[value + 0.0] = merged.get(value, 0.0) + prob / total
    return Prior(tuple(merged), tuple(merged.values()))


def number(value: object, what: str) -> float:
    """A finite number, or text that spells one."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            found = float(value.replace("−", "-") if isinstance(value, str) else value)
        except (ValueError, OverflowError):
            found = math.nan
        if math.isfinite(found):
            return found
    raise InputError(f"{what} should be a number, found {brief(value)}")


def name_of(value: object) -> str:
    """An id as text, so that 3, "3" and 3.0 name one thing."""
    text = str(value).strip()
    whole = text.removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else text
