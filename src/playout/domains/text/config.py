from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import Positional, arg

from playout.domains.text.defaults import PRESETS, text_defaults
from playout.io.objects import names_object
from playout.io.settings import Count, Natural, NonNegative, Positive
from playout.trainer.config import (
    GRADED,
    POLICY_LEARNERS,
    LearnConfig,
    Learners,
    PlayConfig,
    RewardTimeout,
    RunConfig,
    Servers,
)

Dtype = Annotated[
    Literal["auto", "float32", "bfloat16"],
    arg(help="The precision of the model's products. auto is bfloat16 on a GPU that has it, else float32."),
]


@dataclass(frozen=True, kw_only=True)
class TextSampleConfig(PlayConfig):
    """Continue prompts with a Hugging Face causal language model. --nsamples 0 goes on until interrupted."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A name on the Hugging Face hub, a folder, or a run of `playout text train`."""
    prompts: Path
    """A text file with a prompt on each line, or a table."""
    prompt_column: str | None = None
    """The prompts' column. By default prompt, query, text, messages, question, instruction or problem."""
    query_length: Count | None = None
    """Keep this many tokens from the start of each prompt. By default, all that the model has room for."""
    response_length: Count = 24
    """Tokens in each response."""
    stop_at_eos: bool = False
    """End a response early at the model's end-of-text token."""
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
class TextConfig(LearnConfig, RunConfig):
    """Tune a Hugging Face causal language model to earn a reward while staying close to what it was.

    The reference model for the KL penalty is the model as it began.
    """

    model: str
    """A name on the Hugging Face hub, or a folder."""
    prompts: Path
    """A text file with a prompt on each line, or a table."""
    prompt_column: str | None = None
    """The prompts' column. By default prompt, query, text, messages, question, instruction or problem."""
    reward: str
    """A run of `playout text reward`, a Hugging Face classifier, or a function as MODULE:NAME."""
    test_prompts: Path | None = None
    """The prompts to report on. By default a held-out tenth of the others, and at most 256."""
    preset: Literal["books", "cnndm", "tldr"] | None = None
    """A task of Ziegler et al. 2019. With --learner ppo --lora-rank 0, it also sets the paper's batch size,
    learning rate, KL penalty and length of training."""

    query_length: Count | None = None
    """Keep this many tokens from the start of each prompt. By default, all that the model has room for."""
    response_length: Count | None = None
    """The most tokens in a response."""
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
    stop_at_eos: bool = False
    """End a response early at the model's end-of-text token."""
    chat: bool = False
    """Put each prompt in the model's chat template, as a user's message."""

    reward_label: str | None = None
    """The class that a classifier rewards. By default, the positive one."""
    reward_reads: Literal["response", "both"] | None = None
    """What a reward model reads. By default both, unless it has classes or its labels had no prompts."""
    reward_scale: float = 1.0
    """Multiplies the reward."""
    reward_timeout: RewardTimeout = None

    learner: Literal["ppo", "rloo", "grpo"] = "rloo"
    lora_rank: Natural = 8
    """The rank of the LoRA adapters, or 0 to train all the weights."""
    batch_size: Count | None = None  # type: ignore[assignment]
    """Prompts in each update."""
    samples_per_problem: Natural | None = None
    """The group size: responses sampled for each prompt in an update."""
    micro_batch: Count = 32
    """The most responses to sample or score at once. Raise it on a GPU."""
    max_batch_tokens: Count | None = None
    """The most tokens in a training pass. By default, what the free memory allows."""
    dtype: Dtype = "auto"
    shard: bool = False
    """Under torchrun, divide the weights and the optimiser's state among the ranks, with FSDP2."""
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
    trust_remote_code: bool = False
    """Run the code that comes with the models, if they have any."""
    eval_every: Count = 25
    threads: Natural = 0

    _formerly: ClassVar[dict[str, str]] = {"dtype": "float32"}
    _learners: ClassVar[Learners] = POLICY_LEARNERS | {
        "ppo": POLICY_LEARNERS["ppo"] | {"value_weight": 0.1, "value_clip": 0.2, "whiten_rewards": True}
    }
    _unsuited: ClassVar[dict[str, str]] = {
        "buffers": GRADED,
        "values": "it would turn the model's logits into action values, and leave no language model",
        "es": "it needs many episodes for each weight, and a language model has too many weights",
    }
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"lora_rank": (0,), "preset": tuple(PRESETS)}

    def _defaults(self) -> dict[str, Any]:
        return text_defaults(self)

    def _code(self) -> dict[str, str]:
        named = {"model": self.model, "reward": self.reward}
        return {
            key: x
            for key, x in named.items()
            if self.trust_remote_code or (key == "reward" and names_object(x))
        }

    def _files(self) -> tuple[str, ...]:
        return "model", "reward"


@dataclass(frozen=True, kw_only=True)
class RewardConfig(RunConfig):
    """Fit a reward model to labels: best of N, chosen and rejected, comparisons or ratings.

    The kind of label is told from the columns.
    """

    labels: Annotated[Positional[Path], arg(metavar="LABELS")]
    """A table of labels."""
    prompt_column: str | None = None
    """The prompts' column. By default query, prompt, question, instruction or problem."""
    model: str = "distilbert/distilbert-base-uncased"
    """The causal or encoder model to start from: a name on the Hugging Face hub, or a folder."""
    test_labels: Path | None = None
    """The labels to report on. By default a held-out tenth of the others, and at most 1,000."""
    max_labels: Count | None = None
    """Use only this many labels from the start of the file. By default, all."""
    label_tokenizer: str | None = None
    """The tokeniser of labels that are token ids. By default, GPT-2's."""
    max_length: Count | None = None
    """Read only the last this many tokens of a text. By default, all that the model has room for."""

    policy: str | None = None
    """The model whose samples get rewards of mean 0 and deviation 1. By default --model, if it is causal."""
    prompts: Path | None = None
    """The prompts for those samples. By default, those of the labels."""
    normalize_samples: Count = 256
    """How many samples. With no policy, they are the labels' own texts."""
    response_length: Count = 24
    """Tokens in each of those samples."""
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

    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"lora_rank": (8,)}
    _rules: ClassVar[dict[str, str]] = {"steps": "enough for --epochs passes"}

    def _defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 5e-5}

    def _code(self) -> dict[str, str]:
        return {"model": self.model} if self.trust_remote_code else {}
