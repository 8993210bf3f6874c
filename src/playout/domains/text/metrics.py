"""What `playout eval` says of a text run: the reward, and the signs that it was earned honestly."""

import json
import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.core.intervals import gain_interval, mean_interval
from playout.domains.text.journal import noted_means
from playout.io.terminal import counted, decimals, interval_words
from playout.trainer.results import Evaluation, estimate_in

_ROWS = {
    "reward": ("reward", ".3f"),
    "probability": ("probability of the rewarded class", ".3f"),
    "judge": ("judge's score", ".3f"),
    "judge_probability": ("judge's probability", ".3f"),
    "kl": ("KL from the reference model", "z.2f"),
    "perplexity": ("perplexity under the reference", ".1f"),
    "length": ("length in tokens", ".1f"),
    "cut_off": ("responses that were cut off", ".1%"),
    "turns": ("turns", ".2f"),
    "tool_calls": ("calls of tools", ".2f"),
    "tool_errors": ("calls that failed", ".2f"),
    "diversity": ("distinct pairs of tokens", ".1%"),
    "blank": ("blank responses", ".1%"),
    "degenerate": ("degenerate responses", ".1%"),
    "penalized": ("penalised responses", ".1%"),
}


def is_degenerate(response: str, tokens: Sequence[int]) -> bool:
    """Whether a response has no letter or digit, or is a loop: most of its pairs of tokens are repeats."""
    pairs = list(pairwise(tokens))
    return not any(map(str.isalnum, response)) or 2 * len(set(pairs)) < len(pairs)


def compare(tuned: pl.DataFrame, initial: pl.DataFrame, group: int = 1) -> Evaluation:
    """From the samples of both policies on the same prompts, which makes the gains paired.

    Each prompt has a `group` of responses in a row.
    """
    problem, ours, theirs = tuned["problem"].to_numpy(), _figures(tuned), _figures(initial)
    for name, both in _pass_or_fail(tuned, initial).items() if group > 1 else ():
        for k in sorted({group, *(2**n for n in range(group.bit_length()))}):
            if len(tuned) >= group:
                ours[f"pass@{k}{name}"], theirs[f"pass@{k}{name}"] = (pass_at(k, x, group) for x in both)
    metrics = ours | {f"initial_{name}": value for name, value in theirs.items()}
    for column, name in (("reward", "gain"), ("judge", "judge_gain")):
        if column in tuned:
            after, before = tuned[column].to_numpy(), initial[column].to_numpy()
            metrics[name] = float((after - before).mean())
            if interval := gain_interval(after, before, problem):
                metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
    interval = mean_interval(tuned["reward"].to_numpy(), problem)
    return Evaluation(len(tuned), ours["reward"], interval, ours["length"], metrics)


def pass_at(k: int, passed: NDArray[Any], group: int) -> float:
    """The chance that one of k attempts passes, without bias (Chen et al. 2021, arXiv 2107.03374)."""
    counts = passed[: len(passed) // group * group].reshape(-1, group).sum(1)
    return float(np.mean([1 - math.comb(group - int(count), k) / math.comb(group, k) for count in counts]))


def _pass_or_fail(*tables: pl.DataFrame) -> dict[str, list[NDArray[Any]]]:
    """The reward in each table if it is always 0 or 1, or else those of its parts that are."""
    noted = [[*map(json.loads, table["noted"])] for table in tables]
    names = [
        name for name in dict.fromkeys(key for row in noted[0] for key in row) if name.startswith("reward/")
    ]
    found = {"": [table["reward"].to_numpy() for table in tables]}
    found |= {
        x.removeprefix("reward"): [np.array([row.get(x, 0) for row in rows]) for rows in noted] for x in names
    }
    found = {name: both for name, both in found.items() if np.isin(np.concatenate(both), (0, 1)).all()}
    return {"": found[""]} if "" in found else found


def _figures(samples: pl.DataFrame) -> dict[str, float]:
    responses, actions = samples["response"].to_list(), samples["actions"].to_list()
    pairs = [pair for tokens in actions for pair in pairwise(tokens)]
    tokens = sum(map(len, actions))
    means = {name: float(samples[name].to_numpy().mean()) for name in _ROWS if name in samples}
    return (
        means
        | noted_means(map(json.loads, samples["noted"]))
        | {
            "perplexity": math.exp(min(float(samples["surprise"].sum()) / tokens, 700)),
            "length": tokens / len(actions),
            "diversity": len(set(pairs)) / max(len(pairs), 1),
            "blank": float(np.mean([not response.strip() for response in responses])),
            "degenerate": float(np.mean(list(map(is_degenerate, responses, actions)))),
        }
    )


def compared(result: Evaluation) -> list[tuple[str, str, str]]:
    """Each figure's label, and its value for the tuned model and for the initial one."""
    found = result.metrics
    rows = {"reward": _ROWS["reward"]}
    rows |= {name: (f"  {name.partition('/')[2]}", ".3f") for name in found if name.startswith("reward/")}
    rows |= {name: (name.replace("/", " of ", 1), ".1%") for name in found if name.startswith("pass@")}
    return [
        (label, format(found[name], form), format(found[f"initial_{name}"], form))
        for name, (label, form) in (rows | _ROWS).items()
        if name in found and f"initial_{name}" in found
    ]


def gain_words(found: dict[str, float], name: str) -> str:
    interval = estimate_in(found, name).interval
    form = "+" + decimals(max(map(abs, interval or [found[name]])))
    return f"{found[name]:{form}}{interval_words(interval, form)}"


def in_words(result: Evaluation) -> str:
    found = result.metrics
    gain = partial(gain_words, found)
    count = counted(result.episodes, "response")
    lines = [
        f"reward {result.mean_return:{decimals(result.mean_return)}}, a gain of {gain('gain')} over {count}"
    ]
    lines += [f"the judge finds a gain of {gain('judge_gain')}"] if "judge" in found else []
    lines.append(f"{'':36}{'tuned':>8}{'initial':>9}")
    lines += [f"{label:36}{tuned:>8}{initial:>9}" for label, tuned, initial in compared(result)]
    return "\n".join(lines)
