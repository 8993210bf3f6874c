from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from playout.engine.config import PlayConfig
from playout.runtime.config import Count


@dataclass(frozen=True, kw_only=True)
class TextSampleConfig(PlayConfig):
    """Continue prompts with a Hugging Face causal language model.

    The temperature is 1 unless you give one. --nsamples 0 goes on until interrupted.
    """

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A name on the Hugging Face hub, or a folder."""
    prompts: Path
    """A text file with a prompt on each line, or a table with a column named prompt or text."""
    query_length: Count | None = None
    """Keep this many tokens from the start of each prompt. By default, all that the model has room for."""
    response_length: Count = 24
    """Tokens in each response."""
    stop_at_eos: bool = False
    """End a response early at the model's end-of-text token."""
    device: str = "auto"
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""
    batch_size: Count = 32
