"""What may be said of a re-ranker, as figures and in words."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from playout.core.intervals import bootstrap_interval
from playout.domains.slate.metrics import Floats
from playout.io.terminal import interval_words
from playout.trainer.evaluation import Evaluation

_FIXED = 0.5  # above this agreement of positions, a judge cannot show a lift
_PREDICTION = {
    "auc": "AUC",
    "log_loss": "log loss",
    "list_correlation": "list correlation",
    "list_rmse": "list RMSE",
}
_FIGURES = {
    "logged": "The logged lists really got",
    "evaluator_claim": "The training evaluator claims",
    "simulator_claim": "The training simulator claims",
    "judge": "The judge says",
    "ips": "Off policy: IPS",
    "snips": "Off policy: self-normalised",
    "cascade_ips": "Off policy: cascade IPS",
    "cascade_snips": "Off policy: cascade self-normalised",
    "doubly_robust": "Off policy: doubly robust",
    "effective_sample_size": "Effective sample size",
}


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
    if bounds := bootstrap_interval(gain, query, seed=0):
        lift |= {"lift_low": bounds[0], "lift_high": bounds[1]}
    lift["lift_shown"] = bounds is not None and bounds[0] > 0 and not confounded(figures)
    known = {name: figure for name, figure in figures.items() if math.isfinite(figure)}
    interval = bootstrap_interval(value, query, seed=0)
    return Evaluation(len(value), float(value.mean()), interval, float(lengths.mean()), lift | known)


def confounded(figures: Mapping[str, float]) -> bool:
    """Whether the verdict is a model's, from a log that cannot tell a good item from a good position."""
    return figures.get("fixed_positions", 0) > _FIXED and not figures.get("off_policy")


def in_words(result: Evaluation, source: str, unit: str) -> str:
    """`source` is whose estimate leads, and `unit` what a list earns."""
    found = result.metrics
    interval = interval_words(result.ci95, ".3f")
    verdict = "No lift can be shown."
    if found["lift_shown"]:
        share = f" ({found['lift'] / found['baseline']:+.0%})" if found["baseline"] > 0 else ""
        verdict = f"That is a lift of {found['lift']:.3f}{share}."
    lines = [f"{result.mean_return:.3f} {unit} a list{interval}, by {source}. {verdict}"]
    lines += [f"  {label:<37}{text}" for label, text in _details(result)]
    if confounded(found):
        lines.append(
            f"The log keeps its items in place ({found['fixed_positions']:.0%} of the time), so no "
            "model can tell a good item from a good position. Shuffle some lists, and train again."
        )
    if "effective_sample_size" in found and not found["off_policy"]:
        lines.append(
            "The off-policy estimates rest on the logged lists that match the new ones, and do not lead."
        )
    return "\n".join(lines)


def _details(result: Evaluation) -> Iterator[tuple[str, str]]:
    found = result.metrics
    yield "Lists", f"{result.episodes:,}"
    yield "The given order, by the same measure", f"{found['baseline']:.3f}"
    interval = f" ({found['lift_low']:+.3f} to {found['lift_high']:+.3f})" if "lift_low" in found else ""
    yield "Difference", f"{found['lift']:+.3f}{interval}"
    for name, label in _FIGURES.items():
        if name in found and (name != "judge" or found["off_policy"]):
            yield label, f"{found[name]:,.3f}"
    if "ndcg" in found:
        yield "NDCG on the logged responses", f"{found['ndcg']:.4f} (given order {found['given_ndcg']:.4f})"
    for name, label in _PREDICTION.items():
        if name in found:
            yield (
                f"Evaluator's {label}",
                f"{found[name]:.4f} (position alone {found[f'position_{name}']:.4f})",
            )
