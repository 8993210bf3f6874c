"""What a command is, and how its arguments become two checked dataclasses: its settings and its options."""

import argparse
import difflib
import json
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import tyro
from tyro.conf import DisallowNone, Suppress, arg

from playout.errors import InputError, printable
from playout.io.objects import is_address, names_object
from playout.io.settings import check_values, checked, each, read_config
from playout.parallel.ranks import ALONE, Ranks

ALIASES = {
    "samples_per_problem": ("--group-size", "--num-generations"),
    "response_length": ("--max-new-tokens",),
    "query_length": ("--max-prompt-length",),
    "learning_rate": ("--lr",),
    "clip": ("--clip-range",),
    "lam": ("--gae-lambda",),
    "entropy": ("--ent-coef",),
    "out": ("--output-dir",),
    "k": ("-k",),
}
"""The names that users of TRL, transformers and Stable-Baselines3 already type."""

_OUTPUTS = ("out", "picture", "tutor")
_NAMES_OR_PATHS = (
    "model",
    "reference",
    "tokenizer",
    "reward",
    "judge",
    "against",
    "labeller",
    "reward_model",
    "label_tokenizer",
    "policy",
    "models",
    "env",
    "priors",
)
_CODE = ("task", "simulator", "code", "tools", "environment", "chat_template")
_RISKS = {
    "scheduler": "could run code here",
    "server": "would be sent the prompts",
    "host": "may open the labelling page to other machines",
}
_NEVER_A_NAME = (".", "/", "~", "runs/")


@dataclass(frozen=True, kw_only=True)
class Options:
    config: Path | None = None
    """A TOML file of settings, named as the flags are. Flags override it."""
    json: bool = False
    """Print the result as one JSON object."""
    ranks: Suppress[Ranks] = ALONE
    """Those that share the command's work."""

    def show(self, fields: dict[str, Any], words: str) -> None:
        """Print a result in the form that was asked for."""
        print(json.dumps(fields) if self.json else printable(words))


class Command(NamedTuple):
    summary: str
    config: type
    options: type[Options]
    run: Callable[[Any, Any], None]
    """Takes the config and the options. It imports the heavy parts only when it is called."""
    shared: bool = False
    """Whether the ranks of a torchrun divide its work. If not, the first does it all."""

    def flags(self) -> type:
        """One dataclass with the fields of both, each under all its names."""
        both = make_dataclass("Both", [], bases=(self.options, self.config), frozen=True, kw_only=True)
        hints = get_type_hints(both, include_extras=True)
        marked = [
            (x.name, Annotated[hints[x.name], arg(aliases=ALIASES.get(x.name), help_behavior_hint=ending)], x)
            for x in fields(both)
            if (ending := _unless_none if x.default is None else None) or x.name in ALIASES
        ]
        return make_dataclass("Flags", marked, bases=(both,), frozen=True, kw_only=True)


def _unless_none(default: str) -> str:
    return "" if default == "None" else f"(default: {default})"


def parse(name: str, command: Command, arguments: list[str]) -> tuple[Any, Any]:
    """Return a checked `config` and `options`."""
    path, stored = read_ahead(command, arguments)
    flags = command.flags()
    required = {field.name: tyro.MISSING for field in fields(flags) if field.default is MISSING}
    passes_on: Any = hasattr(command.options, "passed_on")
    parsed: Any = tyro.cli(
        flags,
        args=arguments,
        prog=f"playout {name}",
        default=flags(**(required | stored)),
        config=[DisallowNone],
        return_unknown_args=passes_on,
    )
    if passes_on:
        parsed = replace(parsed[0], passed_on=parsed[1])
    if len(rewards := _ahead(arguments).reward or ()) > 1 and hasattr(parsed, "reward_weights"):
        parsed = replace(parsed, reward=tuple(rewards))  # tyro would add them to those of a config file
    # A config file may come with someone else's run, so the code that it names is not run on its word alone.
    for key, code in getattr(parsed, "_code", dict)().items():
        unnamed = [x for x in each(code) if x not in arguments and x in each(stored.get(key))]
        if unnamed and not parsed.trust_code:
            kind = "server or code" if any(map(is_address, unnamed)) else "Python code"
            raise InputError(
                f"{path} names the {kind} {' '.join(unnamed)}. "
                "If you trust it, name it too or add --trust-code."
            )
    for key, risk in _RISKS.items():
        used = getattr(parsed, key, None) if key in stored else None
        for address in [used] if isinstance(used, str) else used or ():
            if not any(address in argument for argument in arguments):
                raise InputError(
                    f"{path} names the {key} {address}, which {risk}. "
                    f"If you trust it, give it as --{key} too."
                )
    return checked(_part(parsed, command.config)), _part(parsed, command.options)


def _part(parsed: Any, kind: type) -> Any:
    return kind(**{field.name: getattr(parsed, field.name) for field in fields(kind)})


def read_ahead(command: Command, arguments: list[str]) -> tuple[Path | None, dict[str, Any]]:
    """The --config file and its settings, which are the defaults of the other flags."""
    found = _ahead(arguments)
    if found.learner and hasattr(command.config, "learner"):  # tyro would list choices, but give no reason
        check_values(command.config, {"learner": found.learner})
    return found.config, read_config(_existing(found.config), command.config) if found.config else {}


def _ahead(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, nargs="?")
    parser.add_argument("--learner", nargs="?")
    parser.add_argument("--reward", action="append", nargs="?")
    return parser.parse_known_args(arguments)[0]


def check_inputs(config: Any, options: Any) -> None:
    """Refuse a mistyped path now, since importing torch takes seconds."""
    for key, path in _inputs(vars(config) | vars(options)):
        if _existing(path).is_dir() and key == "run":  # a file may be a re-ranker
            from playout.io.folder import RunFolder

            RunFolder(path).read()


def _inputs(settings: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """The paths to be read. A string is one only if it cannot name a module, or a model on the hub."""
    for key, values in settings.items():
        parts = values if isinstance(values, tuple) else [values]
        if key in ("policy", "models"):  # a Mouselab model joins its parts with +, and some may be code
            parts = [part for x in parts for part in (x.split("+") if ":" in str(x) else [x])]
        for value in parts:
            if isinstance(value, Path) and key not in _OUTPUTS:
                yield key, value
            elif isinstance(value, str) and key in _NAMES_OR_PATHS + _CODE and not is_address(value):
                if names_object(value):
                    if (source := value.rpartition(":")[0]).endswith(".py"):
                        yield key, Path(source)
                elif value.startswith(_NEVER_A_NAME) or value.count("/") > 1 or value.endswith(".json"):
                    yield key, Path(value)


def _existing(path: Path) -> Path:
    try:
        path.stat()
    except FileNotFoundError:
        meant = Path()
        for part in path.parts:
            names = [] if (meant / part).exists() else [entry.name for entry in meant.glob("*")]
            meant /= next(iter(difflib.get_close_matches(part, names, n=1, cutoff=0.7)), part)
        hint = f"; did you mean {meant}?" if meant.exists() else ""
        raise InputError(f"{path}: no such file or folder{hint}") from None
    except OSError as error:
        raise InputError(f"{path}: {str(error.strerror).lower()}") from None
    return path
