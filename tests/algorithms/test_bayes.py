import json
import math

import pytest

from playout.algorithms.bayes import BayesianSearch, Trial, Trials
from playout.errors import NonFiniteError
from tests.toys import learn

pytest.importorskip("optuna")

BOX = [(-100.0, 100.0), (0.0, 1.0)]


def hill(point):
    return -(((point[0] - 30) / 100) ** 2) - (point[1] - 0.25) ** 2


def search(**options):
    return BayesianSearch(BOX, lambda best: None, **options)


def advance(search, trials):
    learn(Trials(search, lambda point, rng: hill(point)), search, trials)
    return search


def test_finds_a_known_optimum_quietly(capfd):
    best = advance(search(seed=0, startup=6), 16).best
    assert best.point[0] == pytest.approx(30, abs=2)
    assert best.point[1] == pytest.approx(0.25, abs=0.02)
    assert capfd.readouterr() == ("", "")


def test_a_resumed_search_equals_an_unbroken_one():
    unbroken = advance(search(seed=1, startup=3), 4)
    resumed = search(seed=1, startup=3)
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    assert advance(resumed, 2).trials == advance(unbroken, 2).trials


def test_guesses_come_first_and_then_the_seed_decides():
    one, other = (advance(search(seed=seed, guesses=[(0, 1)]), 3).trials for seed in (1, 2))
    assert one[0].point == other[0].point == [0.0, 1.0]
    assert len({tuple(trial.point) for trial in one[1:] + other[1:]}) == 4


def test_a_value_that_is_not_finite_is_refused():
    with pytest.raises(NonFiniteError, match=r"nan at \[0, 1\]"):
        search(seed=0).update(Trial([0, 1], math.nan), 0, None)


def test_the_best_point_so_far_is_adopted_after_each_trial_and_on_resuming():
    adopted, guesses = [], [(0, 1), (30, 0.25), (0, 0)]
    first, second = (BayesianSearch(BOX, adopted.append, seed=0, guesses=guesses) for _ in range(2))
    second.load_state_dict(advance(first, 3).state_dict())
    assert adopted == [[0, 1], [30, 0.25], [30, 0.25], [30, 0.25]]
