import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout import get_vector
from playout.algorithms.es import ES, lasso, ranked, ridge

SLOPE = torch.tensor([3.0, 0.0, -1.0, 0.0, 0.5, 0.0])
PLAIN = {"directions": 12, "shaping": "none", "optimizer": "momentum", "learning_rate": 1.0}


def strategy_of(settings, start=(0.0,) * 6):
    return ES(torch.nn.ParameterList([torch.tensor(start)]), **settings)


def tell(strategy, population, returns, step=0):
    return strategy.update((population, returns), step, None)


def step(settings, objective=lambda x: x @ SLOPE + 7):
    """With plain ascent at a rate of 1 from zero, where the centre lands is the estimate."""
    strategy = strategy_of(settings)
    population = strategy.ask(0)
    metrics = tell(strategy, population, objective(population.vectors))
    return get_vector(strategy.module), population, metrics


@pytest.mark.parametrize("differences", ["antithetic", "forward"])
@pytest.mark.parametrize(
    ("gradient", "directions", "error"),
    [("least-squares", 6, 1e-3), ("ridge", 50, 0.1), ("lasso", 50, 0.02), ("monte-carlo", 20_000, 0.08)],
)
def test_each_estimator_finds_the_slope_of_a_plane(differences, gradient, directions, error):
    settings = dict(PLAIN, differences=differences, gradient=gradient, directions=directions)
    found, *_ = step(dict(settings, penalty=1e-4) if gradient == "lasso" else settings)
    assert found.tolist() == pytest.approx(SLOPE.tolist(), abs=error)


def test_antithetic_pairs_cancel_curvature_and_forward_differences_do_not():
    def bowl(x):
        return x @ SLOPE - 5 * x.square().sum(1)

    exact = dict(PLAIN, gradient="least-squares")
    assert (step(exact, bowl)[0] - SLOPE).norm() < 1e-4
    assert (step(dict(exact, differences="forward"), bowl)[0] - SLOPE).norm() > 0.5


def test_ridge_solves_the_normal_equations_and_lasso_finds_a_sparse_slope_from_few_directions(rng):
    offsets, slope = torch.randn(25, 60, generator=rng), torch.zeros(60)
    slope[[3, 40]] = torch.tensor([2.0, -1.0])
    gains = offsets @ slope
    primal = torch.linalg.solve(offsets.T @ offsets + 3 * torch.eye(60), offsets.T @ gains)
    torch.testing.assert_close(ridge(offsets, gains, 3), primal, atol=1e-4, rtol=0)
    assert lasso(offsets, gains, 0.02).nonzero()[:, 0].tolist() == [3, 40]


def test_equal_returns_share_a_rank_and_move_nothing():
    assert ranked(torch.tensor([5.0, 1, 5, 9, -1e9])).tolist() == [
        0.125,
        -0.25,
        0.125,
        0.5,
        -0.5,
    ]
    for shaping in ("ranked", "standardized"):
        assert not step({"shaping": shaping}, lambda x: torch.ones(len(x)))[0].any()


@given(st.floats(0.1, 100), st.floats(-100, 100), st.sampled_from(["ranked", "standardized"]))
def test_shaped_returns_have_no_unit(scale, shift, shaping):
    settings = dict(PLAIN, shaping=shaping)
    rescaled = step(settings, lambda x: scale * (x @ SLOPE).double() + shift)[0]
    torch.testing.assert_close(rescaled, step(settings)[0], atol=1e-3, rtol=0)


def test_the_top_directions_are_those_with_the_best_side():
    returns = torch.tensor([1.0, -9, 4, 0, 8, 3])
    found, population, _ = step(dict(PLAIN, directions=3, top_directions=1), lambda x: returns)
    torch.testing.assert_close(found, (-9 - 8) / 2 * population.offsets[1] / 0.1**2)


def test_a_failed_evaluation_takes_its_partner_with_it():
    returns = torch.tensor([torch.nan, 2, 4, 1e6, 1, torch.inf])
    strategy = strategy_of(dict(PLAIN, directions=3))
    population = strategy.ask(0)
    assert tell(strategy, population, returns) == {"failed": pytest.approx(2 / 3)}
    assert not strategy.center.any(), "a third is too few"
    returns[5] = 0
    assert tell(strategy, population, returns)["best_return"] == 4
    torch.testing.assert_close(
        strategy.center, (0.5 * population.offsets[1] + 2 * population.offsets[2]) / 0.02
    )


@pytest.mark.parametrize("differences", ["antithetic", "forward"])
@pytest.mark.parametrize("share_seed", [True, False])
def test_partners_meet_the_same_luck_so_that_it_cancels(differences, share_seed):
    settings = dict(PLAIN, differences=differences, share_seed=share_seed)
    strategy = strategy_of(settings)
    population = strategy.ask(0)
    luck = torch.tensor([seed % 1000 for seed in population.seeds], dtype=torch.float64)
    tell(strategy, population, population.vectors @ SLOPE + luck)
    assert len(set(population.seeds)) == (1 if share_seed else 12)
    torch.testing.assert_close(strategy.center, step(settings)[0], atol=1e-3, rtol=0)


def test_momentum_and_adam_take_the_steps_that_they_are_defined_by():
    exact = dict(PLAIN, gradient="least-squares", momentum=0.75)
    strategy = strategy_of(exact)
    for seed in range(2):
        tell(strategy, population := strategy.ask(seed), population.vectors @ SLOPE)
    torch.testing.assert_close(strategy.center, (0.25 + 0.4375) * SLOPE, atol=1e-4, rtol=0)
    assert step(dict(exact, optimizer="adam"))[0][::2].tolist() == pytest.approx([1, -1, 1], abs=1e-4)


def test_relative_noise_follows_the_size_of_the_first_weights():
    settings = {"directions": 5000, "sigma": 0.5, "relative_noise": True}
    spread = strategy_of(settings, [0.0, -2.0]).ask(0).offsets.std(0)
    assert spread.tolist() == pytest.approx([0.005, 1.005], rel=0.05)


def test_it_reaches_a_known_optimum():
    strategy = strategy_of({"learning_rate": 0.2, "decay_over": 200})
    for seed in range(200):
        tell(strategy, population := strategy.ask(seed), -(population.vectors - SLOPE).square().sum(1), seed)
    torch.testing.assert_close(strategy.center, SLOPE, atol=0.01, rtol=0)
