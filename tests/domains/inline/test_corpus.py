import json
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from playout import InputError
from playout.domains import inline
from playout.domains.inline.compiler.flags import back_end, target_of
from playout.domains.inline.config import CorpusConfig
from playout.domains.inline.extraction import _split
from playout.domains.inline.modules import Corpus, Module
from playout.domains.inline.units import Unit
from tests.domains.inline.helpers import STORED, call, fake_clang, text_of
from tests.forked import Forked, at_change


def database(records, encoding="utf-8"):
    Path("compile_commands.json").write_text(json.dumps(records), encoding=encoding)
    return "compile_commands.json"


def test_both_forms_of_entry_give_the_bitcode_of_the_builds_own_object(sources, tmp_path):
    shutil.copytree(sources[0].parent, "a b")
    flags = ["-fno-unwind-tables", "-fno-exceptions", "-ffunction-sections", '-DNAME="x y"']
    line = ["ccache", "g++", "-O2", "-g", "-flto", *flags, "-MD", "-MF", "x.d", "-o", "x.o", "-c"]
    records = [
        {"directory": str(tmp_path / "a b"), "file": "part1.cc", "command": shlex.join([*line, "part1.cc"])},
        {"directory": "a b", "file": "part2.cc", "arguments": [*line, "-Os", "part2.cc"]},
        {"directory": "a b", "file": "start.S", "arguments": ["cc", "-c", "start.S"]},
    ]
    table = inline.corpus(database(records, "utf-8-sig"), out="corpus", clang="clang-22")
    corpus = Corpus.open(Path("corpus"))
    assert table["project", "module"].rows() == [("a b", "part1.cc"), ("a b", "part2.cc")]
    assert not list(Path().rglob("x.*"))
    for module, level in zip(corpus.modules, ("-Oz", "-Os"), strict=True):
        call("clang++-22", level, *flags, "-c", module.name, "-o", "own.o", cwd="a b")
        assert (
            Unit(corpus.bitcode(module), back_end(module.flags), "22", 60).compile()[0]
            == Path("a b/own.o").read_bytes()
        )
        assert module.text == text_of("a b/own.o")


def test_c_stays_c_whatever_the_first_entrys_compiler():
    Path("a.c").write_text("int class;")
    Path("b.c").write_text("class B {} b;")
    pairs = (("clang++-22", "b.c"), ("clang-22", "a.c"))
    records = [{"directory": ".", "file": name, "arguments": [compiler, name]} for compiler, name in pairs]
    assert inline.corpus(database(records), out="corpus")["module"].to_list() == ["b.c", "a.c"]


def test_a_cross_compilers_name_gives_the_target_and_its_headers_without_being_run():
    Path("a.cc").write_text(
        '#include <cwidth>\nstatic_assert(sizeof(void*) == WIDTH, "");\nint f() { return 1; }'
    )
    files = {
        "bin/arm-none-eabi-g++": "#!/bin/sh\ntouch ran",
        "arm-none-eabi/include/c++/12.2/cwidth": "#include <width.h>",
        "arm-none-eabi/include/width.h": "#define WIDTH 4",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    command = "bin/arm-none-eabi-g++ -mthumb -mcpu=cortex-m4 --specs=nano.specs -Os -c a.cc"
    inline.corpus(database([{"directory": ".", "file": "a.cc", "command": command}]), out="corpus")
    [module] = Corpus.open(Path("corpus")).modules
    assert (module.code, Path("ran").exists()) == (4, False), "two Thumb instructions"


@pytest.mark.parametrize(
    ("compiler", "target"),
    [
        ("/opt/arm-none-eabi-gcc", "arm-none-eabi"),
        ("aarch64-linux-gnu-g++-12", "aarch64-linux-gnu"),
        ("riscv64-unknown-elf-cc", "riscv64-unknown-elf"),
        ("wasm32-wasi-clang++", "wasm32-wasi"),
        ("avr-gcc", "avr"),
        *((name, "") for name in ("gcc-12", "clang++-22", "musl-gcc", "c99-gcc", "playout-cc")),
    ],
)
def test_the_target_in_a_compilers_name(compiler, target):
    assert target_of(compiler) == target


def test_a_source_that_fails_or_hangs_is_named_and_the_others_go_on(cli, sources):
    Path("bad.c").write_text("int f( {")
    Path("slow.c").write_text("")
    clang = fake_clang('case "$all" in *slow.c*) sleep 600;; esac')
    printed = cli(
        "inline", "corpus", "bad.c", "slow.c", sources[0], "--clang", clang, "--timeout", 2, "--json"
    )
    assert [Path(row["module"]).name for row in json.loads(printed.out)["modules"]] == ["part1.cc"]
    assert "bad.c is left out: bad.c:1:8: error: expected" in printed.err
    assert "did not finish in 2 s" in printed.err
    assert "none of the 1 sources" in cli("inline", "corpus", "bad.c", "--out", "none", status=2).err
    assert not Path("none").exists()


def test_a_killed_corpus_keeps_its_finished_work(cli, corpus, sources):
    command = [
        "inline",
        "corpus",
        *sources,
        "--out",
        "again",
        "--clang",
        fake_clang(f'echo "$all" >> {Path.cwd()}/log'),
    ]
    Forked(*command, before=partial(at_change, 7, "kill", "again/modules")).wait(-signal.SIGKILL)
    finished = len(list(Path("again/unfinished").glob("*.json")))
    Path("log").unlink()
    cli(*command, "--workers", 2)
    assert 0 < Path("log").read_text().count("-disable-llvm-passes") == len(sources) - finished < len(sources)
    assert Corpus.open(Path("again")).modules == Corpus.open(corpus).modules


def test_a_corpus_from_elsewhere_runs_and_overwrites_nothing(cli, sources):
    inline.corpus(sources[0], out="theirs", clang="clang-22")
    program, fields = (
        fake_clang(f"touch {Path.cwd()}/ran", "x-ld"),
        json.loads(Path("theirs/corpus.json").read_text()),
    )
    Path("mine").write_text("kept")
    fields["modules"][0]["flags"] += [
        *(
            f"--target={Path.cwd()}/x",
            f"-fuse-ld={program}",
            f"--ld-path={program}",
            f"-fpass-plugin={program}",
        ),
        *(
            "-mllvm",
            f"-exec-on-ir-change={program}",
            "-ftime-trace=mine",
            f"-fproc-stat-report={Path.cwd()}/mine",
        ),
    ]
    Path("theirs/corpus.json").write_text(json.dumps(fields))
    assert "linked text" in cli("eval", STORED / "0.1-inline", "--problems", "theirs").out
    Path("theirs/corpus.json").write_text(json.dumps(fields | {"clang": program}))
    assert "is damaged" in cli("inline", "tune", "theirs", status=2).err
    assert (Path("mine").read_text(), Path("ran").exists()) == ("kept", False)
    Path("theirs/corpus.json").write_text(json.dumps(fields | {"format": 99}))
    assert "Upgrade Playout" in cli("inline", "train", "theirs", status=2).err


def test_corpora_merge_unless_their_clangs_differ(corpus, sources):
    inline.corpus(sources[0], out="one", project="other", clang="clang-22")
    merged = inline.corpus(corpus, "one", out="both", split="project")
    assert merged.n_unique(["project", "split"]) == merged["split"].n_unique() == 2
    inline.corpus(sources[0], out="old", clang="clang-19")
    with pytest.raises(InputError, match="old has bitcode from clang 19"):
        inline.corpus(corpus, "old", out="mixed")


@pytest.mark.parametrize(("projects", "counts"), [(1, (26, 6, 8)), (10, (24, 8, 8))])
def test_the_split_holds_out_modules_or_whole_projects(projects, counts):
    figures = {"flags": (), "text": 1, "code": 1, "decisions": 1}
    modules = [Module(project=str(n % projects), name=str(n), digest=str(n), **figures) for n in range(40)]
    split = _split(modules, CorpusConfig(sources=()))
    assert tuple(sum(each.split == name for each in split) for name in ("train", "dev", "test")) == counts
    assert projects == 1 or len({(each.project, each.split) for each in split}) == projects
    assert split != _split(modules, CorpusConfig(sources=(), seed=1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{", "is not valid JSON"),
        ("{}", "expected a list of compile commands, found {}"),
        ("[]", "has no command that compiles"),
        ("[" * 200, "nested"),
        ('[{"directory": ".", "file": "a.c", "command": "cc \\u0000"}]', "entry 1: expected text"),
        ('[{"directory": ".", "file": "a.c", "command": "cc \\ud800"}]', "entry 1: a command cannot hold"),
        ("[3]", "entry 1: expected an object, found 3"),
        ('[{"file": "a.c"}]', "entry 1: expected a path as directory, found None"),
        ('[{"directory": ".", "file": "a.c", "arguments": [1]}]', "entry 1: expected a command"),
        ('[{"directory": ".", "file": "a.c", "command": "cc \\"a.c"}]', "entry 1: No closing quotation"),
    ],
)
def test_a_bad_database_is_named_with_its_entry(cli, content, message):
    Path("compile_commands.json").write_text(content)
    assert message in cli("inline", "corpus", ".", status=2).err
    assert not Path("corpus").exists()


def test_a_source_that_its_command_does_not_compile_is_named(cli):
    link = {"directory": ".", "file": "a.o", "command": "cc a.o"}
    said = cli("inline", "corpus", database([link, link | {"file": "b.c"}]), status=2).err
    assert "b.c: its command does not compile it" in said
    assert "a.o" not in said


def test_other_bad_input(cli, corpus, sources, monkeypatch):
    header = sources[0].with_name("log.h")
    assert "no such file" in cli("inline", "corpus", "gone.c", status=2).err
    assert "expected a C or C++ source" in cli("inline", "corpus", header, status=2).err
    assert "CMAKE_EXPORT_COMPILE_COMMANDS" in cli("inline", "corpus", header.parent, status=2).err
    assert "nothing to compile" in cli("inline", "corpus", *sources, "--exclude", "*.cc", status=2).err
    assert "already holds a corpus" in cli("inline", "corpus", sources[0], "--out", corpus, status=2).err
    assert "not an empty folder" in cli("inline", "corpus", sources[0], "--out", header.parent, status=2).err
    assert "is not a corpus" in cli("inline", "train", header.parent, status=2).err
    monkeypatch.setenv("PLAYOUT_CLANG", "clang-19")
    for command in ("train", "tune"):
        assert "the bitcode is from clang 22" in cli("inline", command, corpus, status=2).err
    monkeypatch.setenv("PLAYOUT_CLANG", "")
    monkeypatch.setenv("PATH", "")
    assert "there is no clang on PATH" in cli("inline", "corpus", sources[0], status=2).err
    assert not list(Path().iterdir())
