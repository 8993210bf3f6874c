import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playout import InputError
from playout.domains.inline.compiler import clang as channel
from playout.domains.inline.compiler import process
from playout.domains.inline.compiler.calls import ask_by_name, in_turn
from playout.domains.inline.compiler.clang import (
    BLOCKS,
    DEFAULT,
    describe_channel,
    echo,
    find_clang,
    probe,
    replay,
)
from playout.domains.inline.compiler.elf import Elf
from playout.domains.inline.compiler.flags import back_end, is_clang, parse, words
from playout.domains.inline.compiler.objects import joined, members, read_object
from playout.domains.inline.compiler.process import CompileError, run
from tests.domains.inline.helpers import alive, call, fake_clang, pid_in, text_of, wait_until

BOTH = pytest.mark.parametrize("compiler", ["clang-22", "clang-19"])


@BOTH
@pytest.mark.parametrize("level", ["-Oz", "-Os"])
def test_echoing_clang_gives_its_own_object_and_other_answers_do_not(compiler, level, sources):
    clang, arguments = probe(compiler), [level, "-c", str(sources[0]), "-o"]
    run([compiler, *arguments, "plain.o"], 60)
    answers = clang.advise([*arguments, "echo.o"], echo, 60).answers
    clang.advise([*arguments, "never.o"], replay([]), 60)
    assert True in answers
    assert Path("echo.o").read_bytes() == Path("plain.o").read_bytes() != Path("never.o").read_bytes()


def test_asking_by_name_names_every_call_and_changes_neither_features_nor_object(sources):
    clang, arguments = probe("clang-22"), ["-Oz", "-c", str(sources[0]), "-o"]
    own = clang.advise([*arguments, "own.o"], echo, 60)
    named, calls = ask_by_name(clang, [*arguments, "named.o"], in_turn(own.answers), 60, folder=".")
    assert Path("named.o").read_bytes() == Path("own.o").read_bytes()
    assert ("_Z5part1i", "_Z6banneri") in calls
    assert len(calls) == len(own.answers)
    assert all(map(all, calls))
    differing = {
        name
        for ours, theirs in zip(named.questions, own.questions, strict=True)
        for name, one, other in zip(own.names, ours, theirs, strict=True)
        if one != other
    }
    assert differing == {DEFAULT}


def test_the_probe_finds_the_fault_of_clang_19_whatever_it_is_called(sources):
    assert not probe("clang-22").faulty
    clang = probe(fake_clang('exec clang-19 "$@"', "clang-22"))
    assert (clang.default_in, clang.major) == (BLOCKS, "19")
    arguments = ["-Oz", "-c", str(sources[0]), "-o", "a.o"]
    assert BLOCKS not in clang.advise(arguments, echo, 60).names
    names, questions, *_ = clang.advise(arguments, replay([]), 60, with_default=False)
    assert DEFAULT not in names
    assert max(question[names.index(BLOCKS)] for question in questions) > 1


def test_a_compiler_is_described_in_one_line():
    old = fake_clang(
        'case "$all" in --version) echo clang version 14.0.6; exit;; esac; echo "error: what?"; exit 1'
    )
    assert describe_channel("clang-22").endswith("it takes decisions from a policy")
    assert BLOCKS in describe_channel("clang-19")
    assert "(clang version 14.0.6) cannot take decisions from a policy" in describe_channel(old)
    assert describe_channel("clang-none").startswith("there is no compiler clang-none; install")


def test_bitcode_needs_the_clang_that_made_it(monkeypatch):
    assert find_clang("19").major == "19"
    monkeypatch.setenv("PLAYOUT_CLANG", "clang-19")
    with pytest.raises(InputError, match=r"bitcode is from clang 22, but .* is clang 19\."):
        find_clang("22")


def test_a_module_with_no_calls_or_no_source():
    Path("empty.c").write_text("int x;")
    assert probe("clang-22").advise(["-Oz", "-c", "empty.c"], echo, 60).answers == []
    with pytest.raises(CompileError, match=r"no such file or directory: 'gone\.c'"):
        probe("clang-22").advise(["-Oz", "-c", "gone.c"], echo, 60)


@given(st.lists(st.tuples(st.sampled_from([0, 10, 2570, -1]), st.booleans()), max_size=5), st.integers(1, 40))
def test_questions_are_read_by_name_in_pieces_of_any_size(questions, piece):
    features = [{"name": name, "type": "int64_t", "shape": [1]} for name in ("other", DEFAULT)]
    stream = json.dumps({"features": features}).encode() + b'\n{"context":""}\n'
    for number, question in enumerate(questions):
        stream += b'{"observation":%d}\n%s\n' % (number, struct.pack("=2q", *question))
    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        listener = channel._Listener(echo, sink.fileno(), DEFAULT)
        for start in range(0, len(stream), piece):
            listener.hear(stream[start : start + piece])
    assert listener.transcript[:3] == (["other", DEFAULT], questions, [default for _, default in questions])


def test_a_hung_compiler_is_killed_with_its_children():
    with pytest.raises(CompileError, match=r"did not finish in 0\.5 s"):
        run([fake_clang("sleep 600 & echo $! > pid; wait")], 0.5)
    wait_until(lambda: not alive(pid_in("pid")))


def test_clang_is_killed_when_its_advisor_raises(sources):
    clang = probe("clang-22")._replace(path=fake_clang("echo $$ > pid"))
    with pytest.raises(ZeroDivisionError):
        clang.advise(["-Oz", "-c", str(sources[0])], lambda names: lambda question: 1 / 0, 60)
    assert not alive(pid_in("pid"))


@pytest.mark.parametrize("script", ["echo $$ > pid", 'clang-22 "$@" & echo $! > pid; wait; exit'])
def test_no_compiler_outlives_a_host_that_is_killed_while_it_waits_for_an_answer(script, sources, tmp_path):
    host = (
        "import sys, time, pathlib; from playout.domains.inline.compiler.clang import converse\n"
        "converse(sys.argv[1:], lambda names: pathlib.Path('asked').touch() or time.sleep(600), 600)"
    )
    command = [sys.executable, "-c", host, fake_clang(script), "-Oz", "-c", sources[0]]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        wait_until(Path("asked").exists)
        assert alive(pid_in("pid"))
        process.kill()
    wait_until(lambda: not alive(pid_in("pid")))


@pytest.mark.parametrize("start", ["call(command)", "run(command, 600)"])
def test_nor_one_whose_host_dies_the_moment_it_has_started_it(start):
    host = f"""
import os, subprocess
from playout.domains.inline.compiler.process import call, run
command, begin = ["sleep", "600"], subprocess.Popen.__init__
def begin_and_die(child, arguments, **options):
    begin(child, arguments, **options)
    if arguments == command:
        print(child.pid, file=open("pid", "w"), flush=True)
        os.kill(os.getpid(), 9)
subprocess.Popen.__init__ = begin_and_die
{start}"""
    assert subprocess.call([sys.executable, "-c", host]) == -9
    wait_until(lambda: not alive(pid_in("pid")))


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "i386-linux-gnu", "powerpc64-linux-gnu"])
def test_sizes_are_those_that_size_prints_and_the_parts_add_up(target, sources):
    run(
        ["clang-22", f"--target={target}", "-Oz", "-ffunction-sections", "-c", str(sources[0]), "-o", "a.o"],
        60,
    )
    elf = Elf(Path("a.o").read_bytes())
    sections = {
        line.split()[0]: int(line.split()[1]) for line in call("size", "-A", "a.o").stdout.splitlines()[2:-3]
    }
    assert text_of("a.o") == int(call("size", "a.o").stdout.splitlines()[1].split()[0])
    assert elf.size().code == sum(size for name, size in sections.items() if name.startswith(".text"))
    parts = elf.parts()
    assert (parts["_Z6banneri"].shared, parts["_Z5part1i"].shared) == (True, False)
    assert parts["_Z6banneri"].code == sections[".text._Z6banneri"] < parts["_Z6banneri"].text - 8
    functions = sum(part.code > 0 for part in parts.values())
    common = elf.size().text - (sum(part.text for part in parts.values()) - 8 * functions)
    assert 0 < common <= 32, "only the unwind table's common entry belongs to no function"


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "thumbv7em-none-eabi", "wasm32"])
def test_a_linked_function_costs_what_the_file_loses_without_it(target):
    Path("a.c").write_text(
        "int f(int x) { return x * x + 3; }\nint g(int x) { return f(x) * f(x + 99) / x; }"
    )
    keep = "-Wl,--export=" if target == "wasm32" else "-Wl,--undefined="
    line = ["clang-22", f"--target={target}", "-Oz", "-fno-inline", "-ffunction-sections", "a.c", "-nostdlib"]
    line += ["-static", "-fuse-ld=lld", "-Wl,--gc-sections,--entry=f"]
    run([*line, "-o", "one"], 60)
    run([*line, f"{keep}g", "-o", "two"], 60)
    one, two = (read_object(Path(name).read_bytes()) for name in ("one", "two"))
    assert [each.names for each in one.functions()] == [["f"]]
    [added] = [each for each in two.functions() if each.names == ["g"]]
    assert added.code == pytest.approx(two.size().code - one.size().code, abs=1)
    assert added.text == pytest.approx(two.size().text - one.size().text, abs=8)


def test_the_parts_of_a_webassembly_object_add_up_to_its_code(sources):
    run(["clang-22", "--target=wasm32", "-Oz", "-c", str(sources[0]), "-o", "a.o"], 60)
    found = read_object(Path("a.o").read_bytes())
    parts = found.parts()
    assert (parts["_Z6banneri"].shared, parts["_Z5part1i"].shared) == (True, False)
    lengths = sum(1 + (part.code > 127) for part in parts.values())
    assert found.size().code == 1 + lengths + sum(part.code for part in parts.values())


@pytest.mark.parametrize("options", ["rc", "rcT"], ids=["whole", "thin"])
def test_archives_are_read_and_written_as_ar_does(options):
    objects = [("a.o", b"odd"), ("a name of more than sixteen letters.o", b"even")]
    for name, data in objects:
        Path(name).write_bytes(data)
    call("ar", options, "theirs.a", *dict(objects))
    assert members(Path("theirs.a")) == objects
    Path("ours.a").write_bytes(joined(objects))
    assert [(name, call("ar", "p", "ours.a", name).stdout.encode()) for name, _ in objects] == objects


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-fno-exceptions",
        "-fno-exceptions -fno-asynchronous-unwind-tables",
        "--target=wasm32 -fno-exceptions",
        "--target=thumbv7em-none-eabi -fno-exceptions",
        "--target=aarch64-linux-gnu -fno-exceptions",
    ],
)
def test_firmware_is_code_that_has_no_unwind_tables(flags):
    Path("a.cc").write_text("void g(); int f() { g(); return 1; }")
    run(["clang-22", "-Oz", *flags.split(), "-c", "a.cc"], 60)
    assert parse(flags.split()).is_firmware == (b".eh_frame" not in Path("a.o").read_bytes())


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("-Oz -c a.c", None),
        ("-O2 -Os -c -x c++ a.txt -oa.o -MD -MF a.d", None),
        ("-Oz -flto -fno-lto -c a.cc -Xclang -O2 -I -E", None),
        ("-Oz a.o b.o -o program", "no -c"),
        ("-Oz -c -E a.c", "-E makes no object"),
        ("-Oz -c -MM a.c", "-MM makes no object"),
        ("-Oz -O2 -c a.c", "the level is -O2"),
        ("-c a.c", "the level is -O0"),
        ("-Oz -flto=thin -c a.c", None),
        ("-Oz -flto -ffat-lto-objects -c a.c", "-ffat-lto-objects ties"),
        ("-Oz -c a.S", "not C or C++"),
        ("-Oz -c -x c++-header a.cc", "not C or C++"),
        ("-Oz -c -x c - -o a.o", "standard input"),
        ("-Oz -g -gsplit-dwarf -c a.c", "-gsplit-dwarf ties"),
    ],
)
def test_which_commands_a_policy_can_serve(line, reason):
    found = parse(line.split()).obstacle()
    assert found is None if reason is None else reason in found


def test_a_command_loses_only_what_writes_other_files():
    Path("more").write_text("""-D 'A=b c' @inner""")
    Path("inner").write_text("-include x.c")
    command = parse("-Oz -MMD -MT t -MFd -Wp,-MD,e @more -isystem i -c a.c --output b.o".split())  # noqa: SIM905
    assert words(command.flags) == ["-Oz", "-D", "A=b c", "-include", "x.c", "-isystem", "i", "-c"]
    assert ([source.path for source in command.sources], command.output) == (["a.c"], "b.o")


def test_only_flags_that_shape_the_code_reach_the_back_end():
    kept = "--target=arm-none-eabi -fPIC -march=armv8.1-a+crc -mllvm -enable-machine-outliner=never -Oz"
    dropped = (
        "-fplugin=p.so -fpass-plugin=p.so -Xclang -load -Xclang p.so -mllvm -load=p.so "
        "-B bin --ld-path=p -fuse-ld=p @more -mllvm @more -o out -ftime-trace=/out -fmemory-profile=.. "
        "-mllvm -exec-on-ir-change=p --target=../p -target /p -ftest-coverage --config=p"
    )
    assert back_end([*dropped.split(), *kept.split()]) == kept.split()


def test_a_full_disk_is_not_the_modules_fault(sources):
    line = ["-Oz", "-fno-crash-diagnostics", "-c", str(sources[0]), "-o"]
    with pytest.raises(OSError, match="No space left"):
        run(["clang-22", *line, "/dev/full"], 60)
    with pytest.raises(OSError, match="File too large"):
        run([fake_clang("ulimit -f 1"), *line, "a.o"], 60)


def test_clang_is_known_through_a_link():
    Path("cc").symlink_to(probe("clang-22").path)
    assert [is_clang(name) for name in ("./cc", "arm-none-eabi-clang++", "g++", "clang-cl")] == [1, 1, 0, 0]


def test_what_was_printed_before_a_question_is_heard_before_it(monkeypatch):
    """The remark that names a call, and its question, both come between a poll and its read."""
    heard, read = [], os.read
    monkeypatch.setattr(os, "read", lambda *arguments: time.sleep(0.3) or read(*arguments))
    with process.pipe() as (questions, end):
        channel = f"/proc/{os.getpid()}/fd/{end}"
        script = (
            f"printf header, > {channel}; sleep 0.1; printf remark; printf question > {channel}; sleep 0.5"
        )
        process.run(["sh", "-c", script], 20, readers={questions: heard.append}, overhear=heard.append)
    assert b"".join(heard).index(b"remark") < b"".join(heard).index(b"question")
