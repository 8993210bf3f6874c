"""How often each interval that Playout prints holds the truth, and how often a gain is claimed falsely.

Every figure comes from the function that the commands call, on simulated results whose truth is known.
The targets are 93% coverage or more, and 3.5% false claims or fewer.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playout.core.intervals import (
    Interval,
    correlation_gain_interval,
    correlation_interval,
    gain_interval,
    mean_interval,
)
from playout.domains.slate.estimates import conclude
from playout.domains.slate.metrics import doubly_robust
from playout.parallel.ranks import derive_seed

COVERAGE, FALSE_CLAIMS, PROBLEMS = 0.93, 0.035, (10, 30, 100, 1000)
Values = NDArray[np.float64]
Rng = np.random.Generator
Draw = Callable[[Rng, int], Values]


class World(NamedTuple):
    figure: str
    name: str
    truth: float
    interval: Callable[[Rng, int], Interval | None]
    """Of one simulated experiment on so many problems."""
    sizes: tuple[int, ...] = PROBLEMS


CENTRED: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "Student's t, 3 degrees": lambda rng, n: rng.standard_t(3, n),
    "exponential": lambda rng, n: rng.exponential(size=n) - 1,
    "lognormal": lambda rng, n: rng.lognormal(size=n) - np.exp(0.5),
    "Pareto, index 3": lambda rng, n: rng.pareto(3, n) - 0.5,
}


def passes(rng: Rng, chance: float | Values, n: int) -> Values:
    return 1.0 * (rng.random(n) < chance)


def repeats(rng: Rng, n: int, uneven: bool = False) -> NDArray[np.int64]:
    """Each episode's problem. Uneven counts follow Zipf's law, as queries do."""
    return np.arange(n).repeat(rng.zipf(2, n).clip(max=50) if uneven else 8)


def means() -> Iterator[World]:
    """Mean return, success, accuracy, reward, bytes saved, log-likelihood, and the mean over seeds."""
    figure = "a mean"
    for name, draw in CENTRED.items():
        yield World(figure, name, 0, lambda rng, n, draw=draw: mean_interval(draw(rng, n)))
    for p in (0.002, 0.018, 0.1, 0.5, 0.99):
        yield World(figure, f"success {p:.1%}", p, lambda rng, n, p=p: mean_interval(passes(rng, p, n)))
    yield World(
        figure, "500, but 1% fail at 100", 496, lambda rng, n: mean_interval(500 - 400 * passes(rng, 0.01, n))
    )
    yield World(figure, "a few seeds", 0, lambda rng, n: mean_interval(rng.normal(size=n)), (2, 3, 5))

    def repeated(rng: Rng, n: int, uneven: bool) -> Interval | None:
        problem = repeats(rng, n, uneven)
        return mean_interval(CENTRED["lognormal"](rng, n)[problem] + rng.normal(size=len(problem)), problem)

    def repeated_passes(rng: Rng, n: int, uneven: bool) -> Interval | None:
        problem = repeats(rng, n, uneven)
        return mean_interval(passes(rng, rng.beta(0.1, 1.9, n)[problem], len(problem)), problem)

    for uneven, how in enumerate(("8 times", "unevenly")):
        yield World(figure, f"lognormal, repeated {how}", 0, lambda rng, n, u=uneven: repeated(rng, n, u))
        name = f"success 5%, repeated {how}"
        yield World(figure, name, 0.05, lambda rng, n, u=uneven: repeated_passes(rng, n, u))


def gains() -> Iterator[World]:
    """Over the untrained policy, the reference model, length alone, chance, clang or random clicks."""
    figure = "a gain"

    def shifted(rng: Rng, n: int, draw: Draw, gain: float = 0, uneven: bool = False) -> Interval | None:
        problem = repeats(rng, n, True) if uneven else np.arange(n)
        before = rng.normal(size=len(problem))
        return gain_interval(before + gain - draw(rng, n)[problem], before, problem)

    def flipped(rng: Rng, n: int, won: float, lost: float, worth: float = 1) -> Interval | None:
        lot, same = rng.random(n), passes(rng, 0.5, n)
        ours, theirs = (np.select([lot < won, lot < won + lost], [x, 1 - x], same) for x in (1.0, 0.0))
        return gain_interval(worth * ours, worth * theirs)

    def resampled(rng: Rng, n: int) -> Interval | None:
        problem = repeats(rng, n)
        chance = rng.beta(0.3, 0.7, n)[problem]
        return gain_interval(*(passes(rng, chance, len(problem)) for _ in range(2)), problem)

    for name, draw in CENTRED.items():  # the long tail is of losses, so most samples look like a gain
        yield World(figure, f"none, {name}", 0, lambda rng, n, draw=draw: shifted(rng, n, draw))
    lognormal = CENTRED["lognormal"]
    yield World(figure, "none, repeated unevenly", 0, lambda rng, n: shifted(rng, n, lognormal, uneven=True))
    yield World(figure, "none, success repeated 8 times", 0, resampled)
    for name, (won, lost, worth) in {
        "none, 1% flip": (0.005, 0.005, 1),
        "none, 40% flip": (0.2, 0.2, 1),
        "none, 4% flip, worth 10": (0.02, 0.02, 10),
        "1% won, none lost": (0.01, 0, 1),
        "1% won, worth 10": (0.01, 0, 10),
        "20% won, 5% lost": (0.2, 0.05, 1),
    }.items():
        truth = worth * (won - lost)
        yield World(figure, name, truth, lambda rng, n, x=(won, lost, worth): flipped(rng, n, *x))
    yield World(figure, "half a deviation", 0.5, lambda rng, n: shifted(rng, n, CENTRED["normal"], 0.5))


def correlations() -> Iterator[World]:
    """Of a reward model with ratings."""

    def pair(rng: Rng, n: int, draw: Draw, r: float, repeated: bool = False) -> Interval | None:
        prompt = repeats(rng, n) if repeated else np.arange(n)
        x, noise = (draw(rng, n)[prompt] + repeated * rng.normal(size=len(prompt)) for _ in range(2))
        return correlation_interval(x, r * x + (1 - r * r) ** 0.5 * noise, prompt)

    def rivals(rng: Rng, n: int, draw: Draw) -> Interval | None:
        y = draw(rng, n)
        return correlation_gain_interval(y + draw(rng, n), y + draw(rng, n), y)

    for name, r in itertools.product(("normal", "Student's t, 3 degrees", "lognormal"), (0, 0.6)):
        yield World("Pearson's r", f"{r}, {name}", r, lambda rng, n, x=(CENTRED[name], r): pair(rng, n, *x))
    yield World(
        "Pearson's r", "0.6, repeated", 0.6, lambda rng, n: pair(rng, n, CENTRED["normal"], 0.6, True)
    )
    for name in ("normal", "lognormal"):
        yield World("a gain in r", f"none, {name}", 0, lambda rng, n, x=CENTRED[name]: rivals(rng, n, x))


def lifts() -> Iterator[World]:
    """Of a re-ranker. These judges are unbiased: slate_truth.py measures whether real ones are."""

    def lift(value: Values, baseline: Values, query: NDArray[np.int64]) -> Interval:
        found = conclude(value, baseline, query, np.ones(len(query)), {}).metrics
        return found["lift_low"], found["lift_high"]

    def judges(rng: Rng, n: int) -> tuple[Values, Values, NDArray[np.int64]]:
        """Their shared error is as large as their scatter, as a bootstrap's is."""
        query = repeats(rng, n, uneven=True)
        given = rng.exponential(size=(n, 1))[query] + np.zeros(8)
        error = 0.05 * (rng.normal() + rng.normal(size=8))
        return given - 0.2 * CENTRED["lognormal"](rng, n)[query, None] + error, given, query

    def judged_clicks(rng: Rng, n: int) -> Interval | None:
        value, given, query = judges(rng, n)
        return conclude(value, given, query, np.ones(len(query)), {}).ci95

    def off_policy(rng: Rng, n: int, rate: float) -> Interval:
        """Three items in a uniformly random order, and a model that claims twice the real clicks."""
        first = passes(rng, 1 / 3, n) * 3
        weights = np.stack([first, second := first * passes(rng, 1 / 2, n) * 2, second], 1)
        clicks = passes(rng, rate, 3 * n).reshape(n, 3)
        value = doubly_robust(weights, clicks, np.full((n, 3), 2 * rate))
        return lift(value[:, None], clicks.sum(1, keepdims=True), np.arange(n))

    yield World("a lift", "none, by judges", 0, lambda rng, n: lift(*judges(rng, n)))
    yield World("clicks a list", "by judges", 1, judged_clicks)
    for rate in (0.2, 0.005):  # with fewer lists, too few match for an off-policy estimate to show a lift
        name = f"none, off policy, click rate {rate:.1%}"
        yield World("a lift", name, 0, lambda rng, n, rate=rate: off_policy(rng, n, rate), (1200, 5000))


WORLDS = [*means(), *gains(), *correlations(), *lifts()]
PAST_THE_LIMIT = [
    World("a mean", "lognormal, σ = 2", np.exp(2), lambda rng, n: mean_interval(rng.lognormal(0, 2, n))),
    World(
        "a mean",
        "normal, and 100 more in 1% of problems",
        1,
        lambda rng, n: mean_interval(rng.normal(size=n) + 100 * passes(rng, 0.01, n)),
    ),
]
"""Most of these means lies in values that a small sample seldom holds, and that no method can foresee."""


def rates(world: World, problems: int, trials: int, seed: int = 2) -> tuple[float, float]:
    """The shares of intervals that hold the truth, and that lie above zero."""
    rng = np.random.default_rng(derive_seed(seed, world.figure, world.name, problems))
    low, high = np.array([world.interval(rng, problems) for _ in range(trials)]).T
    return float(np.mean((low <= world.truth) & (world.truth <= high))), float(np.mean(low > 0))


def row(world: World, trials: int) -> list[str]:
    covered, claimed = zip(*(rates(world, problems, trials) for problems in world.sizes), strict=True)
    compares = world.figure.startswith(("a gain", "a lift"))
    missed = min(covered) < COVERAGE or (compares and not world.truth and max(claimed) > FALSE_CLAIMS)
    shares = [", ".join(f"{100 * x:.1f}" for x in each) for each in (covered, claimed * compares)]
    return [world.figure, world.name, ", ".join(map(str, world.sizes)), *shares, "missed" * missed]


if __name__ == "__main__":
    from _timing import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    header = ["Figure", "Truth", "Problems", "Coverage, %", "Gain claimed, %", "Targets"]
    for title, worlds in {"Calibration": WORLDS, "Past the stated limit": PAST_THE_LIMIT}.items():
        print_table(f"{title}, {trials:,} trials each", header, (row(world, trials) for world in worlds))
