import json
import random

import pytest
from scipy.stats import binomtest

from playout.domains.text.labelling.answers import Answer, Question
from playout.domains.text.labelling.summary import summarize, win_rate

RESPONSES = ("a", "bb", "ccc", "dddd")


def answer(number, choice, name="Ana", shown=(0, 1, 2, 3), verdict="best", responses=RESPONSES):
    question = Question(f"prompt {number}", responses[: len(shown)])
    return Answer(number, question, name, False, list(shown), verdict, choice, None, 2.0)


def labelled(habit, rng, count=80, name="Ana"):
    """`habit` chooses, given the order shown."""
    orders = [rng.sample(range(4), 4) for _ in range(count)]
    return [answer(number, habit(shown), name, shown) for number, shown in enumerate(orders)]


def test_agreement_is_counted_between_labellers_and_within_one():
    given = [answer(0, 1), answer(0, 1, "Bo"), answer(1, 2), answer(1, 3, "Bo"), answer(2, 0), answer(2, 0)]
    given += [answer(3, 0), answer(3, None, "Bo", verdict="same"), answer(4, None, "Bo", verdict="skip")]
    found = summarize(given)
    assert [(x.value, x.cases, x.chance) for x in found.agreement] == [(0.5, 2, 0.25), (1, 1, 0.25)]
    assert [(x.name, x.labels, x.agreement.value) for x in found.labellers] == [
        ("Ana", 5, 0.5),
        ("Bo", 3, 0.5),
    ]
    assert str(found).startswith("8 labels by Ana (5), Bo (3): 7 chosen, 1 about the same, 1 skipped\n")
    assert json.loads(json.dumps(found.as_dict()))["labellers"][0]["agreement"]["cases"] == 2


def test_a_habit_is_laid_at_the_door_of_whoever_has_it():
    rng = random.Random(0)
    habits = {
        "first": lambda shown: shown[0],
        "longest": lambda shown: 3,
        "fair": lambda shown: rng.randrange(4),
    }
    found = summarize([x for name, habit in habits.items() for x in labelled(habit, rng, name=name)])
    more = {x.name: [lean for lean in x.leans if "more" in lean] for x in found.labellers}
    assert more == {
        "first": ["Picks the first shown more often"],
        "longest": ["Picks the longest more often"],
        "fair": [],
    }


def test_fair_labellers_are_seldom_accused():
    rng = random.Random(1)
    trials = [summarize(labelled(lambda shown: rng.randrange(4), rng, 40)).biases for _ in range(200)]
    assert sum(any(bias.lean for bias in biases[:4]) for biases in trials) <= 10
    assert sum(biases[4].lean != 0 for biases in trials) <= 10


def test_chance_allows_for_responses_of_equal_length():
    given = [answer(0, 0, responses=("aa", "bb", "c", "d")), answer(1, 0, responses=("a", "b", "c", "d"))]
    assert summarize(given).biases[-1][:5] == ("Picks the longest", 1, None, 0.5, 1)


def test_the_win_rate_has_the_exact_interval_and_ties_are_half_a_win():
    given = [answer(n, int(n >= 30), shown=(n % 2, 1 - n % 2)) for n in range(40)]
    found = win_rate(given)
    assert (found.value, found.lean) == (0.75, 1)
    assert found.interval == pytest.approx(tuple(binomtest(30, 40).proportion_ci()))
    assert win_rate(given * 3).interval == pytest.approx(
        found.interval
    )  # no more prompts, so no more evidence
    ties = [answer(50 + n, None, shown=(0, 1), verdict=x) for n, x in enumerate(["same", "bad", "skip"] * 5)]
    assert win_rate(given + ties).value == pytest.approx(35 / 50)
    assert win_rate([]) is None
