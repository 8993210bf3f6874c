"""The lift of new lists: by a judge that training never saw, or off policy if the log allows it."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from playout.core.intervals import gain_interval, mean_interval, with_doubt
from playout.core.types import Episodes
from playout.domains.slate import metrics
from playout.domains.slate.config import Headline
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Lists, Requests, lookup
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.metrics import ENOUGH, MEAN_WEIGHT, Floats
from playout.domains.slate.task import requests_of
from playout.errors import InputError
from playout.trainer.results import Evaluation, Figures

ESTIMATORS = ("ips", "snips", "cascade_ips", "cascade_snips", "doubly_robust")


class Models(NamedTuple):
    judge: Callable[[Lists], Tensor]
    """M opinions of each list's clicks, [B, M]."""
    claim: Callable[[Lists], Tensor]
    """What a model that has not seen these lists' clicks expects of each item, [B, T]."""


class Ranking(NamedTuple):
    actions: Tensor
    """[B, T]"""
    valid: Tensor
    partial: bool = False
    """Whether the other places hold items that the log does not have."""


def ranking_in(requests: Requests, column: str) -> Ranking:
    """The lists that one of `Pool.columns` gives."""
    pool, rows, present = requests.candidates()
    places = lookup(pool.columns[column], rows).where(present, -1)
    steps = torch.arange(int(requests.length.max()), device=rows.device)
    here = (places[:, None] == steps[:, None]) & (steps < requests.length[:, None])[..., None]
    return Ranking(here.long().argmax(2), here.any(2), bool((pool.columns[column] == -2).any()))


def measure_episodes(models: Models, schema: Schema, episodes: Episodes) -> dict[str, Tensor]:
    return measure(models, schema, requests_of(episodes), Ranking(episodes.actions, episodes.valid))


def measure(models: Models | None, schema: Schema, requests: Requests, ours: Ranking) -> dict[str, Tensor]:
    """For each request, what `estimate` needs: [B], [B, M] or [B, k]. With no `models`, only off policy."""
    logged = Ranking(*requests.logged_actions(requests.length))
    shown, grades = requests.pick(*logged[:2]), requests.candidates().clicks

    def wide(steps: Tensor, width: int = schema.k) -> Tensor:
        return pad(steps, (0, width - steps.shape[1]))

    figures = {"clicks": wide(shown.clicks)}
    baseline = ranking_in(requests, "baseline") if "baseline" in requests.pool.columns else logged
    for name, ranking in (("ours", ours), ("given", baseline)):
        actions, valid = (wide(x, logged.valid.shape[1]) for x in ranking[:2])
        lists = requests.pick(actions, valid)
        if models:
            figures[name] = models.judge(lists)
            figures[f"{name}_ndcg"] = metrics.ndcg(lists.clicks, grades, logged.valid)
        if (propensities := requests.pool.propensities) is not None and ranking is not logged:
            places = logged.valid if ranking.partial else valid
            picks, chances = actions.where(valid, -1), lookup(propensities, shown.rows)
            weights = metrics.importance_weights(picks, logged.actions, chances, places, schema.by_position)
            figures[f"{name}_weights"] = pad(weights, (0, schema.k - weights.shape[1]), mode="replicate")
            figures[f"{name}_places"] = wide(places)
            if models:
                figures[f"{name}_claims"] = wide(models.claim(lists))
                figures[f"{name}_fitted"] = wide(models.claim(shown if schema.by_position else lists))
    return figures


def estimate(
    headline: Headline, schema: Schema, requests: Requests, found: Figures, known: Mapping[str, float]
) -> Evaluation:
    """From what `measure` has `found` for `requests`, and the figures `known` of them and their order.

    Of lists that training has seen, it leaves out whatever rests on the evaluator's not knowing their clicks.
    """
    figures, clicks = (
        {"off_policy": False, **known, "named_baseline": "baseline" in requests.pool.columns},
        found["clicks"].sum(1, keepdims=True),
    )
    value, baseline = found.get("ours"), found.get("given")
    if value is not None:
        figures["judge"] = value.mean()
    if requests.shown.all():  # these need logged responses
        figures["logged"] = clicks.mean()
    if figures.get("by_weights") and "baseline" not in requests.pool.columns:
        baseline = clicks  # that judge knows nothing of what the logging ranker knew
    graded = value is not None and "trained_on" not in figures and (requests.shown == requests.count).all()
    if graded and (clicked := ~np.isnan(found["ours_ndcg"])).any():
        figures["ndcg"], figures["given_ndcg"] = (
            found[f"{x}_ndcg"][clicked].mean() for x in ("ours", "given")
        )
    if "ours_weights" in found and "trained_on" not in figures:
        ours, own = _off_policy(schema, requests, found, "ours")
        theirs, other = (
            _off_policy(schema, requests, found, "given") if "given_weights" in found else (clicks, own)
        )
        figures |= own
        possible = ours is not None and theirs is not None
        enough = enough_matches(own) and enough_matches(other)
        if possible and (headline == "off-policy" or (headline == "auto" and enough)):
            figures |= {"off_policy": True, "few_matches": not enough}
            value, baseline = ours, theirs
    if value is None or baseline is None:
        raise InputError(
            "the ranks leave places for items that the log lacks, so only an off-policy estimate could "
            f"judge them. {why_no_off_policy(figures) or 'The baseline matches too few logged lists.'}"
        )
    plain = {name: bool(x) if isinstance(x, bool | np.bool_) else float(x) for name, x in figures.items()}
    return conclude(value, baseline, requests.query.numpy()[found["problem"]], found["length"], plain)


def _off_policy(
    schema: Schema, requests: Requests, found: Figures, name: str
) -> tuple[Floats | None, dict[str, float]]:
    """Each list's doubly robust value, [B, 1], and the figures. Whatever cannot be right is left out."""
    weights, places = found[f"{name}_weights"], found[f"{name}_places"] > 0
    clicks, modelled = found["clicks"] * places, f"{name}_claims" in found
    if modelled:
        claims, fitted = found[f"{name}_claims"], found[f"{name}_fitted"] * places
    else:  # with these, the doubly robust estimate is the self-normalised one
        claims = fitted = places * (weights * clicks).sum(0) / (weights * places).sum(0).clip(1e-300)
    figures = metrics.off_policy_estimates(weights, clicks, claims, fitted, places, schema.by_position)
    missing = metrics.lacks_support(weights, places) or (modelled and _hides_candidates(schema, requests))
    most = places.sum(1).mean() * schema.top
    impossible = {key for key in ESTIMATORS if missing or not 0 <= figures.get(key, 0) <= most}
    value = (
        None
        if "doubly_robust" in impossible
        else metrics.doubly_robust(weights, clicks, claims, fitted)[:, None]
    )
    impossible |= {"ips"} if not figures["effective_sample_size"] else set()
    impossible |= set() if modelled else {"doubly_robust"}
    return value, {key: x for key, x in figures.items() if key not in impossible} | {
        "missing_support": missing
    }


def _hides_candidates(schema: Schema, requests: Requests) -> bool:
    """Whether the last candidate of the lists had rivals, by its propensity, which the log lacks."""
    assert requests.pool.propensities is not None
    whole = requests.shown == requests.count
    last = requests.start + requests.pool.order[requests.start + requests.count - 1]
    return (
        not schema.by_position
        and float((whole & (requests.pool.propensities[last] < 0.99)).float().mean()) > 0.05
    )


def require_propensities(headline: Headline, requests: Requests, source: Path) -> None:
    if headline == "off-policy" and requests.pool.propensities is None:
        raise InputError(
            f"an off-policy estimate needs the chance with which each item was shown, and {source} has "
            "no propensity column. Name it with --propensity-column, or use --headline judge."
        )


def conclude(
    value: Floats, baseline: Floats, query: NDArray[np.int64], lengths: Floats, figures: Mapping[str, float]
) -> Evaluation:
    """`value` and `baseline` [B, M] are M opinions of each new list and of the list that it replaces."""
    lift = {"baseline": float(baseline.mean())} | difference("lift", value, baseline, query)
    lift["lift_shown"] = lift.get("lift_low", 0) > 0 and not doubt(figures)
    known = {name: figure for name, figure in figures.items() if math.isfinite(figure)}
    interval = with_doubt(mean_interval(value.mean(1), query), value.mean(0))
    return Evaluation(len(value), float(value.mean()), interval, float(lengths.mean()), lift | known)


def difference(name: str, value: Floats, baseline: Floats, query: NDArray[np.int64]) -> dict[str, float]:
    gain = value - baseline
    bounds = with_doubt(gain_interval(value.mean(1), baseline.mean(1), query), gain.mean(0))
    return {name: float(gain.mean())} | dict(zip((f"{name}_low", f"{name}_high"), bounds or (), strict=False))


def enough_matches(figures: Mapping[str, float]) -> bool:
    """Whether the logged lists are like enough to the new ones for an off-policy estimate."""
    enough = figures.get("effective_sample_size", 0) >= ENOUGH and not figures.get("missing_support")
    return enough and MEAN_WEIGHT[0] <= figures["mean_weight"] <= MEAN_WEIGHT[1]


def why_no_off_policy(figures: Mapping[str, float]) -> str:
    if figures.get("missing_support"):
        return (
            "There is no off-policy estimate: the propensities do not cover the new lists. The log needs "
            "the candidates that were not shown too, each with some chance, and the right --propensity-kind."
        )
    if "effective_sample_size" in figures and not enough_matches(figures):
        return "Too few logged lists match the new ones for an off-policy estimate."
    return ""


def doubt(figures: Mapping[str, float]) -> str:
    """Why these figures cannot show a lift, if they cannot."""
    if share := figures.get("trained_on"):
        return f"Training has seen {share:.0%} of these lists, so they cannot show a lift. Use other lists."
    if figures.get("off_policy"):
        few = "Too few logged lists match the new ones for an off-policy estimate to show a lift."
        return few if figures.get("few_matches") else ""
    if figures.get("identified", True):
        return ""
    risk = "" if figures.get("keeps_order") else " The new lists may well lose to the logged order."
    if figures.get("needs_controls"):
        return f"This judge cannot allow for what the ranker knew, as that of --learner search can.{risk}"
    if figures.get("request_effect"):
        return (
            "Some requests get more clicks whatever is shown, and this judge would take that for the merit "
            "of their lists. That of --learner search allows for it."
        )
    if figures.get("other_order"):
        return (
            f"These lists were not ordered as those that the judge learned from.{risk} "
            "To judge by their own clicks, add ranks with slate rerank, and use slate evaluate."
        )
    explore = "swap two neighbours at random in a tenth of the lists"
    advice = (
        f"Log the ranker's final score, and name it with --score-column; or log a query_id, and {explore}."
    )
    if figures.get("score_explains", 0) >= 0.9:
        why, advice = (
            "The score alone fixes an item's position",
            f"Log the score itself, not a rank; or {explore}.",
        )
    elif "score_explains" in figures:
        why = f"The score explains the order of only {figures['score_explains']:.0%} of the pairs of items"
        advice = "Log the final score, after every adjustment; or the propensities of any randomness."
    elif figures.get("drift", 0) >= 0.15:
        why = "A query's order changes over time, as its items' merits may"
    elif (fixed := figures.get("fixed_positions", 0)) > 0.5:
        why = f"The log keeps its items in place ({fixed:.0%} of the time)"
    elif figures.get("query_explains", 0) >= 0.97:
        why = "Each query keeps its items in place"
    else:
        explained = f"which explain {figures['order_explained']:.0%} of the pairs"
        why = f"A ranker ordered these lists by more than the columns, {explained}"
    return f"{why}, so no model can tell a good item from a good position.{risk} {advice}"


def provenance(requests: Requests, stored: Dataset) -> dict[str, float]:
    """`trained_on`, the share of `requests` that are training or dev lists, if any are."""
    return {"trained_on": share} if (share := stored.share_seen(requests)) else {}
