"""`playout text sft`: teach a language model to write as some demonstrations do."""

import math
from pathlib import Path

import torch

from playout.algorithms.imitation import SFT
from playout.core.intervals import gain_interval, mean_interval
from playout.domains.text.config import SFTConfig
from playout.domains.text.data.chat import OPTIONS, Text, as_messages, read_options, read_texts
from playout.domains.text.data.labels import Label, is_from_the_page, page_demonstrations, simplest
from playout.domains.text.data.prompts import prompt_column, read_prompts, say_columns
from playout.domains.text.inputs import as_file
from playout.domains.text.metrics import gain_words
from playout.domains.text.offline.common import Offline, prepared
from playout.errors import InputError, brief
from playout.io.json_text import first_keys
from playout.io.tables import column_key, read_table, table_format
from playout.io.terminal import counted, logger
from playout.io.text import open_text
from playout.trainer.config import EvalConfig
from playout.trainer.recipe import Recipe, Workspace
from playout.trainer.results import Curves, Estimate, Evaluation, Verdict, estimate_in

log = logger(__name__)

_COMPLETIONS = ("completion", "response", "output", "answer")
_WHOLE = ("messages", "text")


def read_demonstrations(config: SFTConfig, source: Path, column: str | None = None) -> list[Label]:
    """A text has no prompt. A conversation's prompt is all that comes before its first reply."""
    with as_file(source, "text") as path:
        if not table_format(path) and not column and not _is_table(path):
            return [Label("", (prompt.text,), 0) for prompt in read_prompts(path)]
        table = read_table(path, expect=[*_WHOLE, *_COMPLETIONS])
        usual = [*filter(None, [config.prompt_column]), "prompt", "query"]
        prompt = prompt_column(table, column, usual)
        if is_from_the_page(table):
            return page_demonstrations(table, prompt)
        completion = next((name for name in _COMPLETIONS if name in table and name != prompt), None)
        whole = next((name for name in _WHOLE if name in table), None)
        if prompt and completion and (column or whole != "messages"):
            say_columns(table, prompt, [completion], chosen=bool(column))
            pairs = [
                *zip(read_texts(table, prompt, optional=True), read_texts(table, completion), strict=True)
            ]
            pairs = [
                (as_messages(x), y) if x and isinstance(y, list) else (x, y) if x else _parted(y)
                for x, y in pairs
            ]
        elif whole:
            unread = [table.headers[x] for x in table.frame.columns if x not in (whole, *OPTIONS)]
            said = f". The model does not see {brief(unread)}" * bool(unread)
            log.info("%s: the demonstrations are in the column %r%s.", path, table.headers[whole], said)
            pairs = [*map(_parted, read_texts(table, whole))]
        else:
            found = brief(table.frame.columns)
            raise InputError(
                f"{path}: expected the column messages, or prompt and completion, or text; found {found}"
            )
        return [
            Label(x, (simplest(y),), 0, columns)
            for (x, y), columns in zip(pairs, read_options(table), strict=True)
        ]


def _is_table(path: Path) -> bool:
    with open_text(path) as file:
        return bool(first_keys(path, file)) or bool(
            {*_COMPLETIONS} & {*map(column_key, file.readline().split("\t"))}
        )


def _parted(text: Text) -> tuple[Text, Text]:
    if isinstance(text, str):
        return "", text
    first = next((n for n, x in enumerate(text) if x["role"] == "assistant" and n), None)
    return (text[:first], text[first:]) if first else ("", "")


def prepare(config: SFTConfig, data: Path) -> SFTConfig:
    return prepared(config, data, read_demonstrations, config.data, config.test_data)


def recipe(config: SFTConfig, workspace: Workspace) -> Recipe:
    run = Offline(config, workspace, read_demonstrations)
    tuned = run.tuned

    def validate() -> Evaluation:
        episodes, _ = run.episodes(run.dev)
        mean = episodes.flatten(run.shared_logprobs(tuned.policy, episodes)).mean().item()
        return Evaluation(
            len(run.dev), mean, None, episodes.lengths.sum().item() / len(run.dev), {"loss": -mean}
        )

    def evaluate(request: EvalConfig) -> Evaluation:
        """Each token counts alike, and those of a row are one observation."""
        episodes, rows = run.episodes(cases := run.cases(request))
        ours, theirs = (
            episodes.flatten(x.logprobs(episodes)).double().cpu().numpy()
            for x in (tuned.policy, tuned.initial)
        )
        owners = torch.repeat_interleave(rows, episodes.lengths.cpu()).numpy()
        found = {"loss": -ours.mean(), "initial_loss": -theirs.mean(), "gain": (ours - theirs).mean()}
        found |= {
            name.replace("loss", "perplexity"): math.exp(min(found[name], 700))
            for name in ("loss", "initial_loss")
        }
        if len(cases) > 1 and (interval := gain_interval(ours, theirs, owners)):
            found["gain_low"], found["gain_high"] = interval
        interval = mean_interval(ours, owners) if len(cases) > 1 else None
        return Evaluation(
            len(cases),
            float(ours.mean()),
            interval,
            len(ours) / len(cases),
            {k: float(x) for k, x in found.items()},
        )

    curves = [Curves("Loss", "Cross-entropy for each token.", {"dev": "dev/loss", "training": "train/loss"})]
    return run.recipe(SFT, validate, evaluate, _in_words, _verdict, curves)


def _in_words(result: Evaluation) -> str:
    found = result.metrics
    gain = gain_words(found, "gain")
    return (
        f"loss {found['loss']:.3f} for each token, a gain of {gain} over {counted(result.episodes, 'row')}\n"
        f"perplexity {found['perplexity']:.2f}, where the initial model has {found['initial_perplexity']:.2f}"
    )


def _verdict(result: Evaluation) -> Verdict:
    return Verdict(
        measure="log-probability of a token",
        cases=counted(result.episodes, "demonstration"),
        result=Estimate("after tuning", result.mean_return, result.ci95),
        baseline=Estimate("before tuning", -result.metrics["initial_loss"]),
        gain=estimate_in(result.metrics, "gain"),
        notes=(
            "This says how well it predicts the demonstrations. "
            "Whether its own responses are better takes a reward or a reader.",
        ),
    )
