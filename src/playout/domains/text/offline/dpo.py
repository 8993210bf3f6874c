"""`playout text dpo`: tune a language model toward the responses that labels prefer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from torch import Tensor

from playout.algorithms.imitation import DPO
from playout.domains.text.config import DPOConfig
from playout.domains.text.data.chat import plain
from playout.domains.text.data.labels import Label
from playout.domains.text.offline.common import Offline, prepared
from playout.domains.text.rewards import metrics as reward_metrics
from playout.domains.text.rewards.recipe import read_given_labels
from playout.errors import InputError
from playout.io.terminal import counted, interval_words
from playout.trainer.config import EvalConfig
from playout.trainer.recipe import Recipe, Workspace
from playout.trainer.results import Curves, Estimate, Evaluation, Verdict, estimate_in


def read_pairs(config: DPOConfig, source: Path, column: str | None = None) -> list[Label]:
    """The best of N meets each of the others. Of a prompt's ratings, the upper half meets the lower."""
    kind, labels = read_given_labels(config, source, column)
    if kind == "score":
        by_prompt = defaultdict(list)
        for label in sorted(labels, key=lambda label: -label.value):
            by_prompt[plain(label.prompt)].append(label)
        met = [
            x
            for rated in by_prompt.values()
            for x in zip(rated, rated[(len(rated) + 1) // 2 :], strict=False)
        ]
        pairs = [(a, a.responses[0], b.responses[0]) for a, b in met if a.value > b.value]
    elif kind == "difference":
        pairs = [(x, x.responses[x.value > 0], x.responses[x.value < 0]) for x in labels if x.value]
    else:
        pairs = [
            (x, x.responses[int(x.value)], y)
            for x in labels
            for n, y in enumerate(x.responses)
            if n != x.value
        ]
    if not pairs:
        raise InputError(f"{source}: no prompt has one response that is preferred to another")
    return [label._replace(responses=(chosen, rejected), value=0) for label, chosen, rejected in pairs]


def prepare(config: DPOConfig, data: Path) -> DPOConfig:
    return prepared(config, data, read_pairs, config.pairs, config.test_pairs)


def recipe(config: DPOConfig, workspace: Workspace) -> Recipe:
    run = Offline(config, workspace, read_pairs)
    tuned = run.tuned

    def measure(pairs: Sequence[Label], logprobs: Tensor, reference: Tensor) -> Evaluation:
        """Accuracy is how often the chosen response has the higher implicit reward."""
        rewards = config.beta * (logprobs - reference).sum(1)
        found, (chosen, rejected) = (
            reward_metrics.agreement("best", pairs, rewards, run.train),
            rewards.view(-1, 2).mean(0).tolist(),
        )
        return replace(found, metrics=found.metrics | {"chosen_reward": chosen, "rejected_reward": rejected})

    dev = cache(lambda: run.episodes(run.dev)[0])
    dev_reference = cache(lambda: run.shared_logprobs(tuned.reference, dev()))

    def validate() -> Evaluation:
        found = measure(run.dev, run.shared_logprobs(tuned.policy, dev()), dev_reference())
        return replace(found, mean_return=-found.metrics["loss"], ci95=None)

    def evaluate(request: EvalConfig) -> Evaluation:
        episodes, _ = run.episodes(pairs := run.cases(request))
        ours, reference = tuned.policy.logprobs(episodes), tuned.reference.logprobs(episodes)
        theirs = tuned.initial.logprobs(episodes) if config.reference else reference
        found, before = measure(pairs, ours, reference), measure(pairs, theirs, reference)
        more = {"initial_accuracy": before.mean_return, "gain": found.mean_return - before.mean_return}
        margins = [(x - reference).sum(1).cpu().double() for x in (ours, theirs)]
        if interval := reward_metrics.lead("best", pairs, *margins):
            more["gain_low"], more["gain_high"] = interval
        return replace(found, metrics=found.metrics | more)

    curves = [
        Curves("Loss", "", {"dev": "dev/loss", "training": "train/loss"}),
        Curves("Accuracy", "", {"dev": "dev/accuracy", "length alone": "dev/length_accuracy"}, percent=True),
        Curves(
            "Implicit reward",
            "In validation.",
            {"chosen": "dev/chosen_reward", "rejected": "dev/rejected_reward"},
        ),
    ]
    return run.recipe(
        lambda x: DPO(x, tuned.reference.score, config.beta), validate, evaluate, _in_words, _verdict, curves
    )


def _in_words(result: Evaluation) -> str:
    found = result.metrics
    return (
        f"accuracy {result.mean_return:.1%}{interval_words(result.ci95, '.1%')} "
        f"over {counted(result.episodes, 'pair')}\n"
        f"the initial model {found['initial_accuracy']:.1%}, length alone {found['length_accuracy']:.1%}, "
        f"loss {found['loss']:.3f}"
    )


def _verdict(result: Evaluation) -> Verdict:
    found = result.metrics
    by_length = found["length_accuracy"] >= (result.ci95 or [result.mean_return])[0]
    return Verdict(
        measure="accuracy",
        percent=True,
        cases=counted(result.episodes, "pair"),
        result=Estimate("after tuning", result.mean_return, result.ci95),
        baseline=Estimate("before tuning", found["initial_accuracy"]),
        gain=estimate_in(found, "gain"),
        others=(Estimate("length alone", found["length_accuracy"]),),
        notes=(
            "Accuracy is how often the chosen response has gained more probability than the rejected one.",
            *["Length alone may predict these labels as well, so the model may have learned no more."]
            * by_length,
        ),
    )
