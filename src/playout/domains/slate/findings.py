"""What the terminal and the report say of a re-ranker.

Above all, they set what its training model claims beside what is judged.
"""

from collections.abc import Iterator

from playout.domains.slate.estimates import doubt, enough_matches
from playout.io.terminal import counted, decimals, interval_words
from playout.trainer.results import Bars, Curves, Estimate, Evaluation, Listing, Picture, Verdict, estimate_in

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
    "effective_sample_size": "Effective sample size",
}
_OFF_POLICY = {
    "ips": "Off policy: IPS",
    "snips": "Off policy: self-normalised",
    "cascade_ips": "Off policy: cascade IPS",
    "cascade_snips": "Off policy: cascade self-normalised",
    "doubly_robust": "Off policy: doubly robust",
}

_CLAIMS = {"evaluator_claim": "evaluator", "simulator_claim": "simulator"}
_PAIRED = "The difference is taken list by list, so its interval can be narrower than the result's."


def in_words(result: Evaluation, source: str, unit: str) -> str:
    """`source` is whose estimate leads, and `unit` what a list earns."""
    found, form = result.metrics, decimals(result.mean_return)
    verdict = "No lift can be shown."
    if found["lift_shown"]:
        share = found["lift"] / found["baseline"] if found["baseline"] > 0 else None
        relative = "" if share is None else f" ({share:+{decimals(share, percent=True)}})"
        verdict = f"That is a lift of {found['lift']:{decimals(found['lift'])}}{relative}."
    interval = interval_words(result.ci95, form)
    lines = [f"{result.mean_return:{form}} {unit} a list{interval}, by {source}. {verdict}"]
    lines += [f"  {label:<37}{text}" for label, text in _details(result, form)]
    lines += filter(None, [doubt(found)])
    if "effective_sample_size" in found and not (found["off_policy"] or enough_matches(found)):
        lines.append("Too few logged lists match the new ones for an off-policy estimate.")
    return "\n".join(lines)


def _details(result: Evaluation, form: str) -> Iterator[tuple[str, str]]:
    found = result.metrics
    yield "Lists", f"{result.episodes:,}"
    yield "The given order, by the same measure", f"{found['baseline']:{form}}"
    if not doubt(found):
        ends = " to ".join(f"{end:+{form}}" for end in estimate_in(found, "lift").interval or ())
        yield "Difference", f"{found['lift']:+{form}}" + f" ({ends})" * bool(ends)
    for name, label in (_FIGURES | (_OFF_POLICY if enough_matches(found) else {})).items():
        if name in found and (name != "judge" or found["off_policy"]):
            yield label, f"{found[name]:,{'.0f' if name == 'effective_sample_size' else form}}"
    if "ndcg" in found:
        yield "NDCG on the logged responses", f"{found['ndcg']:.4f} (given order {found['given_ndcg']:.4f})"
    for name, label in _PREDICTION.items():
        if name in found:
            alone = found[f"position_{name}"]
            yield f"Evaluator's {label}", f"{found[name]:.4f} (position alone {alone:.4f})"


def verdict(result: Evaluation, unit: str) -> Verdict:
    found = result.metrics
    return Verdict(
        measure=f"{unit} a list",
        cases=counted(result.episodes, "list"),
        result=Estimate("re-ranked", result.mean_return, result.ci95),
        baseline=Estimate("given order", found["baseline"]),
        gain=None if doubt(found) else estimate_in(found, "lift"),
        doubt=doubt(found),
        notes=(f"These are estimates, from {_source(result)}. {_PAIRED}",),
    )


def pictures(result: Evaluation, unit: str, examples: list[str]) -> list[Picture]:
    found = result.metrics
    bars = [Estimate(f"claimed by the {model}", found[key]) for key, model in _CLAIMS.items() if key in found]
    if found.get("off_policy"):
        bars.append(Estimate("judged", found["judge"]))
    leading = "doubly robust" if found.get("off_policy") else "judged"
    bars.append(Estimate(leading, result.mean_return, result.ci95))
    given = [] if found.get("off_policy") else [Estimate("given order, judged", found["baseline"])]
    given += [Estimate("given order, as logged", found["logged"])] if "logged" in found else []
    if "evaluator_claim" in found:
        lines = {"judged": "dev/judge", "claimed": "dev/evaluator"}
        caption = "On the dev lists. If the claim rises alone, the policy is exploiting its evaluator."
        curves = Curves(f"Claimed against judged, {unit} a list", caption, lines)
    else:
        lines = {"dev": "dev/return", "training": "train/return"}
        caption = "Each update is a round of collecting responses from the simulator, and learning from them."
        curves = Curves(f"The online loop, {unit} a list", caption, lines)
    return [
        curves,
        Bars(f"On the test lists, {unit} a list", "", bars, references=tuple(given)),
        Listing("Re-ranked lists", "", examples),
    ]


def _source(result: Evaluation) -> str:
    if result.metrics.get("off_policy"):
        return "the logged responses and their propensities"
    fitted = _CLAIMS.keys() & result.metrics.keys()
    return "a separate judge" if fitted else "your simulator"
