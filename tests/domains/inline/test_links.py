"""A project's own link: through the launcher, tuned, and exported."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from examples.inline import write_project
from playout.domains import inline
from playout.domains.inline.compiler.clang import echo
from playout.domains.inline.compiler.objects import read_object
from playout.domains.inline.modules import Corpus
from playout.domains.inline.moves import moves
from playout.domains.inline.tuning.builder import Builder
from playout.domains.inline.units import Advised
from tests.domains.inline.helpers import STORED, call, fake_clang

pytestmark = pytest.mark.slow

LLD = "-fuse-ld=lld"
WASM = "--target=wasm32 -nostdlib -Wl,--entry=__main_argc_argv,--allow-undefined,--compress-relocations,-s"
BUILDS = {
    "GNU ld": "-ffunction-sections -Wl,--gc-sections -s",
    "full LTO": f"-flto {LLD} -Wl,-Map,shop.map",
    "ThinLTO": f"-flto=thin {LLD} -Wl,--thinlto-cache-dir=cache",
    "WebAssembly": WASM,
}
MAKEFILE = """
shop: main.o libshop.a
\t$(CXX) $(FLAGS) main.o -L. -lshop -o $@
libshop.a: part1.o part2.o
\tar rc $@ $^
%.o: %.cc
\t$(CXX) $(FLAGS) -MD -c $< -o $@
"""


@pytest.fixture(autouse=True)
def _project():
    write_project(Path("src"), parts=2)
    Path("src/Makefile").write_text(MAKEFILE)
    with Path("src/log.h").open("a") as header:  # clang keeps this, though two copies would be smaller
        header.write('inline void say(int x) { printf("%d", x); printf("%d %d", 0, 0); }')
    for part in Path("src").glob("part*.cc"):
        part.write_text(part.read_text().replace("banner(x);", "banner(x); say(x);"))


def make(flags, launcher="", folder="src", compiler="clang++-22", **settings):
    """Build from clean. Return the program, and what the build printed on stderr."""
    environment = os.environ | {
        f"PLAYOUT_{name}": str(Path(value).absolute()) for name, value in settings.items()
    }
    variables = [f"CXX={launcher} {compiler}", f"FLAGS=-Oz -w {flags}"]
    done = call("make", "-B", "-C", folder, *variables, env=environment | {"PLAYOUT_VERBOSE": "1"})
    assert done.returncode == 0, done.stderr
    return Path(folder, "shop").read_bytes(), done.stderr


def text(program):
    return read_object(program).size().text


@pytest.mark.parametrize("flags", BUILDS.values(), ids=list(BUILDS))
def test_what_tune_promises_is_what_the_launcher_and_its_export_build(cli, launcher, flags):
    plain, _ = make(flags)
    printed = call("src/shop").stdout if flags != WASM else None
    untuned, _ = make(flags, launcher, LOG="log")
    inline.corpus("log", out="corpus")
    corpus = Corpus.open(Path("corpus"))
    builder = Builder(corpus, corpus.program, 60)
    named = builder.named(builder.build([Advised(echo)] * 4)[1])
    assert named.size.text == text(plain)
    assert "_Z6banneri" in named.parts.keys() & {move.callee for move in moves(named, by_caller=False)}
    for leftover in Path("src").glob("*.[oa]"):
        leftover.unlink()
    [promise] = inline.tune("corpus", out="tuned", rounds=1).to_dicts()
    tuned, _ = make(flags, launcher, POLICY="tuned")
    assert promise["linked_text"] == text(tuned) < text(plain) == promise["default_linked_text"]
    assert text(tuned) <= text(untuned)
    assert flags == WASM or call("src/shop").stdout == printed != ""
    if "-Map" in flags:  # _fini comes after the code, so it moves with it
        listings = call("nm", "src/shop").stdout, Path("src/shop.map").read_text()
        found, mapped = (re.search(r"(?m)^[ 0]*(\w+) .* _fini$", each)[1] for each in listings)
        assert found == mapped

    cli("inline", "export", "tuned", "--out", "an export")
    shutil.copytree("src", "elsewhere")
    exported, said = make(flags, "'../an export/cc'", "elsewhere")
    assert exported == tuned
    assert ("changed" in said, "replayed" in said) == (False, True)


@pytest.fixture
def export(cli):
    inline.corpus(*Path("src").glob("*.cc"), out="corpus", clang="clang-22")
    inline.tune("corpus", out="tuned", rounds=0)
    cli("inline", "export", "tuned")
    return Path("inlining/cc").absolute()


def test_an_export_needs_no_python_and_compiles_plainly_what_has_changed(export):
    Path("bin").mkdir()
    for tool in "clang-22 clang-19 cat ln ls mkdir mktemp mv rm sha256sum tr".split():  # noqa: SIM905
        Path("bin", tool).symlink_to(shutil.which(tool))
    Path("tmp").mkdir()
    bare = {"PATH": Path("bin").absolute(), "HOME": Path.cwd(), "TMPDIR": Path("tmp").absolute()}

    def is_plain(*line):
        done = call(export, *line, "-c", "src/part1.cc", "-o", "ours.o", env=bare)
        own = call(*line, "-c", "src/part1.cc", "-o", "own.o")
        assert (done.returncode, done.stderr) == (own.returncode, own.stderr)
        return Path("ours.o").read_bytes() == Path("own.o").read_bytes()

    Path("flags").write_text("'-Oz'")
    assert not is_plain("clang-22", "@flags", "-Weverything", "-fno-color-diagnostics")
    assert is_plain("clang-22", "-Os")
    assert is_plain("clang-22", "-Oz", "-fno-exceptions")
    assert is_plain("clang-19", "-Oz")
    header, source = Path("src/log.h"), Path("src/part1.cc")
    many = "".join(f"banner({n});" for n in range(2000))
    for file, edit in ((header, f"\nvoid more() {{ {many} }}"), (source, "\n// a comment")):
        before = file.read_text()
        file.write_text(before + edit)
        assert is_plain("clang-22", "-Oz")
        file.write_text(before)
    assert not list(Path(".cache").rglob("printed*"))
    bare["HOME"] = "/dev/null"
    assert not is_plain("clang-22", "-Oz")
    assert not list(Path("tmp").iterdir())


def test_export_replaces_only_its_own_files_and_says_what_it_lacks(cli, export):
    Path("inlining/answers/0-0").touch()
    cli("inline", "export", "tuned")
    assert not Path("inlining/answers/0-0").exists()
    assert inline.export("tuned", out="again") == Path("again/cc")
    assert call("diff", "-r", "again", "inlining").returncode == 0
    Path("mine").mkdir()
    Path("mine/cc").write_text("mine")
    assert "not an export's" in cli("inline", "export", "tuned", "--out", "mine", status=2).err
    assert "expected a folder from" in cli("inline", "export", "src", status=2).err
    assert "--rounds 0" in cli("inline", "export", STORED / "0.1-inline-decisions", status=2).err
    Path("tuned/replays.json").write_text(
        '{"format": 1, "replays": [{"key": "../x", "questions": "0", "answers": "1"}]}'
    )
    assert "is damaged" in cli("inline", "export", "tuned", status=2).err


def test_lto_objects_are_plain_to_other_tools_and_a_link_is_never_larger(launcher):
    flags = f"-flto {LLD}"
    plain, _ = make(flags)
    worse = fake_clang(
        'case "$all" in *channel*.cc*) set -- "$@" -fstack-protector-all;; esac', "clang-worse"
    )
    kept, said = make(flags, launcher, compiler=f"{worse} --driver-mode=g++")
    assert (kept, "kept the plain link" in said) == (plain, True)
    call("clang++-22", "-Oz", *flags.split(), "main.o", "libshop.a", cwd="src")
    assert Path("src/a.out").read_bytes() == plain
    assert "the linker is not lld" in make("-flto", launcher)[1]


def test_the_summary_counts_each_file_once_and_gives_the_reasons(cli, launcher):
    make("", launcher, LOG="log")
    for line in (["clang-22", "-O2", "-c", "main.cc"], ["clang-22", "-E", "main.cc"]):
        call(launcher, *line, cwd="src", env=os.environ | {"PLAYOUT_LOG": "../log"})
    said = cli("inline", "summary", "log").out
    assert said.startswith("playout-cc acted on 2 of 3 files\n      2  made smaller, text ")
    assert "1  the level is -O2, not -Oz or -Os (main.cc)" in said
    assert "link of shop: there is no -flto" in said
    assert inline.summary("log")["result"].to_list().count("made smaller") == 2
    assert "is not a build's log" in cli("inline", "summary", "src/Makefile", status=2).err
    Path("log").write_text(Path("log").read_text()[:-9])
    assert "line 5 is damaged" in cli("inline", "summary", "log", status=2).err


def test_a_log_with_several_links_and_a_corpus_from_elsewhere(cli, launcher, monkeypatch):
    make("", launcher, LOG="log")
    monkeypatch.setenv("PLAYOUT_LOG", "../log")
    call(launcher, "clang++-22", "-shared", "part1.o", "-o", "part.so", cwd="src")
    assert "shop, part.so. Name one" in cli("inline", "corpus", "log", status=2).err
    made = json.loads(cli("inline", "corpus", "log", "--program", "part.so", "--json").out)
    assert [row["module"] for row in made["modules"]] == ["part1.cc"]
    cli("inline", "corpus", "log", "--program", "shop", "--out", "theirs")
    manifest = Path("theirs/corpus.json")
    manifest.write_text(manifest.read_text().replace('"-w"', '"-g"'))
    assert "add --trust-code" in cli("inline", "tune", "theirs", status=2).err
    assert "what a rebuild will give" in cli("inline", "tune", "theirs", "--rounds", 0, "--trust-code").out
    make("", launcher)
    for made in Path("src").glob("*.o"):
        made.unlink()
    assert (
        "keep the objects" in cli("inline", "corpus", "log", "--program", "shop", "--out", "no", status=2).err
    )


def test_compile_commands_with_lto_get_a_warning_that_the_link_is_unknown(cli):
    record = {"directory": "src", "file": "part1.cc", "command": "clang-22 -Oz -flto -c part1.cc"}
    Path("compile_commands.json").write_text(json.dumps([record]))
    assert "its link is not known" in cli("inline", "corpus", ".").err
