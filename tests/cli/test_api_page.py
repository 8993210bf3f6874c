"""The reference has every public name with its parameters, and nothing that is gone."""

import importlib
import inspect
import pkgutil
import re
from operator import attrgetter

import pytest

import playout.domains
from tests.toys import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
_, *PARTS = re.split(r"^## `(.*)`$", PAGE, flags=re.MULTILINE)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def test_every_public_module_has_a_section():
    packages = [x.name for x in pkgutil.iter_modules(playout.domains.__path__) if x.ispkg]
    assert {*SECTIONS} == {"playout", *(f"playout.domains.{name}" for name in packages)}


@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_has_its_modules_names_and_their_parameters(section):
    module = importlib.import_module(section)
    rows = re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", SECTIONS[section], re.MULTILINE)
    assert sorted(name for name, _ in rows if "." not in name) == sorted(module.__all__)
    for name, call in rows:
        thing = attrgetter(name)(module)
        if call:
            listed = re.findall(r"\w+", call)
            real = [x for x in inspect.signature(thing).parameters if x != "self" and not x.startswith("_")]
            assert listed == ([x for x in real if x in listed] if "..." in call else real), name


def test_the_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], found := {})
    assert len(found["episodes"]) == 5
    assert "over 20 episodes" in capsys.readouterr().out
