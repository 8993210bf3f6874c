import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from matplotlib.image import imread

from playout.domains import mouselab
from playout.domains.mouselab import rollouts
from tests.domains.mouselab.helpers import BREADTH_FIRST, SMALL, q_of, saved, saved_rows, trial

BLANK, TRUTH = "0 _ _ _ _ _ _", [0, 2, 8, 0, -2, -8, 8]
PHI = ["voi_myopic", "vpi_action", "vpi_full", "quality_ev", "quality_std", "depth"]


@pytest.fixture
def small():
    return saved(SMALL)


@pytest.fixture
def run(cli, small):
    return lambda *arguments, **options: cli("mouselab", *arguments, "--env", small, **options)


def test_solve_prints_the_value_and_q_without_importing_torch():
    script = """if True:
        import sys
        from playout.cli.main import main
        main(["mouselab", "solve", "--env", "low_constant", "--cost", "4", "--json"])
        assert "torch" not in sys.modules
    """
    found = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert (found["value"], found["q"]) == (0, {str(node): -0.25 for node in range(1, 13)} | {"13": 0})


def test_a_tutor_waits_in_proportion_to_the_loss(small):
    # Stopping pays 2. Showing node 3 makes it 2, 2 or 10, for 1 less; node 6 cannot change it.
    table = mouselab.solve(env=small, belief="0 2 0 _ -2 -8 -8")
    assert table.select("action", "q", "loss", "wait", "best").rows() == [
        (3, 3, 0, 0, True),
        (7, 2, 1, 12, False),
    ]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ([], 3**2 * 4**4),
        (["--forward-only"], (1 + 2 * 16) ** 2),
        (["--trials", "trials.json"], 2 * 2**6 - 2**5),
    ],
)
def test_the_tutors_map_covers_every_belief_that_can_arise(run, small, flags, count):
    saved([{"stateRewards": TRUTH}, {"stateRewards": [*TRUTH[:-1], 0]}], "trials.json")
    run("solve", "--tutor", "tutor.json", *flags)
    found, belief = json.loads(Path("tutor.json").read_text()), "0 2 8 _ _ _ _"
    assert len(found) == count
    expected = q_of(mouselab.solve(env=small, belief=belief, forward_only="--forward-only" in flags))
    assert found[belief] == pytest.approx({str(action): value for action, value in expected.items()})


def test_with_a_distance_cost_the_last_click_is_part_of_the_belief(cli):
    env = saved(BREADTH_FIRST)
    near, far = (
        q_of(mouselab.solve(env=env, distance_cost=1, belief=f"0 2 2 _ _ _ _ @{last}")) for last in (1, 2)
    )
    assert near[3] - far[3] == pytest.approx(5**0.5 - 1)
    cli("mouselab", "solve", "--env", env, "--distance-cost", 1, "--tutor", "tutor.json")
    assert json.loads(Path("tutor.json").read_text())["0 2 2 _ _ _ _ @2"]["3"] == pytest.approx(far[3])


def test_q_writes_a_row_for_each_legal_action_and_samples_agree(run):
    Path("beliefs.txt").write_text(f"{BLANK}\r\n0 2.0 -8 _ _ _ 8\r\n")
    flags = "--beliefs", "beliefs.txt", "--policy", "best_first", "--aspiration", 6
    run("q", *flags, "--out", "exact.csv")
    run("q", *flags, "--samples", 4000, "--out", "sampled.parquet")
    exact, sampled = pl.read_csv("exact.csv"), pl.read_parquet("sampled.parquet")
    assert exact.columns == ["state", "action", "q"]
    assert exact.drop("q").rows() == [(BLANK, a) for a in range(1, 8)] + [
        ("0 2.0 -8 _ _ _ 8", a) for a in (3, 4, 5, 7)
    ]
    assert ((exact["q"] - sampled["q"]).abs() <= 4 * sampled["se"]).all()
    assert sampled.filter(action=7)["se"].to_list() == [0, 0]


def test_a_solve_that_is_too_large_is_refused_and_a_belief_that_shows_more_is_not(cli):
    message = cli("mouselab", "solve", "--max-memory", 0.01, "--out", "q.csv", status=2).err
    assert "1.03e+7 beliefs (0.0827 GB), and the limit is 0.01 GB" in message
    assert "playout mouselab train" in message
    assert not Path("q.csv").exists()
    assert "--samples" in cli("mouselab", "q", "--policy", "random", "--max-memory", 0.01, status=2).err
    beliefs = [f"0 {value} {value} _ _ " + f"{value} {value} {value} {value} " * 3 for value in (8, -8)]
    together = mouselab.solve(belief="\n".join(beliefs), max_memory=0.01)
    assert together.equals(pl.concat(mouselab.solve(belief=belief) for belief in beliefs))


def test_a_tree_too_large_to_solve_can_be_played():
    myopic, blind = (
        mouselab.simulate(env="large_increasing", policy=name, repeats=500) for name in ("myopic", "bmps")
    )
    assert myopic["util"].mean() > blind["util"].mean() + 10


def test_simulate_plays_each_trial_and_pays_either_stop_reward(small):
    trials = saved(
        [{"trial_id": "a", "stateRewards": TRUTH}, {"trial_id": "007", "stateRewards": TRUTH}], "t.json"
    )
    settings = {"env": small, "trials": trials, "policy": "breadth_first", "depth_limit": 1}
    table = mouselab.simulate(**settings)
    assert table.columns == ["util", "observations", "trial_id"]
    assert table.rows() == [(2 - 2, 2, "a")] * 30 + [(2 - 2, 2, "007")] * 30
    assert set(mouselab.simulate(**settings, term_belief=False)["util"]) == {2 + (8 + 0) / 2 - 2}
    assert set(mouselab.simulate(**settings, term_belief=False, one_path=True)["util"]) == {
        2 + 8 - 2,
        2 + 0 - 2,
    }


def test_simulate_summarises_fresh_draws(run, small):
    found = json.loads(run("simulate", "--json").out)
    assert found["episodes"] == 10_000
    assert found["ci95"][0] < mouselab.solve(env=small)["value"][0] < found["ci95"][1]


def test_yoked_rollouts_follow_each_click_on_the_true_values(small):
    rows = saved_rows([trial([5, 2]), trial([], trial_id=8)])
    table = mouselab.yoked(rows, env=small, policy="breadth_first", depth_limit=1, repeats=2)
    first = [(7, BLANK, 0.0), (7, BLANK, -1.0), (7, "0 _ _ _ _ -8 _", 7.0)]
    assert table.select("trial_id", "s", "q").rows() == first * 2 + [(8, BLANK, 0.0)] * 2
    assert table["repeat"].to_list() == [0, 0, 0, 1, 1, 1, 0, 1]
    assert table["a"].gather([1, 2, 4, 5]).to_list() == [5, 2, 5, 2]
    assert set(table["a"].gather([0, 3, 6, 7])) <= {1, 4}
    for row in table.iter_rows(named=True):
        features = mouselab.features(env=small, belief=row["s"])
        expected = [features["term_reward"][-1], *features.filter(action=row["a"]).select(PHI).row(0), 0]
        assert [value for name, value in row.items() if name.startswith("phi_")] == expected


def test_yoked_goes_on_from_its_shards_with_any_number_of_workers(run, small, monkeypatch):
    monkeypatch.setattr(rollouts, "_ROWS_PER_SHARD", 400)
    rows = saved_rows([trial([1 + pid, 6], pid=pid) for pid in range(3)])
    unbroken, features, calls = mouselab.yoked(rows, env=small, policy="random"), rollouts.features_of, []
    assert len(unbroken) == 3 * 3 * 300

    def interrupted_at_the_fifth(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return features(*arguments)

    monkeypatch.setattr(rollouts, "features_of", interrupted_at_the_fifth)
    run("yoked", rows, "--policy", "random", status=130)
    assert not Path("yoked.parquet").exists()
    assert "another policy" in run("yoked", rows, "--policy", "myopic", status=2).err
    run("yoked", rows, "--policy", "random", "--workers", 2)
    assert pl.read_parquet("yoked.parquet").equals(unbroken)
    assert len(calls) == 9 + 1


def test_compare_counts_clicks_and_draws_them(run):
    rows = saved_rows([trial([5, 2], score=8), trial([2], score=9)])
    flags = "--policy", "breadth_first", "--depth-limit", 1, "--picture", "clicks.png", "--json"
    found = json.loads(run("compare", rows, *flags).out)
    table = pl.DataFrame(found["table"])
    assert table["people"].to_list() == [0, 1, 0, 0, 0.5, 0]
    assert table["people_first"].to_list() == [0, 0.5, 0, 0, 0.5, 0]
    assert table["policy"].to_list() == [1, 0, 0, 1, 0, 0]
    assert found["mean_score"] == {"people": 8.5, "policy": 4}
    assert imread("clicks.png").std() > 0


def test_the_picture_of_a_belief_shows_each_q(run):
    run("solve", "--belief", "0 2 0 _ -2 -8 -8", "--picture", "q.svg")
    assert all(
        f"<!-- {label} -->" in Path("q.svg").read_text() for label in ("3.00", "stop", "2.00", "+2", "-8")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["q", "--policy", "best"], "policy should be a run, a file or one of optimal"),
        (["q", "--policy", "myopic", "--pruning", -5], "pruning is a setting of depth_first"),
        (["solve", "--distance-cost", 1], "needs the layout of a structure file"),
        (["solve", "--depth-cost", -1], "a click can cost -1"),
        (["solve", "--picture", "q.doc"], "expected the name of a picture"),
        (["solve", "--tutor", "env.json"], "is also an input"),
        (["solve", "--priors", "constant"], "there is no environment 'constant'"),
        (["simulate", "--one-path"], "needs --no-term-belief"),
        (["fit", "people.csv", "--out", "people.csv"], "is also the input"),
        (["fit", "people.csv", "--folds", 1], "folds should be 2 or more"),
    ],
)
def test_bad_settings_exit_with_2(run, arguments, message):
    saved_rows([trial([1])])
    assert message in run(*arguments, status=2).err
    assert sorted(path.name for path in Path().iterdir()) == ["env.json", "people.csv"]
