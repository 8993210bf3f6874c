import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from playout.domains.inline.network import SHIPPED
from tests.domains.inline.helpers import STORED, alive, call, fake_clang, pid_in, text_of, wait_until


def both(launcher, *line, **settings):
    """The plain command's result and object, and the launcher's."""
    results = []
    for prefix in ([], [launcher]):
        Path("a.o").unlink(missing_ok=True)
        done = call(*prefix, *line, env=os.environ | {f"PLAYOUT_{k}": str(v) for k, v in settings.items()})
        results.append((done, Path("a.o").read_bytes() if Path("a.o").exists() else None))
    return results


@pytest.mark.parametrize("compiler", ["clang++-22", "clang++-19"])
def test_the_object_is_smaller_and_all_else_is_the_compilers_own(launcher, compiler, sources):
    shutil.copytree(sources[0].parent, "my $(project)")
    source = Path("my $(project)/part1.cc")
    source.write_text(f"#warning mind this\n{source.read_text()}")
    line = [compiler, "-Oz", "-MD", "-MF", "a.d", "-c", source, "-o", "a.o"]
    plain, size, dependencies = call(*line), text_of("a.o"), Path("a.d").read_text()
    ours = call(launcher, *line)
    assert "mind this" in plain.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, plain.stdout, plain.stderr)
    assert text_of("a.o") < size
    assert Path("a.d").read_text() == dependencies
    assert sorted(path.name for path in Path().iterdir()) == ["a.d", "a.o", "my $(project)"]


def test_a_parallel_cmake_build_gives_a_smaller_program_that_prints_the_same(launcher, sources):
    shutil.copytree(sources[0].parent, "shop")
    Path("shop/CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(shop CXX)\n"
        "file(GLOB all *.cc)\nadd_executable(shop ${all})"
    )
    options = ["COMPILER=clang++-22", f"COMPILER_LAUNCHER={launcher}", "FLAGS=-Oz"]
    assert not call(
        "cmake", "-S", "shop", "-B", "build", *(f"-DCMAKE_CXX_{each}" for each in options)
    ).returncode
    assert not call("cmake", "--build", "build", "-j", "4").returncode
    call("clang++-22", "-Oz", *sources, "-o", "plain")
    assert call("build/shop").stdout == call("./plain").stdout != ""
    assert text_of("build/shop") < text_of("plain")


def test_several_sources_get_their_usual_names(launcher, sources):
    call("clang-22", "-Oz", "-c", *sources[:2])
    sizes = [text_of(name) for name in ("part1.o", "part2.o")]
    call(launcher, "clang-22", "-Oz", "-c", *sources[:2])
    assert text_of("part1.o") < sizes[0]
    assert text_of("part2.o") < sizes[1]


def test_a_larger_object_is_not_kept(launcher, sources):
    worse = fake_clang(
        'case "$all" in *probe*) ;; *channel*) exec clang-22 "$@" -fstack-protector-all -fno-inline;; esac'
    )
    (_, plain), (done, ours) = both(launcher, worse, "-Oz", "-c", sources[0], "-o", "a.o", VERBOSE=1)
    assert ours == plain
    assert "kept the -Oz object" in done.stderr


def test_a_limit_on_stack_frames_holds_for_the_policys_object(launcher, sources):
    stricter = fake_clang('case "$all" in *channel*part1*) exec clang-22 "$@" -Wframe-larger-than=1;; esac')
    line = [stricter, "-Oz", "-Werror", "-c", sources[0], "-o", "a.o"]
    (_, plain), (done, ours) = both(launcher, *line, "-Wframe-larger-than=9999")
    assert (done.returncode, ours) == (0, plain)
    assert "stack frame size" in done.stderr
    assert both(launcher, *line)[1][1] != plain


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (["clang-22", "-O2"], "the level is -O2"),
        (["clang-22", "-Oz", "--target=arm64-apple-macos"], "neither ELF nor WebAssembly"),
        (["g++", "-Os"], "g++ is not clang"),
    ],
)
def test_other_compiles_pass_through_and_verbose_says_why(launcher, line, reason, sources):
    (_, plain), (done, ours) = both(launcher, *line, "-c", sources[0], "-o", "a.o", VERBOSE=1)
    assert ours == plain is not None
    assert reason in done.stderr


def test_failures_are_the_compilers_own(launcher):
    Path("bad.c").write_text("int f( {")
    (plain, _), (ours, made) = both(launcher, "clang-22", "-Oz", "-c", "bad.c", "-o", "a.o")
    assert (ours.returncode, ours.stderr, made) == (1, plain.stderr, None)
    assert call(launcher, fake_clang("kill -SEGV $$"), "-Oz", "-c", "bad.c").returncode == -signal.SIGSEGV
    missing = call(launcher, "clang-none", "-Oz", "-c", "bad.c")
    assert (missing.returncode, missing.stderr.count("\n")) == (127, 1)
    assert call(launcher).returncode == 2


def test_the_compilers_environment_is_the_builds(launcher):
    environment = {"PATH": os.environ["PATH"]}
    assert call(launcher, "env", env=environment).stdout == call("env", env=environment).stdout


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        ("", {"POLICY": "nowhere"}, "does not exist"),
        ("", {"POLICY": "cut"}, "is damaged"),
        ("", {"POLICY": STORED / "0.1-gym"}, "expected a finished run of: playout inline train"),
        ("", {"TIMEOUT": "soon"}, "PLAYOUT_TIMEOUT should be"),
        ('case "$all" in *channel*) exit 1;; esac', {}, "cannot take decisions from a policy"),
        ('case "$all" in *channel*part1*) kill -9 $$;; esac', {}, "killed by signal 9"),
        ('case "$all" in *channel*part1*) sleep 600;; esac', {"TIMEOUT": 0.2}, "did not finish"),
    ],
)
def test_a_fault_is_one_warning_and_the_plain_object(launcher, script, settings, cause, sources):
    Path("cut").write_bytes(SHIPPED.read_bytes()[:-9])
    (_, plain), (done, ours) = both(
        launcher, fake_clang(script), "-Oz", "-c", sources[0], "-o", "a.o", **settings
    )
    assert (done.returncode, ours, done.stderr.count("\n")) == (0, plain, 1)
    assert cause in done.stderr


@pytest.mark.parametrize("when", ["*", "*channel*part1*"])
def test_killing_the_launcher_ends_the_compiler(launcher, when, sources, tmp_path):
    compiler = fake_clang(f'case "$all" in {when}) echo $$ > pid; exec sleep 600;; esac')
    line = [launcher, compiler, "-Oz", "-c", sources[0]]
    with subprocess.Popen(line, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        pid = pid_in("pid")
        wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
        process.kill()
    wait_until(lambda: not alive(pid))


def test_it_imports_nothing_heavy(launcher, sources):
    def imported(level):
        printed = call(
            sys.executable, "-X", "importtime", launcher, "clang-22", level, "-c", sources[0]
        ).stderr
        return {line.rpartition("|")[2].strip() for line in printed.splitlines()}

    heavy = {"torch", "polars", "rich", "pydantic", "tyro", "numpy"}
    assert imported("-O2") & heavy == set()
    assert imported("-Oz") & heavy == {"numpy"}


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ("0.1-inline", "decisions)"),
        ("0.1-inline-decisions", "tuned)"),
        ("0.1-inline-decisions:0.1-inline", "tuned)"),
    ],
)
def test_stored_policies_and_decisions_still_apply(launcher, policy, said):
    source = STORED / "0.1-inline-decisions" / "part1.cc"
    named = ":".join(str(STORED / name) for name in policy.split(":"))
    (_, plain), (done, ours) = both(
        launcher, "clang-22", "-Oz", "-c", source, "-o", "a.o", POLICY=named, VERBOSE=1
    )
    assert done.stderr.strip().endswith(said)
    assert " 0 tuned" not in done.stderr
    assert ours != plain
