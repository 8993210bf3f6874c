"""The probability of an action under a two-stage model, with its gradient.

Where nodes are dropped, a click's probability is a mean over the 2ⁿ sets that may be kept. With
rates r = exp(h − hᵢ), a softmax is a race of exponential clocks, so for nodes kept with chances k

    P(i) = kᵢ ∫ exp(−t) ∏ⱼ (1 − kⱼ (1 − exp(−rⱼ t))) dt,   over j ≠ i.

The trapezoid rule in log t gives this to 1e-8. As t doubles, each exponential is the last one squared.
"""

import math
from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import Array
from playout.domains.mouselab.kernels.jit import inlined, kernel, routine, signed

LAPSE, Q_STOP, BETTER, BETTER_AT, PRUNE, PRUNE_AT, LIMIT, LIMIT_AT, WEIGHTS = range(9)
"""Places in a vector of parameters. From WEIGHTS on come those of `Terms.select`, then of `Terms.stop`."""

_ROOM = ("rate", "fired", "keep", "good", "shallow", "by_score", "by_keep")
CLICK = np.dtype([("node", "i8"), *((name, "f8") for name in _ROOM)])


class Terms(NamedTuple):
    """What a model knows of B beliefs. An array that it has no use for is [B, 0]."""

    legal: Array
    """Bool [B, n]"""
    select: Array
    """[B, n, S], what is weighed and summed to a node's h."""
    stop: Array
    """[B, T], the same for the logit of stopping."""
    q: Array
    """[B, n], the Q of each click less that of stopping."""
    values: Array
    """[B, n], what pruning goes by."""
    depths: Array
    """[B, n], what a depth limit goes by."""
    sums: Array
    """[B, G], ascending: what a path can be worth."""
    reaching: Array
    """[B, G], the chance that the leading path is worth that much or more."""


class Room(NamedTuple):
    clicks: Array
    """[n] of CLICK, the legal ones."""
    slope: Array
    """[K], the gradient of a probability, and before that of the second stage's."""
    stop_slope: Array
    """[K], that of the logit of stopping."""


def room_for(terms: Terms, parameters: Array) -> Room:
    return Room(np.zeros(terms.legal.shape[1], CLICK), *np.zeros((2, parameters.shape[1])))


@kernel
def log_likelihoods(
    terms: Terms,
    room: Room,
    beliefs: Array,
    actions: Array,
    counts: Array,
    problems: Array,
    parameters: Array,
    logliks: Array,
    slopes: Array,
) -> None:
    """Add to `logliks` [P] and their `slopes` [P, K] at `parameters` [P, K].

    `problems` [P, 3] has a row of `counts` [F, D], and where a range of the D decisions begins and ends.
    """
    for problem in range(len(problems)):
        for row in range(problems[problem, 1], problems[problem, 2]):
            count = counts[problems[problem, 0], row]
            if count:
                p = max(_probability(terms, room, beliefs[row], actions[row], parameters[problem]), 1e-100)
                logliks[problem] += count * math.log(p)
                for k in range(len(room.slope)):
                    slopes[problem, k] += count / p * room.slope[k]


@kernel
def probabilities(terms: Terms, room: Room, beliefs: Array, parameters: Array, probs: Array) -> None:
    """Fill in the legal actions of `probs` [E, n + 1], for `beliefs` [E] and `parameters` [E, K]."""
    stop = terms.legal.shape[1]
    for row in range(len(beliefs)):
        for action in range(stop + 1):
            if action == stop or terms.legal[beliefs[row], action]:
                probs[row, action] = _probability(terms, room, beliefs[row], signed(action), parameters[row])


@routine
def _probability(terms: Terms, room: Room, belief: int, action: int, x: Array) -> float:
    """This also fills in `room.slope`."""
    clicks, count, stops = room.clicks, signed(0), action == terms.legal.shape[1]
    for node in range(terms.legal.shape[1]):
        if terms.legal[belief, node]:
            clicks[count].node = node
            if node == action:  # the chosen one comes first
                clicks[count].node, clicks[0].node = clicks[0].node, node
            count += 1
    for k in range(len(x)):
        room.slope[k] = room.stop_slope[k] = 0.0
    if not count:
        return 1.0
    s = _logistic(_stop_logit(terms, belief, clicks[:count], x, room.stop_slope))
    second = _second_stage(terms, belief, clicks[:count], stops, x, room.slope)
    lapse, meant, chance = x[LAPSE], s * stops + (1 - s) * second, 1 / (count + 1)
    for k in range(len(x)):
        room.slope[k] = (1 - lapse) * (1 - s) * (room.slope[k] + s * (stops - second) * room.stop_slope[k])
    room.slope[LAPSE] = chance - meant
    return lapse * chance + (1 - lapse) * meant


@inlined
def _logistic(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


@inlined
def _stop_logit(terms: Terms, belief: int, clicks: Array, x: Array, slope: Array) -> float:
    logit, first = 0.0, WEIGHTS + terms.select.shape[2]
    for k in range(terms.stop.shape[1]):
        slope[first + k] = terms.stop[belief, k]
        logit += x[first + k] * terms.stop[belief, k]
    if terms.q.shape[1]:
        best, total = -np.inf, 0.0
        for i in range(len(clicks)):
            best = max(best, terms.q[belief, clicks[i].node])
        for i in range(len(clicks)):
            q = terms.q[belief, clicks[i].node]
            weight = math.exp(x[Q_STOP] * (q - best))
            total += weight
            slope[Q_STOP] -= weight * q
        slope[Q_STOP] /= total
        logit -= x[Q_STOP] * best + math.log(total)
    if terms.sums.shape[1]:
        sums, reaching, k = terms.sums[belief], terms.reaching[belief], 0
        while k + 1 < len(sums) and sums[k + 1] <= x[BETTER_AT]:
            k += 1
        between = k + 1 < len(sums) and sums[k] <= x[BETTER_AT]
        fall = (reaching[k + 1] - reaching[k]) / (sums[k + 1] - sums[k]) if between else 0.0
        slope[BETTER], slope[BETTER_AT] = reaching[k] + fall * (x[BETTER_AT] - sums[k]), x[BETTER] * fall
        logit += x[BETTER] * slope[BETTER]
    return logit


@inlined
def _second_stage(terms: Terms, belief: int, clicks: Array, stops: bool, x: Array, slope: Array) -> float:
    """The chance of choosing the first of `clicks`, or if `stops` of dropping them all."""
    prunes, limits = terms.values.shape[1] > 0, terms.depths.shape[1] > 0
    if not (prunes or limits):
        return 0.0 if stops else _choose(terms, belief, clicks, False, x, slope)
    p = 1.0
    for i in range(len(clicks)):
        click = clicks[i]
        click.good = _logistic(x[PRUNE] * (terms.values[belief, click.node] - x[PRUNE_AT])) if prunes else 1.0
        click.shallow = (
            _logistic(x[LIMIT] * (x[LIMIT_AT] - terms.depths[belief, click.node])) if limits else 1.0
        )
        click.keep = min(click.good * click.shallow, 1 - 1e-12)
        p *= 1 - click.keep
    if not stops:
        p = _choose(terms, belief, clicks, True, x, slope)
    for i in range(len(clicks)):
        click = clicks[i]
        by_log_keep = click.keep * (-p / (1 - click.keep) if stops else click.by_keep)
        if prunes:
            slope[PRUNE] += by_log_keep * (1 - click.good) * (terms.values[belief, click.node] - x[PRUNE_AT])
            slope[PRUNE_AT] -= by_log_keep * (1 - click.good) * x[PRUNE]
        if limits:
            room = x[LIMIT_AT] - terms.depths[belief, click.node]
            slope[LIMIT] += by_log_keep * (1 - click.shallow) * room
            slope[LIMIT_AT] += by_log_keep * (1 - click.shallow) * x[LIMIT]
    return p


@routine
def _choose(terms: Terms, belief: int, clicks: Array, drops: bool, x: Array, slope: Array) -> float:
    select, own, total = terms.select, clicks[0].node, 1.0
    clicks[0].rate = 1.0
    for i in range(1, len(clicks)):
        lead = 0.0
        for k in range(select.shape[2]):
            lead += x[WEIGHTS + k] * (select[belief, clicks[i].node, k] - select[belief, own, k])
        clicks[i].rate = math.exp(min(lead, 300.0)) if lead else 1.0
        total += clicks[i].rate
    p = _race(clicks, total) if drops else 1 / total
    for i in range(1, len(clicks)):
        by_score = clicks[i].by_score if drops else -p * p * clicks[i].rate
        for k in range(select.shape[2]):
            slope[WEIGHTS + k] += by_score * (select[belief, clicks[i].node, k] - select[belief, own, k])
    return p


@inlined
def _race(clicks: Array, rates: float) -> float:
    """The integral, and its derivatives by each click's chance to be kept and each rival's h."""
    own, total = clicks[0], 0.0
    for i in range(len(clicks)):
        clicks[i].by_keep = clicks[i].by_score = 0.0
    for half in range(2):
        time = 2 ** (half / 2) * 1e-4 / min(rates, 1e4)
        width = time * math.log(2)  # twice its own, for the points before it
        for i in range(len(clicks)):
            clicks[i].fired = -math.expm1(-time * clicks[i].rate)
        while time < 24:
            area = width * (1 - own.fired)
            for i in range(1, len(clicks)):
                area *= 1 - clicks[i].keep * clicks[i].fired
            for i in range(1, len(clicks)):
                rival = clicks[i]
                others = own.keep * area / (1 - rival.keep * rival.fired)
                rival.by_keep -= others * rival.fired
                rival.by_score -= others * rival.keep * (1 - rival.fired) * rival.rate * time
                rival.fired *= 2 - rival.fired
            own.fired *= 2 - own.fired
            total, width, time = total + area, time * math.log(2), 2 * time
    own.by_keep = total
    return own.keep * total
