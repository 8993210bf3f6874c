"""What the terminal and the report say of a re-ranker.

Above all, they set what its training model claims beside what is judged.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from playout.domains.slate.data.schema import Schema
from playout.domains.slate.estimates import doubt, enough_matches, why_no_off_policy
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
_GUESSES = ("mean_return", "baseline", "lift", "lift_low", "lift_high", "judge", *_CLAIMS)
_PAIRED = "The difference is taken list by list, so its interval can be narrower than the result's."
_BASES = {
    "shuffling": "Nothing in the log predicts its order, which is therefore taken to be random. "
    "If a ranker made it from things unrelated to every column, the estimate is too high.",
    "ranker": "The log explains its own order ({order_explained:.0%} of the pairs), "
    "so the judge can allow for what the ranker knew.",
    "propensities": "The judge allows for what the ranker knew by way of the propensities.",
    "queries": "The judge learns what a position does from items that change places within a query, "
    "which it takes to be at random.",
    "weights": "The judge weighs the lists by their propensities, so that they count as shuffled.",
}


class Words(NamedTuple):
    unit: str = "clicks"
    """What a list earns."""
    column: str | None = None
    """The baseline's."""

    @classmethod
    def of(cls, schema: Schema) -> Self:
        return cls("clicks" if schema.top == 1 else f"in {schema.roles.click} values", schema.roles.baseline)

    def baseline(self, found: Mapping[str, float]) -> str:
        return f"order of {self.column}" if found.get("named_baseline") else "given order"


def _confounded(found: Mapping[str, float]) -> bool:
    """Then the models' figures for the new lists are not printed, lest someone take their difference."""
    return not (found.get("identified", True) or found.get("off_policy"))


def in_words(result: Evaluation, words: Words) -> str:
    found, form = result.metrics, decimals(result.mean_return)
    verdict = "No lift can be shown."
    if found["lift_shown"]:
        verdict = f"That is a lift of {_amount(found['lift'], found['baseline'], '+')}."
    elif found.get("lift_high", 0) < 0 and not doubt(found):
        verdict += f" It is a loss of {_amount(-found['lift'], found['baseline'])}."
    interval = interval_words(result.ci95, form)
    headline = f"{result.mean_return:{form}} {words.unit} a list{interval}, by {_source(found)}."
    lines = [verdict if _confounded(found) else f"{headline} {verdict}"]
    lines += [f"  {label:<36} {text}" for label, text in _details(result, words, form)]
    return "\n".join([*lines, *filter(None, [doubt(found), *_notes(found, words)])])


def _amount(amount: float, of: float, sign: str = "") -> str:
    return f"{amount:{decimals(amount)}}" + (
        f" ({amount / of:{sign}{decimals(amount / of, percent=True)}})" if of > 0 else ""
    )


def _details(result: Evaluation, words: Words, form: str) -> Iterator[tuple[str, str]]:
    found = result.metrics
    yield "Lists", f"{result.episodes:,}"
    if not _confounded(found):
        yield f"The {words.baseline(found)}, by the same measure", f"{found['baseline']:{form}}"
    if not doubt(found):
        ends = " to ".join(f"{end:+{form}}" for end in estimate_in(found, "lift").interval or ())
        yield "Difference", f"{found['lift']:+{form}}" + f" ({ends})" * bool(ends)
    for name, label in (_FIGURES | (_OFF_POLICY if enough_matches(found) else {})).items():
        hidden = name != "logged" if _confounded(found) else name == "judge" and not found.get("off_policy")
        if name in found and not hidden:
            yield label, f"{found[name]:,{'.0f' if name == 'effective_sample_size' else form}}"
    if "ndcg" in found:
        theirs = f"{words.baseline(found)} {found['given_ndcg']:.4f}"
        yield "NDCG on the logged responses", f"{found['ndcg']:.4f} ({theirs})"
    for name, label in _PREDICTION.items():
        if name in found:
            alone = found[f"position_{name}"]
            yield f"Evaluator's {label}", f"{found[name]:.4f} (position alone {alone:.4f})"


def _notes(found: Mapping[str, float], words: Words) -> Iterator[str]:
    if not (found.get("off_policy") or doubt(found)):
        yield from (text.format_map(found) for name, text in _BASES.items() if found.get(f"by_{name}"))
    if not found.get("off_policy") and (why := why_no_off_policy(found)):
        yield why
    if "keeps_order" in found:
        order = "the score's order" if found["starts_from_score"] else "the order that it is given"
        does = "keeps {}, for want of evidence against it" if found["keeps_order"] else "starts from {}"
        send = (
            ""
            if found["starts_from_score"]
            else " Send it the candidates in the ranker's order, or with positions."
        )
        yield f"The re-ranker {does.format(order)}.{send}"
    if "rules_cost" in found:
        cost, form = estimate_in(dict(found), "rules_cost"), decimals(found["judge"])
        share = f", or {cost.value / whole:.1%}" if (whole := found["judge"] + cost.value) > 0 else ""
        rough = " That rests on the same doubtful position effects." * _confounded(found)
        amount = f"{cost.value:{form}} {words.unit} a list{interval_words(cost.interval, form)}{share}"
        yield f"The rules cost {amount}, by the judge.{rough}"


def verdict(result: Evaluation, words: Words) -> Verdict:
    found, measure, cases = result.metrics, f"{words.unit} a list", counted(result.episodes, "list")
    if _confounded(found):
        known = "logged" in found
        return Verdict(
            measure=f"{measure}, {'as logged' if known else 'at a guess'}",
            cases=cases,
            result=Estimate("logged", found["logged"])
            if known
            else Estimate("re-ranked", result.mean_return),
            doubt=doubt(found),
            notes=tuple(_notes(found, words)),
            withheld=_GUESSES,
        )
    return Verdict(
        measure=measure,
        cases=cases,
        result=Estimate("re-ranked", result.mean_return, result.ci95),
        baseline=Estimate(words.baseline(found), found["baseline"]),
        gain=None if doubt(found) else estimate_in(found, "lift"),
        doubt=doubt(found),
        notes=(f"These are estimates, by {_source(found)}. {_PAIRED}", *_notes(found, words)),
    )


def pictures(result: Evaluation, words: Words, borrows: bool, examples: list[str]) -> list[Picture]:
    """If training `borrows`, its lists have more candidates than the real ones."""
    found, unit, name = result.metrics, words.unit, words.baseline(result.metrics)
    listing = Listing("Re-ranked lists", "", examples)
    if _confounded(found):
        caption = (
            "How well the click model predicts the validation lists. That says nothing of another order."
        )
        return [Curves("Log-likelihood of the clicks", caption, {"": "dev/log_likelihood"}), listing]
    bars = [Estimate(f"claimed by the {model}", found[key]) for key, model in _CLAIMS.items() if key in found]
    if found.get("off_policy"):
        bars.append(Estimate("judged", found["judge"]))
    leading = "doubly robust" if found.get("off_policy") else "judged"
    bars.append(Estimate(leading, result.mean_return, result.ci95))
    given = [] if found.get("off_policy") else [Estimate(f"{name}, judged", found["baseline"])]
    given += [Estimate("the logged lists' own", found["logged"])] if "logged" in found else []
    if "evaluator_claim" in found:
        lines = {
            "judged": "dev/judge",
            "claimed": "dev/evaluator",
            "claimed for the logged order": "dev/given",
        }
        caption = (
            "On dev lists, with their real candidates. A claim is the word of the model that chose the lists"
        )
        caption += ", before they are held to the given order." if "keeps_order" in found else "."
        curves = Curves(f"During training, {unit} a list", caption, lines)
    else:
        lines = {"dev": "dev/return", "training": "train/return"}
        caption = "Each update is a round of collecting responses from the simulator, and learning from them."
        caption += (
            " These lists also have borrowed candidates, so they earn more than the result's." * borrows
        )
        curves = Curves(f"The online loop, {unit} a list", caption, lines)
    return [curves, Bars(f"On the test lists, {unit} a list", "", bars, references=tuple(given)), listing]


def _source(found: Mapping[str, float]) -> str:
    if found.get("off_policy"):
        return f"the {'doubly robust' if 'doubly_robust' in found else 'self-normalised'} estimate"
    return "the judge" if found.keys() & {"judge", "simulator_claim"} else "your simulator"
