"""A command's flags are the fields of two dataclasses: its settings, and what to do with the result."""

import argparse
import inspect
import json
from dataclasses import MISSING, dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any

import tyro

from playout.errors import InputError, printable
from playout.io.settings import check_values, checked, read_config
from playout.parallel.ranks import ALONE, Ranks


@dataclass(frozen=True, kw_only=True)
class Options:
    config: Path | None = None
    """A TOML file of settings, named as the flags are. Flags override it."""
    json: bool = False
    """Print the result as one JSON object."""
    ranks: tyro.conf.Suppress[Ranks] = ALONE
    """Those that share the command's work."""

    def show(self, fields: dict[str, Any], words: str) -> None:
        """Print a result in the form that was asked for."""
        print(json.dumps(fields) if self.json else printable(words))


def parse(program: str, config: type, options: type[Options], arguments: list[str]) -> tuple[Any, Any]:
    """Return a checked `config` and `options`."""
    flags = make_dataclass("Flags", [], bases=(options, config), frozen=True, kw_only=True)
    required = {field.name: tyro.MISSING for field in fields(flags) if field.default is MISSING}
    path, learner = _ahead(arguments)
    if learner and hasattr(config, "learner"):  # tyro would list the choices, but give no reason
        check_values(config, {"learner": learner})
    stored = read_config(path, config) if path else {}
    if {"-h", "--help"} & {*arguments}:  # which shows them as the defaults
        stored = {
            key: type(x)(printable(str(x))) if isinstance(x, str | Path) else x for key, x in stored.items()
        }
    description = inspect.getdoc(options if "run" in required else config)
    parsed = tyro.cli(
        flags,
        args=arguments,
        prog=program,
        default=flags(**(required | stored)),
        description=description,
        config=[tyro.conf.DisallowNone],
    )
    # A config file may come with someone else's run, so the code that it names is not run on its word alone.
    for key, name in getattr(parsed, "_code", dict)().items():
        if name == stored.get(key) and name not in arguments and not parsed.trust_code:
            raise InputError(
                f"{path} names the Python code {name}. If you trust it, name it too or add --trust-code."
            )
    address = stored.get("scheduler")
    if address and parsed.scheduler == address and not any(address in argument for argument in arguments):
        raise InputError(
            f"{path} names the scheduler {address}, which could run code here. If you trust it, "
            "give it as --scheduler too."
        )
    return checked(_part(parsed, config)), _part(parsed, options)


def _part(parsed: Any, kind: type) -> Any:
    return kind(**{field.name: getattr(parsed, field.name) for field in fields(kind)})


def _ahead(arguments: list[str]) -> tuple[Path | None, str | None]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, nargs="?")
    parser.add_argument("--learner", nargs="?")
    found = parser.parse_known_args(arguments)[0]
    return found.config, found.learner
