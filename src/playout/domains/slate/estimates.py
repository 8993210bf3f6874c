"""The lift of a re-ranker: by a judge that training never saw, or off policy if the log allows it."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from playout.core.intervals import gain_interval, mean_interval, with_doubt
from playout.core.types import Episodes
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Requests, lookup
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.metrics import (
    Floats,
    agreement,
    doubly_robust,
    importance_weights,
    ndcg,
    off_policy_estimates,
)
from playout.domains.slate.models.clicks import FrozenModel
from playout.domains.slate.stages import prediction_metrics
from playout.domains.slate.task import lists_of, requests_of
from playout.errors import InputError
from playout.trainer.results import Evaluation, Figures

_ENOUGH_MATCHES = 200  # the effective sample size from which an off-policy estimate leads
_MEAN_WEIGHT = (0.8, 1.25)  # it is 1 if the logging policy could have shown every new list

_FIXED = 0.5  # above this agreement of positions, a judge cannot show a lift


def measure(judge: FrozenModel, k: int, episodes: Episodes) -> dict[str, Tensor]:
    """For each episode, what `estimate` needs: [B], [B, judges] or [B, k]."""
    requests, ours = requests_of(episodes), lists_of(episodes)
    actions, valid = requests.logged_actions(requests.length)
    given, grades = requests.pick(actions, valid), requests.candidates().clicks
    spare = k - valid.shape[1]
    figures = {
        "judged": judge.expected(ours).sum(2).T,
        "given": judge.expected(given).sum(2).T,
        "ndcg": ndcg(ours.clicks, grades, valid),
        "given_ndcg": ndcg(given.clicks, grades, valid),
        "clicks": pad(given.clicks, (0, spare)),
        "claims": pad(episodes.rewards, (0, spare)),
    }
    if (propensities := requests.pool.propensities) is not None:
        weights = importance_weights(episodes.actions, actions, lookup(propensities, given.rows), valid)
        figures["weights"] = pad(weights, (0, spare), mode="replicate")
    return figures


def estimate(
    config: SlateConfig,
    schema: Schema,
    evaluator: FrozenModel,
    requests: Requests,
    found: Figures,
    stored: Dataset,
) -> Evaluation:
    """From what `measure` has `found` of the lists that were built for `requests`.

    Of lists that training has seen, it leaves out whatever rests on the evaluator's not knowing their clicks.
    """
    value, baseline = found["judged"], found["given"]
    figures = {"evaluator_claim": found["return"].mean(), "judge": value.mean(), "off_policy": False}
    figures |= provenance(requests, stored)
    if requests.shown.all():  # these need logged responses
        figures["logged"] = found["clicks"].sum(1).mean()
    if "logged" in figures and "trained_on" not in figures:
        if (requests.shown == requests.count).all() and (clicked := ~np.isnan(found["ndcg"])).any():
            figures |= {name: found[name][clicked].mean() for name in ("ndcg", "given_ndcg")}
        figures |= prediction_metrics(evaluator.model, schema, requests)
    figures["fixed_positions"] = fixed_positions(stored.part("test"))
    if "weights" in found and "trained_on" not in figures:
        parts = found["weights"], found["clicks"], found["claims"]
        figures |= off_policy_estimates(*parts)
        if config.headline == "off-policy" or (config.headline == "auto" and enough_matches(figures)):
            figures["off_policy"] = True
            value = doubly_robust(*parts)[:, None]
            baseline = found["clicks"].sum(1, keepdims=True)
    plain = {name: x if isinstance(x, bool) else float(x) for name, x in figures.items()}
    return conclude(value, baseline, requests.query.numpy()[found["problem"]], found["length"], plain)


def require_propensities(config: SlateConfig, requests: Requests, source: Path) -> None:
    if config.headline == "off-policy" and requests.pool.propensities is None:
        raise InputError(
            f"an off-policy estimate needs the chance with which each item was shown, and {source} has "
            "no propensity column. Name it with --propensity-column, or use --headline judge."
        )


def conclude(
    value: Floats,
    baseline: Floats,
    query: NDArray[np.int64],
    lengths: Floats,
    figures: Mapping[str, float],
) -> Evaluation:
    """`value` and `baseline` [B, M] are M opinions of each new list and of the list that it replaces."""
    gain = value - baseline
    lift: dict[str, float] = {"baseline": float(baseline.mean()), "lift": float(gain.mean())}
    if bounds := with_doubt(gain_interval(value.mean(1), baseline.mean(1), query), gain.mean(0)):
        lift |= {"lift_low": bounds[0], "lift_high": bounds[1]}
    lift["lift_shown"] = bounds is not None and bounds[0] > 0 and not doubt(figures)
    known = {name: figure for name, figure in figures.items() if math.isfinite(figure)}
    interval = with_doubt(mean_interval(value.mean(1), query), value.mean(0))
    return Evaluation(len(value), float(value.mean()), interval, float(lengths.mean()), lift | known)


def enough_matches(figures: Mapping[str, float]) -> bool:
    """Whether the logged lists are like enough to the new ones for an off-policy estimate."""
    enough = figures.get("effective_sample_size", 0) >= _ENOUGH_MATCHES
    return enough and _MEAN_WEIGHT[0] <= figures["mean_weight"] <= _MEAN_WEIGHT[1]


def doubt(figures: Mapping[str, float]) -> str:
    """Why these figures cannot show a lift, if they cannot."""
    if share := figures.get("trained_on"):
        return f"Training has seen {share:.0%} of these lists, so they cannot show a lift. Use other lists."
    if figures.get("off_policy"):
        few = "Too few logged lists match the new ones for an off-policy estimate to show a lift."
        return "" if enough_matches(figures) else few
    if (fixed := figures.get("fixed_positions", 0)) > _FIXED:
        return (
            f"The log keeps its items in place ({fixed:.0%} of the time), so no model can tell a good item "
            "from a good position. Shuffle some lists, and train again."
        )
    return ""


def provenance(requests: Requests, stored: Dataset) -> dict[str, float]:
    """`trained_on`, the share of `requests` that are training or dev lists, if any are."""
    return {"trained_on": share} if (share := stored.share_seen(requests)) else {}


def fixed_positions(held_out: Requests) -> float:
    """How seldom the log moves an item, among the lists that the judge learns from."""
    pool, rows, valid = held_out.logged()
    assert pool.names is not None
    items = pool.names["item"].gather(rows[valid].numpy())
    return agreement(items.rank("dense").to_numpy(), valid.nonzero()[:, 1].numpy())
