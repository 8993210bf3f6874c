"""The manual's links lead somewhere, and its commands have the flags that it gives them."""

import re
import shlex

import pytest

from playout.cli.commands import COMMANDS
from playout.cli.parsing import parse
from tests.toys import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_page_is_linked_to():
    linked = {
        (page.parent / path).resolve()
        for page in PAGES
        for path in re.findall(r"\]\(([^)#]+)", page.read_text())
    }
    assert {*PAGES[1:]} <= linked


@each_page
def test_commands(page):
    blocks = "".join(re.findall(r"```sh[ a-z]*\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", "")
    for line in re.findall(r"(?:^|-m )playout (.*)", blocks, re.MULTILINE):
        words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
        name = next(name for name in COMMANDS if words[: len(name.split())] == name.split())
        if "--config" not in words and "$" not in line:  # those need an earlier command, or a shell
            parse(name, COMMANDS[name], words[len(name.split()) :])


def test_make_runs_every_benchmark():
    made = set(re.findall(r"\(BENCH\)/(\w+)\.py", (ROOT / "Makefile").read_text()))
    scripts = {path.stem for path in ROOT.glob("benchmarks/[a-z]*.py")}
    assert made == scripts - {"gpu", "mouselab_reference"}
