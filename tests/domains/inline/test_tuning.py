import itertools
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playout.domains import inline
from playout.domains.inline import decisions
from playout.domains.inline.compiler.clang import replay
from playout.domains.inline.modules import Corpus, bitcode_path
from playout.domains.inline.moves import CostModel, attribute, independent, moves
from playout.domains.inline.units import Advised, Unit
from tests.domains.inline.helpers import STORED, call, text_of
from tests.forked import Forked, at_change

TEXT = CostModel(0, {})


def unit_of(path):
    corpus = Corpus.open(Path(path))
    return Unit(corpus.bitcode(corpus.modules[0]), list(corpus.modules[0].flags), "22", 60)


def stored(folder):
    return {path.name: path.read_text() for path in Path(folder).glob("decisions/*.json")}


def test_moves_made_together_are_charged_what_each_costs_alone(sources):
    parts = "".join(source.read_text().partition("\n")[2] for source in sources[:3])
    Path("three.cc").write_text(sources[0].with_name("log.h").read_text() + parts)
    inline.corpus("three.cc", out="three", clang="clang-22")
    unit = unit_of("three")
    before = unit.named(unit.default_trace())
    assert ("_Z5part1i", "_Z6banneri") in before.calls
    assert np.array_equal(unit.vary(before, []).answers, before.answers)
    made = independent(before, [move for move in moves(before, by_caller=False) if "add" in move.callee])
    effects = list(attribute(before, unit.vary(before, made), made, TEXT))
    assert len(effects) == len(made) == 3
    for effect in effects:
        alone = unit.vary(before, effect.moves)
        assert effect.gain == pytest.approx(TEXT.total(before.parts) - TEXT.total(alone.parts), abs=4)
        assert abs(effect.gain) > 8


def test_tuning_finds_the_best_of_all_answers():
    Path("a.cc").write_text(
        "void out(int);\ninline void once(int x) { out(x); out(x + 1); out(x * x); out(x / 3); }\n"
        "inline void often(int x) { for (int i = 0; i < x; i++) out(i * i), out(i / x), out(i % 9); }\n"
        "void f(int x) { once(x); often(x); out(0); }\nvoid g(int x) { often(x + 1); out(1); }\n"
    )
    table = inline.corpus("a.cc", out="corpus", clang="clang-22")
    unit = unit_of("corpus")
    sizes = [unit.trace(Advised(replay(each))).size.text for each in itertools.product([0, 1], repeat=3)]
    assert table["decisions"].to_list() == [3]
    assert inline.tune("corpus", out="tuned", code_weight=0)["text"][0] == min(sizes) < table["text"][0]


def test_tuning_inlines_all_the_calls_to_a_function_when_no_single_one_would_gain():
    Path("a.c").write_text(
        "void out(int, int, int);\nstatic void say(int x) { out(x, x, 1); out(0, 0, 0); }\n"
        + "".join(f"int f{n}(int x) {{ say(x); return {n}; }}\n" for n in range(2))
    )
    inline.corpus("a.c", out="corpus", clang="clang-22")
    unit = unit_of("corpus")
    none, one, other, both = (
        unit.trace(Advised(replay(each))).size.text for each in itertools.product([0, 1], repeat=2)
    )
    assert unit.default_trace().answers.tolist() == [False, False]
    assert both < none < min(one, other)
    assert inline.tune("corpus", out="tuned", code_weight=0)["text"][0] == both


def test_decisions_follow_the_content_and_not_the_path_or_the_workers(cli, corpus, sources, launcher):
    result = json.loads(cli("inline", "tune", corpus, "--rounds", 1, "--json").out)
    inline.tune(corpus, out="two", rounds=1, workers=2)
    assert stored("two") == stored("tuned") != {}
    assert result["linked_text"] < result["default_linked_text"] < result["default_text"]

    shutil.copytree(sources[0].parent, "moved")
    source, row = Path("moved/part1.cc"), result["modules"][0]
    environment = os.environ | {"PLAYOUT_POLICY": "tuned", "PLAYOUT_VERBOSE": "1"}
    source.write_text(f"// a comment\n{source.read_text()}")
    said = call(launcher, "clang++-22", "-Oz", "-g", "-c", source, env=environment).stderr
    assert f"({row['decisions']} decisions, {row['decisions']} tuned)" in said
    assert text_of("part1.o") == row["text"] < row["default_text"]
    source.write_text(f"{source.read_text()}void more() {{ banner(3); }}")
    assert " 0 tuned" in call(launcher, "clang++-22", "-Oz", "-c", source, env=environment).stderr


def test_tuning_goes_on_from_what_is_stored_and_keeps_to_its_budget(cli, corpus):
    inline.corpus(corpus, out="copy")
    bitcode_path(Path("copy"), Corpus.open(corpus).modules[1].digest).unlink()
    poor = ["--policy", STORED / "0.1-inline", "--json"]
    first = cli("inline", "tune", "copy", "--rounds", 2, *poor)
    assert first.err.count("shop/part2.cc failed") == json.loads(first.out)["failed"] == 1
    found = stored("tuned")
    assert cli("inline", "tune", "copy", "--rounds", 0, *poor).out == first.out
    assert stored("tuned") == found
    assert "seconds 1/1" in cli("inline", "tune", corpus, "--minutes", 1e-9, "--out", "hasty").err
    assert stored("hasty") == {}
    assert "another corpus" in cli("inline", "tune", STORED / "0.1-inline" / "data", status=2).err


def test_a_killed_tune_keeps_what_it_found(cli, corpus):
    Forked("inline", "tune", corpus, before=partial(at_change, 8, "kill", "tuned/decisions/")).wait(
        -signal.SIGKILL
    )
    found = stored("tuned")
    cli("inline", "tune", corpus, "--rounds", 0, "--policy", STORED / "0.1-inline")
    assert found
    assert found.items() <= stored("tuned").items()
    assert not list(Path("tuned").rglob("*.partial"))


def test_decisions_from_a_newer_playout_are_refused(cli, corpus, sources, launcher):
    Path("tuned").mkdir()
    Path("tuned/decisions.json").write_text('{"format": 99}')
    assert "Upgrade Playout" in cli("inline", "tune", corpus, status=2).err
    done = call(launcher, "clang-22", "-Oz", "-c", sources[0], env=os.environ | {"PLAYOUT_POLICY": "tuned"})
    assert (done.returncode, "Upgrade Playout" in done.stderr) == (0, True)


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.integers(0, 12))
def test_a_record_is_followed_until_the_questions_differ(answers, same):
    names = decisions._HASHED
    questions = [(n,) * len(names) for n in range(len(answers))]
    _, steps = decisions.record(names, questions, answers)
    answer = decisions.Recorded([steps], lambda names: lambda question: "asked")(names)
    edited = [*questions[:same], (99,) * len(names), *questions[same + 1 :]]
    assert list(map(answer, edited)) == answers[:same] + ["asked"] * (len(edited) - len(answers[:same]))
