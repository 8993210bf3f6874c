"""The second compile is of the same program as the first."""

import os
import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from playout.domains.inline.compiler.flags import parse, words
from playout.domains.inline.compiler.responses import expanded
from tests.domains.inline.helpers import call, fake_clang, text_of

PIECES = ["-DA=", " -DB=", " ", "\t", "\n", "\r\n", "\v", "'", '"', "\\", "n", "é", "#", "$", " @sub/inner "]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def jobs(*arguments):
    return re.sub(r".*unused.*\n", "", call("clang-22", "-###", *arguments).stderr)


@settings(max_examples=40)
@given(TEXTS, TEXTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example("""'-DMSG="one\\\\ntwo"'""", "", "utf-8")
@example("-I '' -DA @sub/inner", "@last -- a.c", "utf-16")
def test_response_files_are_read_as_clang_reads_them(outer, inner, encoding):
    Path("sub").mkdir(exist_ok=True)
    for name, text in {"a.c": "", "last": "-DHERE", "sub/last": "-DBESIDE"}.items():
        Path(name).write_text(text)
    Path("outer").write_text(f"-DZ={outer}", encoding, newline="")
    Path("sub/inner").write_text(inner.replace("@sub", "sub"), newline="")
    line = ["-c", "a.c", "@outer"]
    assert jobs(*expanded(line)) == jobs(*line)


def test_words_after_two_dashes_are_files():
    command = parse(["-Oz", "-c", "--", "a.c", "-O2"])
    assert (words(command.flags), [each.path for each in command.sources]) == (
        ["-Oz", "-c"],
        ["a.c", "./-O2"],
    )


@pytest.mark.parametrize(
    "ending", [["message.cc"], ["--", "message.cc"], ["message.cc", "-MJ", "entry.json"]]
)
def test_a_definition_in_a_response_file_keeps_its_meaning(launcher, sources, ending):
    code = sources[0].read_text() + 'int main(int n, char **) { printf("%s", MSG); part1(n); }'
    Path("message.cc").write_text(code)
    Path("message.rsp").write_text("""'-DMSG="one\\\\ntwo"'""")
    line, sizes = ["clang++-22", "-Oz", f"-I{sources[0].parent}", "@message.rsp", "-c", *ending], []
    for prefix in ([], [launcher]):
        assert call(*prefix, *line).stderr == ""
        call("clang++-22", "message.o")
        assert call("./a.out").stdout.startswith("one\ntwo")
        sizes.append(text_of("message.o"))
    assert sizes[1] < sizes[0]
    assert not Path("entry.json").exists() or "playout-" not in Path("entry.json").read_text()


@pytest.mark.parametrize("changed", ["a.cc", "log.h", "flags"])
def test_an_input_that_changes_between_the_compiles_leaves_the_first_object(launcher, sources, changed):
    Path("a.cc").write_text(sources[0].read_text())
    Path("log.h").write_text(sources[0].with_name("log.h").read_text())
    Path("flags").write_text("-Oz")
    call("clang-22", "-Oz", "-c", "a.cc", "-o", "plain.o")
    added = " -DMORE" if changed == "flags" else "int more;"
    editor = fake_clang(f'case "$all" in *channel*a.cc*) echo "{added}" >> {changed};; esac')
    done = call(launcher, editor, "@flags", "-c", "a.cc")
    assert "an input changed between the two compiles" in done.stderr
    assert Path("a.o").read_bytes() == Path("plain.o").read_bytes()


def test_arguments_that_clang_reads_otherwise_once_rewritten_leave_the_first_object(launcher, sources):
    particular = fake_clang('case "$all" in *-x\\ none*) exec clang-22 -DOTHER "$@";; esac')
    done = call(launcher, particular, "-Oz", "-c", "--", sources[0])
    call("clang-22", "-Oz", "-c", sources[0], "-o", "plain.o")
    assert "would not compile the same input" in done.stderr
    assert Path("part1.o").read_bytes() == Path("plain.o").read_bytes()


def test_a_response_file_that_cannot_be_read_twice_is_left_to_clang(launcher, sources):
    Path("loop").write_text("@loop")
    assert "recursive" in call(launcher, "clang-22", "@loop").stderr
    verbose = os.environ | {"PLAYOUT_VERBOSE": "1"}
    done = call(launcher, "clang-22", "@/dev/stdin", sources[0], input="-Oz -c", env=verbose)
    assert (done.returncode, Path("part1.o").exists(), "passing through" in done.stderr) == (0, True, True)
