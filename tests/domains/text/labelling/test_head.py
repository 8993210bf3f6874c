import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout.domains.text.labelling.head import Choices, Head, cross_validated
from playout.domains.text.labelling.schedule import Schedule


@given(st.integers(1, 500), st.integers(0, 5000), st.integers(1, 300))
def test_the_schedule_is_the_papers(first, later, steps):
    schedule = Schedule(first, first + later, steps)
    for step in range(steps):
        paper = first + later * (1 - (1 - step / steps) ** 2)
        assert schedule.fitted(step) <= schedule.needed(step) <= schedule.wanted(step) + 1
        assert step == steps - 1 or paper - 1e-6 <= schedule.needed(step) < paper + 1
    assert schedule.fitted(steps - 1) == schedule.needed(steps - 1) == first + later


def test_there_are_twenty_fits_evenly_spaced_in_labels():
    assert list(Schedule(20, 400, 1000).fits.values()) == list(range(20, 401, 20))


def labelled(rng, count, truth):
    """Questions of 2 to 4 responses, labelled without error."""
    features = [torch.randn(2 + n % 3, len(truth), generator=rng) for n in range(count)]
    return features, [int((x @ truth).argmax()) for x in features]


def test_the_fit_is_the_posteriors_mode_and_the_information_comes_from_its_curvature(rng):
    features, best = labelled(rng, 30, torch.tensor([1.0, -2, 0]))
    best[0] = None
    head = Head(Choices.of(features, best))

    def loss(weights, x, index):
        logs = (x.double() @ weights).log_softmax(0)
        return -logs.mean() if index is None else -logs[index]

    def posterior(weights):
        return sum(map(loss, [weights] * 30, features, best)) + (weights / head.scale).square().sum() / 2

    assert torch.func.grad(posterior)(head.weights).abs().max() < 1e-2
    before = torch.autograd.functional.hessian(posterior, head.weights)
    for x, found in zip(features[:3], head.information(Choices.of(features[:3], [None] * 3)), strict=True):
        more = torch.autograd.functional.hessian(lambda w, x=x: loss(w, x, 0), head.weights)
        assert found == pytest.approx(float((before + more).logdet() - before.logdet()) / 2)


def test_a_question_is_worth_most_if_it_turns_on_what_no_label_has_settled():
    known, unknown = torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([[0, 1.0], [0, 0]])
    head = Head(Choices.of([known] * 40 + [unknown], [0] * 41))
    found = head.information(Choices.of([torch.ones(2, 2), known, unknown], [None] * 3))
    assert 0 == found[0] < found[1] < found[2]


def test_features_that_tell_nothing_give_no_reward():
    head = Head(choices := Choices.of([torch.ones(4, 3)] * 5, [0] * 5))
    assert (head.weights.tolist(), choices.hits(head.weights).tolist()) == ([0] * 3, [0.25] * 5)


def test_cross_validation_finds_a_real_rule_and_is_not_fooled_by_repeats_of_noise(rng):
    real = Choices.of(*labelled(rng, 120, torch.ones(8)))
    few, many = (cross_validated(real, torch.arange(120), among).mean() for among in (5, None))
    assert few < 0.8 < many

    features, _ = labelled(rng, 90, torch.ones(200))
    noise = Choices.of(features * 2, [0] * 180)
    chance = (1 / 2 + 1 / 3 + 1 / 4) / 3
    assert noise.hits(Head(noise).weights).mean() > 0.9
    assert cross_validated(noise, torch.arange(180) % 90).mean() < chance + 3 * math.sqrt(0.25 / 90)
