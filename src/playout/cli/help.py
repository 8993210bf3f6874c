"""`--help`: a command's flags in groups, each with the default that a run would really get."""

import inspect
from collections import defaultdict
from dataclasses import MISSING, field, fields, make_dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import docstring_parser
import tyro
from tyro.conf import DisallowNone, OmitArgPrefixes, UseAppendAction, arg

from playout.cli.completion import POSITIONAL, offered, parts
from playout.cli.parsing import Command, read_ahead
from playout.domains.mouselab.config import EnvConfig, PeopleConfig, PolicyConfig, SearchConfig
from playout.errors import printable
from playout.trainer.config import BufferConfig, ESConfig, LearnConfig, QConfig, RunConfig
from playout.trainer.defaults import defaults_of

_FIRST = """env problems nsamples reward learner steps batch_size samples_per_problem learning_rate beta
lora_rank chat out"""
_HARDWARE = "device dtype threads workers scheduler server overlap shard micro_batch max_batch_* max_memory"
_GROUPS: dict[str, tuple[type | None, str]] = {
    "environment": (EnvConfig, ""),
    "policy": (PolicyConfig, "fits"),
    "study": (PeopleConfig, "condition envs"),
    "parameter search": (SearchConfig, ""),
    "column": (None, "*_column *_columns"),
    "prompt and response": (None, "query_length response_length prefix suffix start_text end_text *_eos"),
    "labelling": (None, "*labels labeller candidates comparisons reward_model instructions responses repeat"),
    "page": (None, "host port"),
    "reward": (None, "reward_* judge_* truncate_* penalty"),
    "conversation and tool": (
        None,
        "tokenizer chat_template template_date tools tool_* environment max_turns",
    ),
    "learner": (
        LearnConfig,
        "batch_steps kl_* clip_* reference value_* whiten_* adam_* *_entropy max_grad_norm",
    ),
    "Q-learning": (QConfig, ""),
    "solution buffer": (BufferConfig, "search"),
    "evolution strategies": (ESConfig, ""),
    "validation and checkpoint": (None, "stop_at eval_every checkpoint_every select_by"),
    "speed and memory": (None, _HARDWARE),
    "general": (None, "seed config json code trust_* allow_pickle log_to"),
}
"""A flag goes by its name, or else by the part of the config that has it, or else with the command's own."""
_FEW = 12
_REPEATS = get_args(UseAppendAction[str])[1]


def print_help(name: str, command: Command, arguments: list[str]) -> None:
    """Print it and exit. The settings of a config file show as the defaults."""
    _, stored = read_ahead(command, arguments)
    hints, texts = offered(command), _docstrings(command.config) | _docstrings(command.options)
    every = [flag for flag in fields(command.flags()) if flag.name in hints]
    cases = default_cases(command.config, stored)
    first, own = _FIRST.split(), name.split()[0]
    groups: dict[str, list[Any]] = {title: [] for title in ("", own, *_GROUPS)}
    for flag in sorted(every, key=lambda x: first.index(x.name) if x.name in first else -1):
        key, text, ending = flag.name, texts.get(flag.name), None
        default = stored.get(key, flag.default)
        if default in (None, ()) and not any(x in (POSITIONAL, _REPEATS) for x in parts(hints[key])):
            text, ending = _explained(key, text, cases, getattr(command.config, "_rules", {}))
        if isinstance(default, str | Path):
            default = type(default)(printable(str(default)))
        hint: Any = Annotated[hints[key], arg(help=text, help_behavior_hint=ending)]
        leads = len(every) <= _FEW or key in first or flag.default is MISSING
        groups["" if leads else _group(key, command.config) or own].append(
            (key, hint, field(default=default))
        )
    boxes = [
        (f"box{n}", Annotated[make_dataclass("Box", box, kw_only=True), arg(name=title, help="")])
        for n, (title, box) in enumerate(groups.items())
        if title and box
    ]
    tyro.cli(
        make_dataclass("Help", groups[""] + boxes, kw_only=True),
        args=["--help"],
        prog=f"playout {name}",
        description=inspect.getdoc(command.options if "run" in hints else command.config),
        config=[DisallowNone, OmitArgPrefixes],
    )


def _docstrings(kind: type) -> dict[str, str]:
    found = [x for base in kind.__mro__[-2::-1] for x in docstring_parser.parse_from_object(base).params]
    return {x.arg_name: " ".join(x.description.split()) for x in found if x.description}


def _group(key: str, config: type) -> str | None:
    for title, (_, patterns) in _GROUPS.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return title
    for title, (part, _) in _GROUPS.items():
        if part and issubclass(config, part) and key in inspect.get_annotations(part):
            return title
    return None


Cases = dict[str, dict[str, dict[str, Any]]]
"""The defaults that a run gets: by the flag that changes them, or "" for none, and then by learner."""


def default_cases(kind: type, stored: dict[str, Any]) -> Cases:
    if not issubclass(kind, RunConfig):
        return {"": {}}
    config: Any = kind(**{x.name: None for x in fields(kind) if x.default is MISSING} | stored)  # type: ignore[arg-type]
    changes: dict[str, Any] = {"": {}}
    changes |= {f"--{key.replace('_', '-')} {x}": {key: x} for key, xs in kind._variants.items() for x in xs}
    names = [x for x in parts(get_type_hints(kind).get("learner")) if x in getattr(kind, "_learners", ())]
    learners: dict[str, Any] = {name: {"learner": name} for name in names} or {"": {}}
    return {
        flag: {name: defaults_of(replace(config, **change, **learner)) for name, learner in learners.items()}
        for flag, change in changes.items()
    }


def _explained(key: str, text: str | None, cases: Cases, rules: dict[str, str]) -> tuple[str | None, str]:
    """The words for a flag that is left unset, and their ending: what the tables give it, or its rule."""
    if text is None:  # its annotation has the words, with any rule
        return None, ""
    text, _, rule = text.partition(" By default")
    takers = [name for name, defaults in cases[""].items() if key in defaults]
    others = [name for name in cases[""] if name not in takers]
    if takers and others:
        word, names = ("Not", others) if 2 * len(others) < len(takers) else ("Only", takers)
        text += f" {word} for {', '.join(names)}."
    elif not takers and key in inspect.get_annotations(LearnConfig) | inspect.get_annotations(QConfig):
        return "No learner of this command uses it.", ""
    usual = {name: cases[""][name].get(key) for name in takers or cases[""]}
    said = rule.strip(",. ") or rules.get(key, "{}").format(_values(usual, len(usual)))
    clauses = defaultdict(list)
    for flag, case in cases.items():
        if other := {name: case[name].get(key) for name in usual if case[name].get(key) != usual[name]}:
            clauses[_values(other, len(usual))].append(flag)
    said += "".join(f"; with {' or '.join(flags)}: {values}" for values, flags in clauses.items())
    return text, "(optional)" if said in ("", "none") else f"(default: {said})"


def _values(values: dict[str, Any], takers: int) -> str:
    """As in "0.002 for ppo, 0.05 for es, otherwise 0.01"."""
    sharing = defaultdict(list)
    for learner, value in values.items():
        sharing[_typed(value)].append(learner)
    commonest = max(reversed(sharing), key=lambda x: len(sharing[x])) if len(values) == takers > 0 else None
    listed = [f"{value} for {'/'.join(names)}" for value, names in sharing.items() if value != commonest]
    return ", ".join([*listed, "otherwise " * bool(listed) + commonest] if commonest else listed)


def _typed(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_typed, value))
    if isinstance(value, str) and value.replace("-", "").isalpha():
        return value
    return "none" if value is None else repr(value)
