"""Costs with signs and grids, and data in the forms in which studies come."""

import json
from pathlib import Path

import numpy as np
import pandas
import polars as pl
import pytest

from benchmarks.mouselab_reference import Reference
from playout import InputError
from playout.domains import mouselab
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.people import read_people
from playout.domains.mouselab.policies import NAMED
from tests.domains.mouselab.helpers import BREADTH_FIRST, SMALL, q_of, saved, saved_rows, trial

MODELS = {"models": ["optimal", "best+prob_better+prune"], "folds": 2, "starts": 1}
ROWS = [trial([1, 2]), trial([4]), trial([], pid=2), trial([2, 5, 3], pid=2), trial([6], pid=3)]


def read(data, **settings):
    return read_people(env_of(EnvConfig(env=saved(SMALL))), data, **settings)


def test_a_sign_is_dropped_aloud_unless_it_is_meant(caplog):
    assert mouselab.solve(env=saved(SMALL), cost=-0.5).equals(mouselab.solve(env="env.json", cost=0.5))
    assert caplog.text.count("-0.5 is read as 0.5") == 1
    settings = {"env": "env.json", "cost": -1.5, "depth_cost": 1, "signed_cost": True}
    env = env_of(EnvConfig(**settings))
    twin = Reference(env, NAMED["optimal"])
    assert env.costs[1:3] == (-0.5, 0.5)
    assert q_of(mouselab.solve(**settings)) == pytest.approx(
        {a: twin.q(twin.start, 0, a) for a in range(1, 8)}
    )


@pytest.mark.parametrize(
    "name", ["cost", "depth_cost", "parent_surcharge", "child_surcharge", "distance_cost"]
)
def test_a_grid_over_any_cost_finds_the_best_of_its_points(name, caplog):
    task = {"env": saved(BREADTH_FIRST), "signed_cost": True}
    grid = {"cost": (-1, 0.25, 2), "distance_cost": (0, 0.25, 1)}.get(name, (-2, -0.5, 1))
    fits = pl.DataFrame({"model": "optimal", name: grid[1], "temperature": 0.1, "lapse": 0.2})
    people = mouselab.simulate(**task, fits=fits, repeats=150, record=True)
    task |= {"models": ["optimal"], "folds": 0}
    found = mouselab.fit(people, **task, **{f"{name}s": grid}).row(0, named=True)
    assert (found[name], found["parameters"]) == (grid[1], 3)
    assert found["loglik"] == pytest.approx(mouselab.fit(people, **task, **{name: grid[1]})["loglik"][0])
    assert "edge" not in caplog.text
    mouselab.fit(people, **task, **{f"{name}s": grid[1:]})
    assert f"the best {name} is at an edge of its grid ({grid[1]})" in caplog.text


def test_files_and_frames_are_one_study(cli):
    whole = mouselab.fit(saved_rows(ROWS), env=saved(SMALL), per_person=True, **MODELS)
    parts = saved_rows(ROWS[:2], "a.csv"), saved_rows(ROWS[2:], "b.csv")
    lists = pl.DataFrame(
        {"pid": [1, 1], "clicks": [[1, 2], [4]], "state_rewards": [[0, 2, 8, 0, -2, -8, 8]] * 2}
    )
    for data in (parts, pl.read_csv("people.csv"), [lists, "b.csv"]):
        assert mouselab.fit(data, env="env.json", per_person=True, **MODELS).equals(whole)
    assert (
        json.loads(cli("mouselab", "fit", *parts, "--env", "env.json", "--json").out)["table"][0]["decisions"]
        == 12
    )
    assert "is also the input" in cli("mouselab", "fit", *parts, "--out", "b.csv", status=2).err
    assert "given twice" in cli("mouselab", "fit", "a.csv", "a.csv", "--env", "env.json", status=2).err


def test_a_pandas_frame_may_hold_python_objects():
    rewards, clicks = [["", 2, 8, 0, -2, -8, 8]] * 2, [np.array([1, 2]), ["4"]]
    frame = pandas.DataFrame(
        {"pid": [7.0, 8.0], "clicks": clicks, "state_rewards": rewards, "score": [1, None]}
    )
    people = read(frame.set_index("pid"))
    assert (people.clicks, people.labels.select("pid", "score").rows()) == (
        [[1, 2], [4]],
        [(7, 1), (8, None)],
    )


def test_files_without_a_pid_are_a_person_each():
    rows = [{key: x for key, x in trial([1]).items() if key != "pid"}]
    assert read([saved_rows(rows, name) for name in ("a.csv", "b.csv")]).labels["pid"].to_list() == [
        "a.csv",
        "b.csv",
    ]


@pytest.mark.parametrize(
    ("where", "pids"),
    [(["pid=2"], [2, 2]), (["PID != 1,3.0"], [2, 2]), (["pid>1", "pid<=2"], [2, 2]), (["pid>=3"], [3])],
)
def test_filters(where, pids):
    assert read(saved_rows(ROWS), where=where).labels["pid"].to_list() == pids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": ["pid"]}, "where should be like"),
        ({"where": ["age>3"]}, "expected a column named 'age'"),
        ({"where": ["pid>x"]}, "should be a number"),
        ({"where": ["pid=9"]}, "no trial passes"),
        ({"condition": "pid"}, "go together"),
        ({"condition": "pid", "envs": ["1=env.json"]}, "line 4: pid is '2', which has no environment"),
        ({"hover": 100}, "should hold mouseout"),
        ({"depth_costs": [-1, 0]}, "add --signed-cost"),
    ],
)
def test_a_bad_study_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        mouselab.fit(saved_rows(ROWS), env=saved(SMALL), **settings)


def test_each_condition_is_fitted_in_its_own_environment():
    other = saved({"branching": [3], "levels": [{"values": [-5, 5]}]}, "other.json")
    rows = [row | {"tree": "deep"} for row in ROWS[:4]]
    rows += [trial(clicks, [0, 5, -5, 5], pid=3, tree="flat") for clicks in ([2, 1], [3], [2, 3, 1])]
    settings = {
        "per_person": True,
        "lapse": 0.1,
        "folds": 0,
        "models": ["optimal+stop", "myopic", "best+prob_best"],
    }
    envs = {"deep": saved(SMALL), "flat": other}
    found = mouselab.fit(
        saved_rows(rows), condition="tree", envs=[f"{k}={v}" for k, v in envs.items()], **settings
    )
    for name, env in envs.items():
        alone = mouselab.fit("people.csv", env=env, where=[f"tree={name}"], **settings)
        assert found.filter(condition=name)["loglik"].to_list() == pytest.approx(
            alone["loglik"].to_list(), abs=0.02
        )


def test_hovers_count_once_and_only_if_they_last():
    queries = {
        "mouseover": {
            "state": {"target": ["0", "4", "1", "4", "1", "2"], "time": [0, 100, 200, 900, 1900, 2500]}
        },
        "mouseout": {"state": {"target": ["0", "4", "1", "4", "1"], "time": [90, 150, 800, 1800, 2400]}},
    }
    rows = saved_rows([trial([], queries=repr(queries))])
    assert [read(rows, hover=ms).clicks for ms in (0, 300, 700)] == [[[4, 1, 2]], [[1, 4, 2]], [[4, 2]]]


@pytest.mark.parametrize("indent", [None, 1])
def test_the_layout_by_person_needs_only_the_revealed_values(indent):
    rewards, study = [0, 2, 8, 0, -2, -8, 8], {"w0": []}
    for pid, clicks in [("w1", [1, 2]), ("w1", [0, 4]), ("w2", []), ("w2", [2, 5, 3]), ("w3", [6])]:
        record = {"reveals": [[node, rewards[node]] for node in clicks], "route": [0, 1, 2], "score": 8}
        study.setdefault(pid, []).append(record)
    Path("trials.json").write_text(json.dumps(study, indent=indent))
    found, expected = (mouselab.fit(x, env=saved(SMALL), **MODELS) for x in ("trials.json", saved_rows(ROWS)))
    assert found.equals(expected)
    assert read("trials.json").truths[1].tolist() == [0, -1, -1, -1, 0, -1, -1]
    assert mouselab.compare("trials.json", env="env.json")["people"].to_list() == [
        0.2,
        0.4,
        0.2,
        0.2,
        0.2,
        0.2,
    ]
    study["w2"][1]["reveals"][0][1] = 9
    with pytest.raises(InputError, match="trial 2 of w2: node 2 is 9"):
        read(saved(study, "trials.json"))
