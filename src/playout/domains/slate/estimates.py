"""The lift of a re-ranker: by a judge that training never saw, or off policy if the log allows it."""

from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from playout.core.types import Episodes
from playout.domains.slate import off_policy
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.requests import Requests, lookup
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.fitting import prediction_metrics
from playout.domains.slate.metrics import ndcg
from playout.domains.slate.models.clicks import Frozen
from playout.domains.slate.task import lists_of, requests_of
from playout.domains.slate.verdict import conclude
from playout.errors import InputError
from playout.trainer.evaluation import Evaluation, Figures

_ENOUGH_MATCHES = 200  # the effective sample size from which an off-policy estimate leads
_MEAN_WEIGHT = (0.8, 1.25)  # it is 1 if the logging policy could have shown every new list


def measure(judge: Frozen, k: int, episodes: Episodes) -> dict[str, Tensor]:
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
        weights = off_policy.importance_weights(
            episodes.actions, actions, lookup(propensities, given.rows), valid
        )
        figures["weights"] = pad(weights, (0, spare), mode="replicate")
    return figures


def estimate(
    config: SlateConfig,
    schema: Schema,
    evaluator: Frozen,
    requests: Requests,
    found: Figures,
    fixed_positions: float,
) -> Evaluation:
    """From what `measure` has `found` of the lists that were built for `requests`."""
    value, baseline = found["judged"], found["given"]
    figures = {"evaluator_claim": found["return"].mean(), "judge": value.mean(), "off_policy": False}
    if requests.shown.all():  # these need logged responses
        figures["logged"] = found["clicks"].sum(1).mean()
        if (requests.shown == requests.count).all() and (clicked := ~np.isnan(found["ndcg"])).any():
            figures |= {name: found[name][clicked].mean() for name in ("ndcg", "given_ndcg")}
        figures |= prediction_metrics(evaluator.model, schema, requests)
    figures["fixed_positions"] = fixed_positions
    if "weights" in found:
        parts = found["weights"], found["clicks"], found["claims"]
        figures |= off_policy.estimates(*parts)
        sound = figures["effective_sample_size"] >= _ENOUGH_MATCHES
        sound &= _MEAN_WEIGHT[0] <= figures["mean_weight"] <= _MEAN_WEIGHT[1]
        if config.headline == "off-policy" or (config.headline == "auto" and sound):
            figures["off_policy"] = True
            value = off_policy.doubly_robust(*parts)[:, None]
            baseline = found["clicks"].sum(1, keepdims=True)
    plain = {name: x if isinstance(x, bool) else float(x) for name, x in figures.items()}
    return conclude(value, baseline, requests.query.numpy()[found["problem"]], found["length"], plain)


def require_propensities(config: SlateConfig, requests: Requests, source: Path) -> None:
    if config.headline == "off-policy" and requests.pool.propensities is None:
        raise InputError(
            f"an off-policy estimate needs the chance with which each item was shown, and {source} has "
            "no propensity column. Name it with --propensity-column, or leave the headline to the judge."
        )
