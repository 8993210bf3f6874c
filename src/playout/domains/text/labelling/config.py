"""The settings of `playout text label` and `playout text loop`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from annotated_types import Interval
from tyro.conf import Positional, Suppress, arg

from playout.domains.text.config import Dtype, TextConfig
from playout.io.objects import needs_consent
from playout.io.settings import Count, Fraction, Natural, OrObject, Positive
from playout.io.text import read_text

Host = Annotated[
    str | None,
    arg(
        metavar="ADDRESS",
        help="Serve the page to other machines, as with 0.0.0.0. By default, to this one alone.",
    ),
]
Port = Annotated[
    Annotated[int, Interval(ge=0, lt=2**16)] | None,
    arg(help="The page's port. By default the one that it had last time, or any that is free."),
]
_KL_COEF = 0.2  # a linear reward has no ceiling, so it takes more holding back than a classifier's


@dataclass(frozen=True, kw_only=True)
class PageConfig:
    instructions: str | None = None
    """What labellers should look for: the words themselves, or a .txt or .md file of them."""
    responses: Annotated[int, Interval(ge=2, le=4)] = 4
    """Responses to choose among, from 2 to 4. A blind comparison has two."""
    repeat: Fraction = 0.1
    """The share of the questions that people are asked twice, to measure their agreement."""
    host: Host = None
    port: Port = None

    def _instructions(self) -> str:
        text = self.instructions or ""
        names_file = text.endswith((".txt", ".md")) and (" " not in text or os.path.isfile(text))  # noqa: PTH113
        return (read_text(Path(text)) if names_file else text).strip()


@dataclass(frozen=True, kw_only=True)
class LabelConfig(PageConfig):
    """Open a page on which people choose among a model's responses. The same command goes on later."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A name on the Hugging Face hub, a folder, an adapter's folder or a run."""
    prompts: Path
    """A text file with a prompt on each line, or a table."""
    out: Path
    """A .jsonl file for the labels. Their database goes beside it, as .sqlite."""
    against: Annotated[str | None, arg(metavar="MODEL")] = None
    """Compare MODEL with this one, blind, and give its win rate."""
    labels: Count | None = None
    """How many labels to collect in all. By default, enough to go through the prompts once."""
    prompt_column: str | None = None
    """The prompts' column. By default prompt, query, text, messages, question, instruction or problem."""
    query_length: Count | None = None
    """Keep this many tokens from the start of each prompt. By default, all that the model has room for."""
    response_length: Count | None = None
    """The most tokens in a response. By default a run's own, or else 24, or 256 for conversations."""
    stop_at_eos: bool | None = None
    """End a response at the end of its text or turn. By default as a run did, or else for conversations."""
    temperature: Positive = 1.0
    """The temperature that responses are drawn at."""
    chat: bool = False
    """Put each prompt in the model's chat template, as a user's message."""
    trust_remote_code: bool = False
    """Run the code that comes with the models, if they have any."""
    device: str = "auto"
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""
    dtype: Dtype = "auto"
    seed: Natural = 0
    """Decides the order of the prompts, and the responses."""

    def _code(self) -> dict[str, str]:
        named = {"model": self.model, "against": self.against}
        return {key: name for key, name in named.items() if name and self.trust_remote_code}


@dataclass(frozen=True, kw_only=True)
class LoopConfig(PageConfig, TextConfig):
    """Tune a language model to people's taste, asking them for labels while it trains.

    It ends with a blind comparison of the tuned model and the initial one, on held-out prompts.
    """

    labels: Count
    """How many labels to ask for in training."""
    first_labels: Count | None = None
    """The labels before any training. All of --labels makes it offline learning. By default, a quarter."""
    candidates: Count = 2
    """Draw this many questions for each one asked, and ask those that the reward model is least sure of."""
    comparisons: Count = 100
    """Questions in the blind comparison at the end."""
    labeller: OrObject[str | None] = None
    """Chooses in people's place: a classifier, FILE.py:NAME or anything else that `--reward` takes."""
    reward_model: OrObject[str | None] = None
    """The causal or encoder model that the reward model is built on. By default, --model as it began."""
    stop_at: Suppress[float | None] = None

    # These settings of `text train` mean nothing here. As class variables, they are no flags.
    reward: ClassVar[Any] = ()  # type: ignore[misc]
    reward_weights: ClassVar[Any] = None  # type: ignore[misc]
    reward_scale: ClassVar[Any] = 1.0  # type: ignore[misc]
    preset: ClassVar[Any] = None  # type: ignore[misc]
    truncate_text: ClassVar[Any] = None  # type: ignore[misc]
    truncate_after: ClassVar[Any] = 0  # type: ignore[misc]
    penalty: ClassVar[Any] = 0.0  # type: ignore[misc]
    tools: ClassVar[Any] = None  # type: ignore[misc]
    environment: ClassVar[Any] = None  # type: ignore[misc]
    max_turns: ClassVar[Any] = 1  # type: ignore[misc]
    tool_timeout: ClassVar[Any] = 30.0  # type: ignore[misc]
    eval_every: ClassVar[Any] = 25  # type: ignore[misc]

    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"lora_rank": (0,)}
    _rules: ClassVar[dict[str, str]] = TextConfig._rules | {"kl_coef": "{}"}

    def _defaults(self) -> dict[str, Any]:
        usual = super()._defaults()
        return usual | {"kl_coef": usual["kl_coef"] and _KL_COEF}

    def _code(self) -> dict[str, str | tuple[str, ...]]:
        named = {"reward_model": self.reward_model, "labeller": self.labeller}
        return super()._code() | {
            key: name
            for key, name in named.items()
            if name and (self.trust_remote_code or needs_consent(name))
        }

    def _files(self) -> tuple[str, ...]:
        return "model", "tokenizer", "reference", "reward_model"
