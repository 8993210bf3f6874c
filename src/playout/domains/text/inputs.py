"""Making a new run's inputs last: it copies what a Python program gave it, and names the rest for good."""

import datetime
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from playout.domains.text.config import ModelConfig
from playout.domains.text.data.chat import without_nulls
from playout.domains.text.models import Pretrained, quiet
from playout.errors import InputError
from playout.io.files import system_errors
from playout.io.objects import Given
from playout.io.text import read_text

C = TypeVar("C", bound=ModelConfig)


def pinned(config: C, data: Path) -> C:
    """With its models and the template's date fixed. Objects and a changed tokeniser go in `data`."""
    tokenizer = config.tokenizer
    if isinstance(tokenizer, Given):
        tokenizer = _saved(tokenizer, data / "tokenizer")
    model = lasting(config.model, data / "model", tokenizer)
    source = Pretrained(model, config.trust_remote_code, tokenizer and lasting(tokenizer))
    if config.chat_template:
        own = source.tokenizer()
        own.chat_template = _template(config.chat_template)
        source = replace(source, tokenizer_name=_saved(Given.of(own), data / "tokenizer"))
    try:
        day = datetime.date.fromisoformat(config.template_date or str(datetime.date.today()))
    except ValueError:
        raise InputError(
            f"template_date should be as in 2026-01-31, found {config.template_date!r}"
        ) from None
    changes: dict[str, Any] = {"model": model, "tokenizer": source.tokenizer_name, "template_date": str(day)}
    if reference := getattr(config, "reference", None):
        changes["reference"] = lasting(reference, data / "reference", source.tokenizer_name or model)
    return replace(config, **changes, chat=config.chat or bool(source.run and source.run.chat))


def lasting(name: str, folder: Path = Path(), tokenizer: str | None = None) -> str:
    """A name for a model that holds from any working folder. A loaded one is saved in `folder`."""
    if isinstance(name, Given) and isinstance(path := getattr(name.value, "path", None), Path):  # a `Run`
        name = str(path)
    if not isinstance(name, Given):
        return str(Path(name).resolve()) if Path(name).is_dir() else name
    saved = _saved(name, folder)
    if not (folder / "tokenizer_config.json").exists():
        if not (tokenizer := tokenizer or name.value.name_or_path):
            raise InputError(
                f"the {type(name.value).__name__} was loaded from nowhere; give its tokenizer too"
            )
        _saved(Given.of(Pretrained(tokenizer).tokenizer()), folder)
    return saved


def is_model(name: str) -> bool:
    """Whether it is anything but a function that was given."""
    return not isinstance(name, Given) or hasattr(name.value, "save_pretrained") or not callable(name.value)


def _saved(given: Given, folder: Path) -> str:
    if not hasattr(given.value, "save_pretrained"):
        found = type(given.value).__name__
        raise InputError(f"expected a name, or an object of transformers or peft; found {found}")
    with quiet(), system_errors(folder):
        given.value.save_pretrained(folder)
    return str(folder.resolve())


def _template(name: str) -> str:
    if name == "chatml":
        return files(__package__).joinpath("chatml.jinja").read_text("utf-8")
    return read_text(Path(name))


@contextmanager
def as_file(source: Path, column: str = "prompt") -> Iterator[Path]:
    """A list, frame or `datasets.Dataset` as JSON Lines. An item that is no row goes in `column`."""
    if not isinstance(given := source, Given):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{type(given.value).__name__}.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for row in _rows(given.value):
                print(
                    json.dumps(row if isinstance(row, Mapping) else {column: row}, default=_plain), file=file
                )
        try:
            yield path
        except InputError as error:
            said = str(error).replace(f"{path}, line", f"{path}, row")
            raise InputError(said.replace(str(path), f"the {path.stem}")) from None


def _rows(table: Any) -> Iterable[Any]:
    if hasattr(table, "to_dicts"):  # polars
        return map(without_nulls, table.to_dicts())
    if hasattr(table, "iloc") and hasattr(table, "columns"):  # pandas
        return table.astype(object).where(table.notna(), None).to_dict("records")
    if isinstance(table, Mapping) or not hasattr(table, "__len__"):
        hint = f", such as one of {[*table]}" if type(table).__name__ == "DatasetDict" else ""
        raise InputError(f"expected a path, a list, a frame or a Dataset{hint}; found {type(table).__name__}")
    return map(without_nulls, table) if hasattr(table, "features") else table


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
