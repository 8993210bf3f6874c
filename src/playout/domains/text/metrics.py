"""What `playout eval` says of a text run: the reward, and the signs that it was earned honestly."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from playout.core.intervals import gain_interval, mean_interval
from playout.io.terminal import counted, decimals, interval_words
from playout.trainer.results import Evaluation, estimate_in

_ROWS = {
    "reward": ("reward", ".3f"),
    "probability": ("probability of the rewarded class", ".3f"),
    "judge": ("judge's score", ".3f"),
    "judge_probability": ("judge's probability", ".3f"),
    "kl": ("KL from the initial model", ".2f"),
    "perplexity": ("perplexity under the initial model", ".1f"),
    "length": ("length in tokens", ".1f"),
    "diversity": ("distinct pairs of tokens", ".1%"),
    "blank": ("blank responses", ".1%"),
    "degenerate": ("degenerate responses", ".1%"),
    "penalized": ("penalised responses", ".1%"),
}


def is_degenerate(response: str, tokens: Sequence[int]) -> bool:
    """Whether a response has no letter or digit, or is a loop: most of its pairs of tokens are repeats."""
    pairs = list(pairwise(tokens))
    return not any(map(str.isalnum, response)) or 2 * len(set(pairs)) < len(pairs)


def compare(tuned: pl.DataFrame, initial: pl.DataFrame) -> Evaluation:
    """From the samples of both policies on the same prompts, which makes the gains paired."""
    problem, ours = tuned["problem"].to_numpy(), _figures(tuned)
    metrics = ours | {f"initial_{name}": value for name, value in _figures(initial).items()}
    for column, name in (("reward", "gain"), ("judge", "judge_gain")):
        if column in tuned:
            after, before = tuned[column].to_numpy(), initial[column].to_numpy()
            metrics[name] = float((after - before).mean())
            if interval := gain_interval(after, before, problem):
                metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
    interval = mean_interval(tuned["reward"].to_numpy(), problem)
    return Evaluation(len(tuned), ours["reward"], interval, ours["length"], metrics)


def _figures(samples: pl.DataFrame) -> dict[str, float]:
    responses, actions = samples["response"].to_list(), samples["actions"].to_list()
    pairs = [pair for tokens in actions for pair in pairwise(tokens)]
    tokens = sum(map(len, actions))
    return {name: float(samples[name].to_numpy().mean()) for name in _ROWS if name in samples} | {
        "perplexity": math.exp(min(float(samples["surprise"].sum()) / tokens, 700)),
        "length": tokens / len(actions),
        "diversity": len(set(pairs)) / max(len(pairs), 1),
        "blank": float(np.mean([not response.strip() for response in responses])),
        "degenerate": float(np.mean(list(map(is_degenerate, responses, actions)))),
    }


def compared(result: Evaluation) -> list[tuple[str, str, str]]:
    """Each figure's label, and its value for the tuned model and for the initial one."""
    found = result.metrics
    return [
        (label, format(found[name], form), format(found[f"initial_{name}"], form))
        for name, (label, form) in _ROWS.items()
        if name in found
    ]


def in_words(result: Evaluation) -> str:
    found = result.metrics

    def gain(name: str) -> str:
        interval = estimate_in(found, name).interval
        form = "+" + decimals(max(map(abs, interval or [found[name]])))
        return f"{found[name]:{form}}{interval_words(interval, form)}"

    count = counted(result.episodes, "response")
    lines = [
        f"reward {result.mean_return:{decimals(result.mean_return)}}, a gain of {gain('gain')} over {count}"
    ]
    lines += [f"the judge finds a gain of {gain('judge_gain')}"] if "judge" in found else []
    lines.append(f"{'':36}{'tuned':>8}{'initial':>9}")
    lines += [f"{label:36}{tuned:>8}{initial:>9}" for label, tuned, initial in compared(result)]
    return "\n".join(lines)
