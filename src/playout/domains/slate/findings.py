"""What the report shows of a re-ranker: above all, what its training model claims beside what is judged."""

from playout.domains.slate.verdict import confounded
from playout.io.terminal import counted
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Bars, Curves, Estimate, Listing, Picture, Verdict, estimate_in

_CLAIMS = {"evaluator_claim": "evaluator", "simulator_claim": "simulator"}
_PAIRED = "The difference is taken list by list, so its interval can be narrower than the result's."
_FIXED = (
    "The log keeps its items in place, so no model can tell a good item from a good position. "
    "Shuffle some lists, and train again."
)


def verdict(result: Evaluation, unit: str) -> Verdict:
    found = result.metrics
    return Verdict(
        measure=f"{unit} a list",
        cases=counted(result.episodes, "list"),
        result=Estimate("re-ranked", result.mean_return, result.ci95),
        baseline=Estimate("given order", found["baseline"]),
        gain=estimate_in(found, "lift"),
        doubt=_FIXED * confounded(found),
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
