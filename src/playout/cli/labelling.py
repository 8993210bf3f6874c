"""`playout text label`. The loop is a kind of run, and has its command from the registry."""

from dataclasses import dataclass

from playout.cli.parsing import Command
from playout.cli.runs import TrustOptions
from playout.domains.text.labelling.config import LabelConfig
from playout.errors import require_extra
from playout.io.terminal import counted


@dataclass(frozen=True, kw_only=True)
class _Label(TrustOptions):
    pass


def _label(config: LabelConfig, options: _Label) -> None:
    require_extra("transformers", "text")
    from playout.domains.text.labelling.session import label
    from playout.domains.text.labelling.summary import summarize, win_rate

    summary = summarize(answers := label(config))
    fields, lines = {"out": str(config.out), "labels": summary.labels, **summary.as_dict()}, [str(summary)]
    if config.against and (wins := win_rate(answers)):
        fields |= {"win_rate": wins.value, "ci95": wins.interval}
        claim = ("is not clearly different from", "is preferred to", "is less liked than")[wins.lean]
        cases = counted(wins.cases, "blind comparison")
        lines.append(f"{config.model} {claim} {config.against}: win rate {wins} over {cases}.")
    lines.append(f"The labels are in {config.out}, for `playout text reward`, `text dpo` or `text sft`.")
    options.show(fields, "\n".join(lines))


COMMANDS = {"text label": Command("collect labels from people, on a page", LabelConfig, _Label, _label)}
