"""The settings of each command. Each field is also a flag, and its docstring the help."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import Positional, arg
from tyro.constructors import PrimitiveConstructorSpec

from playout.domains.text.defaults import LEARNERS, PRESETS, text_defaults
from playout.io.objects import needs_consent
from playout.io.settings import Count, Natural, NonNegative, OrObject, Positive, each
from playout.trainer.config import LearnConfig, PlayConfig, RewardTimeout, RunConfig, Servers
from playout.trainer.defaults import GRADED, Learners

Dtype = Annotated[
    Literal["auto", "float32", "bfloat16"],
    arg(help="The precision of the model's products. auto is bfloat16 on a GPU that has it, else float32."),
]
Rewards = Annotated[
    str | tuple[str, ...],
    PrimitiveConstructorSpec(
        1, "REWARD", lambda words: words[0], lambda _: True, lambda x: [" ".join(each(x))]
    ),
]
Reference = Annotated[
    OrObject[str | None],
    arg(help="The model that KL is measured from, named as --model is. By default, --model as it began."),
]
_RESPONSE_LENGTH = "{}, or 256 for conversations"


@dataclass(frozen=True, kw_only=True)
class TextSampleConfig(PlayConfig):
    """Continue prompts with a Hugging Face causal language model. --nsamples 0 goes on until interrupted."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A name on the Hugging Face hub, a folder, an adapter's folder or a run."""
    prompts: Path
    """A text file with a prompt on each line, or a table."""
    prompt_column: str | None = None
    """The prompts' column. By default prompt, query, text, messages, question, instruction or problem."""
    query_length: Count | None = None
    """Keep this many tokens from the start of each prompt. By default, all that the model has room for."""
    response_length: Count | None = None
    """The most tokens in a response. By default a run's own, or else 24, or 256 for conversations."""
    stop_at_eos: bool | None = None
    """End a response at the end of its text or turn. By default as a run did, or else for conversations."""
    chat: bool = False
    """Put each prompt in the model's chat template, as a user's message."""
    trust_remote_code: bool = False
    """Run the code that comes with the model, if it has any."""
    device: str = "auto"
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""
    dtype: Dtype = "auto"
    batch_size: Count = 32
    server: Servers = ()

    _rules: ClassVar[dict[str, str]] = {"temperature": "1"}

    def _code(self) -> dict[str, str]:
        return {"model": self.model} if self.trust_remote_code else {}

    def _files(self) -> tuple[str, ...]:
        return "model", "prompts"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The language model that a run tunes."""

    model: OrObject[str]
    """A name on the Hugging Face hub, a folder, an adapter's folder or a run."""
    tokenizer: OrObject[str | None] = None
    """Named as --model is. By default, the model's own."""
    chat_template: str | None = None
    """A .jinja file, or chatml, which suits any model and has tools. By default, the tokeniser's own."""
    template_date: str | None = None
    """The date for a chat template that writes one, as YYYY-MM-DD. By default, the run's first day."""
    chat: bool = False
    """Put each prompt in the model's chat template, as a user's message."""
    tools: OrObject[str | None] = None
    """A list of Python functions that the model may call, as FILE.py:NAME."""
    response_length: Count | None = None
    """The most tokens that the model may write in a turn."""
    lora_rank: Natural = 8
    """The rank of the LoRA adapters, or 0 to train all the weights."""
    micro_batch: Count = 32
    """The most responses to sample or score at once. Raise it on a GPU."""
    max_batch_tokens: Count | None = None
    """The most tokens in a training pass. By default, what the free memory allows."""
    dtype: Dtype = "auto"
    shard: bool = False
    """Under torchrun, divide the weights and the optimiser's state among the ranks, with FSDP2."""
    trust_remote_code: bool = False
    """Run the code that comes with the models, if they have any."""

    def _code(self) -> dict[str, str | tuple[str, ...]]:
        named: dict[str, Any] = {"model": self.trust_remote_code and self.model}
        rewards = each(getattr(self, "reward", None))
        named["reward"] = tuple(x for x in rewards if self.trust_remote_code or needs_consent(x))
        named |= {"tools": self.tools, "environment": getattr(self, "environment", None)}
        return {key: x for key, x in named.items() if x}

    def _files(self) -> tuple[str, ...]:
        names = ("model", "tokenizer", "reference", "reward", "tools", "environment")
        return tuple(name for name in names if hasattr(self, name))


@dataclass(frozen=True, kw_only=True)
class TextConfig(LearnConfig, ModelConfig, RunConfig):
    """Tune a language model to earn a reward, while it stays close to a reference model."""

    prompts: OrObject[Path]
    """A text file with a prompt on each line, or a table."""
    prompt_column: str | None = None
    """The prompts' column. By default prompt, query, text, messages, question, instruction or problem."""
    reward: OrObject[Rewards] = ()
    """A reward run, a classifier, FILE.py:NAME, exact, math, or the URL of a judge. Repeatable."""
    test_prompts: OrObject[Path | None] = None
    """The prompts to report on. By default a held-out tenth of the others, and at most 256."""
    reference: Reference = None
    preset: Literal["books", "cnndm", "tldr"] | None = None
    """A task of Ziegler et al. 2019. With --learner ppo --lora-rank 0, it also sets the paper's batch size,
    learning rate, KL penalty and length of training."""

    query_length: Count | None = None
    """Keep this many tokens from the start of each prompt. By default, all that the model has room for."""
    temperature: Positive | None = None
    """The temperature that responses are drawn and scored at."""
    prefix: str | None = None
    """Text before each prompt, which the policy sees and the reward does not."""
    suffix: str | None = None
    """Text after each prompt, likewise."""
    start_text: str | None = None
    """One token. A prompt starts after the first, and those without it are skipped."""
    end_text: str | None = None
    """One token. A prompt ends on the last, and those without it are skipped."""
    truncate_text: str | None = None
    """One token. A response is scored up to the first, and gets --penalty if it has none."""
    truncate_after: Natural | None = None
    """The 0-based place in a response from which --truncate-text counts."""
    penalty: float | None = None
    """The reward of a response without --truncate-text."""
    stop_at_eos: bool | None = None
    """End a response at the end of its text or turn. By default, for conversations."""

    environment: OrObject[str | None] = None
    """What answers each of the model's turns, as FILE.py:NAME."""
    max_turns: Count = 8
    """The most turns that the model may take with --tools or --environment."""
    tool_timeout: Annotated[Positive, arg(metavar="SECONDS")] = 30.0
    """A tool that takes longer gives the model an error message."""

    reward_weights: tuple[float, ...] | None = None
    """A weight for each --reward. By default, 1."""
    reward_style: Literal["text", "trl"] | None = None
    """Give functions (queries, responses) as text, or TRL's keywords. By default, as their names show."""
    judge_model: str | None = None
    """The model to ask at a judge's URL. By default, the only one there."""
    judge_prompt: str | None = None
    """What a judge at a URL should look for. By default, a correct and helpful response."""
    reward_label: str | None = None
    """The class that a classifier rewards. By default, the positive one."""
    reward_reads: Literal["response", "both"] | None = None
    """What a reward model reads. By default both, unless it has classes or its labels had no prompts."""
    reward_scale: float = 1.0
    """Multiplies the reward."""
    reward_timeout: RewardTimeout = None

    learner: Literal["ppo", "rloo", "grpo", "dapo", "dr-grpo", "gspo"] = "rloo"
    batch_size: Count | None = None  # type: ignore[assignment]
    """Prompts in each update."""
    samples_per_problem: Natural | None = None
    """The group size: responses sampled for each prompt in an update."""
    clip_high: Positive | None = None
    """Takes the place of --clip above a ratio of 1."""
    server: Servers = ()
    overlap: bool = False
    """Have the server sample the next batch while this one trains, with weights that are an update old."""
    kl_target: Positive | None = None
    """Adapt the KL penalty, to reach this much KL in a response. A --kl-coef given alone stays fixed."""
    kl_horizon: Count | None = None
    """The responses in which the KL penalty may change by a fifth."""
    value_weight: NonNegative | None = None
    """Weight of the value loss."""
    value_clip: Positive | None = None
    """How far a value may move in one update and still pay."""
    whiten_rewards: bool | None = None
    """Give each minibatch's rewards unit variance, keeping their mean."""
    adam_epsilon: Positive = 1e-5
    """Adam's epsilon, applied as TensorFlow 1 did."""
    max_grad_norm: NonNegative | None = None
    """Clip the gradient to this norm, or 0 not to."""
    eval_every: Count = 25
    threads: Natural = 0

    _formerly: ClassVar[dict[str, str]] = {"dtype": "float32"}
    _learners: ClassVar[Learners] = LEARNERS
    _rules: ClassVar[dict[str, str]] = {
        "response_length": _RESPONSE_LENGTH,
        "kl_coef": "{}; 0 if exact and math are the only rewards",
    }
    _unsuited: ClassVar[dict[str, str]] = {
        "buffers": GRADED,
        "values": "it would turn the model's logits into action values, and leave no language model",
        "es": "it needs many episodes for each weight, and a language model has too many weights",
    }
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"lora_rank": (0,), "preset": tuple(PRESETS)}

    def _defaults(self) -> dict[str, Any]:
        return text_defaults(self)


@dataclass(frozen=True, kw_only=True)
class OfflineConfig:
    """How a language model learns from texts that it did not write."""

    prompt_column: str | None = None
    """The prompts' column. By default prompt, query, question, instruction or problem."""
    max_length: Count | None = None
    """The most tokens of a prompt with its response. By default 2,048, or all that the model has room for."""
    batch_size: Count = 16
    """Rows in each update."""
    epochs: Count | None = None
    """Passes over the rows."""
    learning_rate: Positive | None = None
    """Adam's first step size, which falls to 0."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm, or 0 not to."""
    eval_every: Count = 50
    checkpoint_every: Count = 50
    threads: Natural = 0

    stop_at_eos: ClassVar[bool] = True
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"lora_rank": (0,)}
    _rules: ClassVar[dict[str, str]] = {
        "steps": "enough for --epochs passes",
        "response_length": _RESPONSE_LENGTH.format(24),
    }


@dataclass(frozen=True, kw_only=True)
class SFTConfig(OfflineConfig, ModelConfig, RunConfig):
    """Supervised fine-tuning: teach a language model to write as some demonstrations do."""

    data: Annotated[Positional[OrObject[Path]], arg(metavar="DATA")]
    """A table with the column messages, or prompt and completion, or text."""
    test_data: OrObject[Path | None] = None
    """The rows to report on. By default a held-out tenth of the others, and at most 256."""

    def _defaults(self) -> dict[str, Any]:
        return {"epochs": 3, "learning_rate": 1e-3 if self.lora_rank else 2e-5}


@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig, ModelConfig, RunConfig):
    """Direct preference optimisation: tune a language model toward the responses that labels prefer."""

    pairs: Annotated[Positional[OrObject[Path]], arg(metavar="PAIRS")]
    """A table of labels, of any kind that `playout text reward` reads."""
    test_pairs: OrObject[Path | None] = None
    """The labels to report on. By default a held-out tenth of the others, and at most 256."""
    beta: Positive = 0.1
    """The higher, the closer the model stays to the reference model."""
    reference: Reference = None

    def _defaults(self) -> dict[str, Any]:
        return {"epochs": 1, "learning_rate": 2e-4 if self.lora_rank else 1e-6}


@dataclass(frozen=True, kw_only=True)
class RewardConfig(RunConfig):
    """Fit a reward model to labels: best of N, chosen and rejected, comparisons or ratings.

    The kind of label is told from the columns.
    """

    labels: Annotated[Positional[OrObject[Path]], arg(metavar="LABELS")]
    """A table of labels."""
    prompt_column: str | None = None
    """The prompts' column. By default query, prompt, question, instruction or problem."""
    model: OrObject[str] = "distilbert/distilbert-base-uncased"
    """The causal or encoder model to start from, named as for `text train`, or a reward run to continue."""
    pooling: Literal["classifier", "mean"] = "classifier"
    """Score an encoder's states by its own classifier, or by their mean, which cannot be exported."""
    test_labels: OrObject[Path | None] = None
    """The labels to report on. By default a held-out tenth of the others, and at most 1,000."""
    max_labels: Count | None = None
    """Use only this many labels from the start of the file. By default, all."""
    label_tokenizer: str | None = None
    """The tokeniser of labels that are token ids. By default, GPT-2's."""
    max_length: Count | None = None
    """Read only the last this many tokens of a text. By default, all that the model has room for."""

    policy: OrObject[str | None] = None
    """The model whose samples get rewards of mean 0 and deviation 1. By default --model, if it is causal."""
    prompts: OrObject[Path | None] = None
    """The prompts for those samples. By default, those of the labels."""
    normalize_samples: Count = 256
    """How many samples. With no policy, they are the labels' own texts."""
    response_length: Count | None = None
    """The most tokens in each of those samples. By default 24, or 256 for conversations."""
    temperature: Positive = 1.0
    """The temperature that those samples are drawn at."""

    lora_rank: Natural = 0
    """The rank of LoRA adapters, or 0 to train all the weights."""
    batch_size: Count = 32
    """Labels in each update."""
    micro_batch: Count = 32
    """The most labels to score at once, which bounds the memory."""
    epochs: Count = 1
    """Passes over the labels."""
    learning_rate: Positive | None = None
    """Adam's first step size, which falls to 0."""
    adam_epsilon: Positive = 1e-5
    """Adam's epsilon, applied as TensorFlow 1 did."""
    trust_remote_code: bool = False
    """Run the code that comes with the models, if they have any."""
    eval_every: Count = 100
    checkpoint_every: Count = 100
    threads: Natural = 0

    _formerly: ClassVar[dict[str, str]] = {"pooling": "mean"}
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"lora_rank": (8,)}
    _rules: ClassVar[dict[str, str]] = {"steps": "enough for --epochs passes"}

    def _defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 5e-5}

    def _code(self) -> dict[str, str]:
        return {"model": self.model} if self.trust_remote_code else {}
