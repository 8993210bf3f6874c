"""Users' files: their quirks are read, and their faults are named."""

from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest

from playout import InputError
from playout.domains import mouselab
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env import Prior
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.people import read_people
from playout.domains.mouselab.policies import Policy, find_policy
from tests.domains.mouselab.helpers import BREADTH_FIRST, SMALL, q_of, saved, saved_rows, trial

BIG_ID = 9094639660769570359
TRUTH = [0, 2, 8, 0, -2, -8, 8]


def read(rows, trials=None, block=None, **settings):
    env = env_of(EnvConfig(env=saved(SMALL), **settings))
    path = trials and Path(
        saved([{"trial_id": k, "stateRewards": v} for k, v in trials.items()], "trials.json")
    )
    return read_people(env, Path(saved_rows(rows)), path, block)


def test_a_file_numbered_breadth_first_keeps_its_numbers():
    theirs = mouselab.solve(env=saved(BREADTH_FIRST, "old.json"), belief="0 2 _ 8 _ _ _")
    ours = q_of(mouselab.solve(env=saved(SMALL), belief="0 2 8 _ _ _ _"))
    assert theirs["state"][0] == "0 2 _ 8 _ _ _"
    assert list(q_of(theirs).items()) == [
        (2, ours[4]),
        (4, ours[3]),
        (5, ours[5]),
        (6, ours[6]),
        (7, ours[7]),
    ]
    rows = saved_rows([trial([3, "2"], [0, 2, -2, 8, 0, -8, 8], path="['0', '0', '2', '6']")])
    table = mouselab.yoked(rows, env="old.json", repeats=1)
    assert table.select("s", "a").rows()[1:] == [("0 _ _ _ _ _ _", 3), ("0 _ _ 8 _ _ _", 2)]


def test_priors_and_costs_by_node_and_by_depth():
    content = SMALL | {
        "nodes": {"4": {"values": [5, 1, 5, 9], "probs": [0.25, 0.5, 0.25, 0]}},
        "costs": {"2": -3},
    }
    env = env_of(EnvConfig(env=saved(content), cost=-0.5, depth_cost=2))
    assert env.priors[4] == Prior((1, 5), (0.5, 0.5))
    assert env.priors[1] == Prior((-2, 2), (0.5, 0.5))
    assert env.costs[1:] == (2.5, 7, 4.5, 2.5, 4.5, 4.5)


def test_a_continuous_prior_converges_and_takes_any_value():
    one_leaf_or_zero = {"branching": [2], "nodes": [None, {"mean": 0, "sd": 10}, {"values": [0]}]}
    settings = {"env": saved(one_leaf_or_zero), "cost": 0}
    truth = 10 * NormalDist().pdf(0)
    errors = [abs(mouselab.solve(**settings, resolution=k)["value"][0] - truth) for k in (6, 20, 200)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.01
    assert mouselab.solve(**settings, belief="0 13.7 _").select("state", "value").row(0) == ("0 13.7 _", 12)


def graph_with(**changes):
    return BREADTH_FIRST | {"graph": BREADTH_FIRST["graph"] | {name[1:]: e for name, e in changes.items()}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (graph_with(n3={"a": [0, "5"]}), "not a tree: node 2 leads to node 5, and so does node 3"),
        (graph_with(n6={"a": [0, "0"]}), "not a tree: node 6 leads to node 0, and it is the root"),
        (graph_with(n9={}), "not a tree: no path leads from the root to node 9"),
        (graph_with(n6={"a": [0, "9"]}), "graph should map node 9"),
        (graph_with(n6={"a": 9}), "node 6 has the edge 9"),
        (BREADTH_FIRST | {"layout": {"0": [0, 0]}}, "layout has no place for node 1"),
        (
            SMALL | {"nodes": {"5": {"values": [1, 2], "probs": [0.5, 0.4]}}},
            "node 5: the probabilities sum to 0.9",
        ),
        (
            SMALL | {"levels": [{"sd": 1}, {"values": [1, 2], "probs": [2, -1]}]},
            "depth 2: probabilities should be",
        ),
        (
            SMALL | {"levels": [{"sd": 1}, {"values": [1, "x"]}]},
            "depth 2: a value should be a number, found 'x'",
        ),
        (SMALL | {"levels": [{"sd": 1}]}, "each of 2 depths, found 1"),
        (SMALL | {"costs": {"12": 1}}, "costs names node '12'"),
        (SMALL | {"branching": [2, 0]}, "branching should be whole numbers"),
        (SMALL | {"branching": [1000, 1000]}, "2,000 nodes"),
        (SMALL | {"format": 2}, "Upgrade Playout"),
        ({"branching": [2], "nodes": {"1": {"sd": 1}}}, "node 2 has no prior"),
        ({"branching": [2]}, "has no priors"),
        ([], "expected a JSON object"),
    ],
)
def test_a_bad_environment_is_explained(content, message):
    with pytest.raises(InputError, match=f"env.json.*{message}"):
        mouselab.solve(env=saved(content))


@pytest.mark.parametrize(
    ("line", "rules", "message"),
    [
        ("0 _ _", {}, "found 3 values, but the tree of --env has 7 nodes"),
        ("0 _ 7 _ _ _ _", {}, "node 2 is 7, outside its prior's support: -8, 0, 8"),
        ("0 _ nan _ _ _ _", {}, "node 2 should be a number"),
        ("0 _ 8 _ _ _ _", {"forward_only": True}, "node 2 is shown under the hidden node 1"),
        ("0 _ 8 _ _ _ _ @3", {}, "the last click should be a node that is shown"),
    ],
)
def test_a_bad_belief_names_its_line_and_node(line, rules, message):
    Path("beliefs.txt").write_text(f"0 _ _ _ _ _ _\n\n{line}\n")
    with pytest.raises(InputError, match=f"beliefs.txt, line 3: {message}"):
        mouselab.q(env=saved(SMALL), beliefs="beliefs.txt", **rules)


def test_participant_files_in_every_dialect_agree():
    old = trial(
        [], queries="{u'click': {u'state': {u'target': [u'5', 1], u'time': None}}}", trial_id=float(BIG_ID)
    )
    as_json = trial(
        [], queries='{"click": {"state": {"target": ["5", "1"], "time": null}}}', state_rewards=""
    )
    rows = [
        old,
        as_json | {"trial_id": BIG_ID},
        trial(["5", 1.0], trial_id="9.09464E+18"),
        trial([5, 1], trial_id=""),
    ]
    people = read(rows, trials={"easy": [0] + [2, 0, 0] * 2, BIG_ID: TRUTH})
    assert people.clicks == [[5, 1]] * 4
    assert people.labels["trial_id"].to_list() == [BIG_ID] * 4
    np.testing.assert_array_equal(people.truths, [[0, 1, 2, 1, 0, 0, 2]] * 4)


def test_other_kinds_of_row_and_other_blocks_are_left_out():
    rows = [
        trial([], queries="", state_rewards="", trial_type="survey-text", block="test"),
        trial([1], trial_type="mouselab-mdp", block="training"),
        trial([2], trial_type="mouselab-mdp", block="Test"),
    ]
    assert read(rows).clicks == [[1], [2]]
    assert read(rows, block="test").clicks == [[2]]
    with pytest.raises(InputError, match="no block 'tset'"):
        read(rows, block="tset")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (trial([2, 3, "2"]), "click 3 is on node 2, which is already shown"),
        (trial([0]), "click 1 is on node 0, which is already shown"),
        (trial([7]), "a click is on node 7, which is not in the tree"),
        (trial([], [0, 2, 8, 0, -2, -8, 9]), "node 6 is 9, outside its prior's support"),
        (trial([], [0, 2, 8, 0, -2, -8, None]), "node 6 should be a number"),
        (trial([], [0, 2, 8, 0, -2, -8, 0]), "state_rewards differ from those of trial 7"),
        (trial([], trial_id=8), "trial_id '8' matches no trial in trials.json"),
        (
            trial([], trial_id=float(BIG_ID), state_rewards=""),
            f"trial_id .* could be {BIG_ID} or {BIG_ID + 1}",
        ),
        (trial([], queries="{'mouseover': {}}"), "queries should hold click, state, target"),
        (trial([], queries=""), "queries is missing"),
        (trial([], queries="open('ran', 'w')"), "queries should be JSON or a Python literal"),
        (trial([], pid=""), "pid is missing"),
        (trial([], path="[0, 1, 5]"), "the path .* does not follow the tree"),
    ],
)
def test_a_bad_trial_names_its_line(row, message):
    with pytest.raises(InputError, match=f"people.csv, line 3: {message}"):
        read([trial([1], path=""), row], trials=dict.fromkeys([7, BIG_ID, BIG_ID + 1], TRUTH))
    assert not Path("ran").exists()


def test_a_pid_that_says_it_is_missing_is_pointed_out(caplog):
    assert read([trial([1]), trial([1], pid="NA")]).labels["pid"][1] == "NA"
    assert "line 3: pid 'NA' counts as one person" in caplog.text


def test_forward_only_clicks_are_checked():
    with pytest.raises(InputError, match="line 2: click 2 is on node 5, whose parent is still hidden"):
        read([trial([1, 5])], forward_only=True)


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        (
            {"weights": [2, 0.5, 1, 1, 2]},
            {"is_term": 2, "term_reward": 0.5, "voi_myopic": 0.25, "vpi_action": 0.25, "vpi_full": 0.5},
        ),
        ({"weights": [2, 0, 0, 0, 0]}, {"is_term": 2}),
        ({"weights": [3, 1, 0], "cost_weight": 2}, {"voi_myopic": 0.75, "vpi_action": 0.25, "cost": -2}),
        ({"weights": {"depth": 3, "voi_myopic": 2}}, {"depth": 3, "voi_myopic": 2}),
    ],
)
def test_each_form_of_weights(content, weights):
    assert find_policy(saved(content), EnvConfig()) == Policy.weighing(**weights)


@pytest.mark.parametrize(
    "content", [{"weights": [1, 2]}, {"weights": {"deep": 1}}, {"weight": [1] * 5}, [1] * 5]
)
def test_bad_weights_are_refused(content):
    with pytest.raises(InputError, match=r"x\.json.*expected"):
        find_policy(saved(content, "x.json"), EnvConfig())
