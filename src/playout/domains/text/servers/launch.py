"""`playout text serve`: the user's own vLLM, started as Playout needs it."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

from annotated_types import Interval
from tyro.conf import Positional, arg

from playout.errors import InputError, require_extra
from playout.io.terminal import logger

log = logger(__name__)

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""All that vLLM's --max-lora-rank may be."""
_NEEDED = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
_UNLESS_SET = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """Start vLLM on this machine's loopback address, to sample for commands that are given --server.

    Any other arguments after MODEL go to `vllm serve`, as in --tensor-parallel-size 2.
    """

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """What --model will name: a name on the Hugging Face hub, a folder, an adapter's folder or a run."""
    port: Annotated[int, Interval(ge=1, le=65535)] = 8000
    """The port to listen on."""
    lora_rank: Annotated[int, Interval(ge=0, le=_LORA_RANKS[-1])] = 8
    """The largest rank of adapters to make room for, or 0 for none."""


def serve(config: ServeConfig, more: Sequence[str]) -> NoReturn:
    """This process becomes vLLM's."""
    if (program := shutil.which("vllm")) is None:
        raise InputError("there is no `vllm` on the PATH; install vLLM, in this environment or in its own")
    command = [
        "vllm",
        "serve",
        _whole_model(config.model, "--trust-remote-code" in more),
        "--host",
        "127.0.0.1",
        "--port",
        str(config.port),
    ]
    command += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"]
    if config.lora_rank:
        rank = next(rank for rank in _LORA_RANKS if rank >= config.lora_rank)
        command += ["--enable-lora", "--max-lora-rank", str(rank)]
    log.info("%s", shlex.join([*command, *more]))
    log.info("once it has started, use --server http://127.0.0.1:%d", config.port)
    os.execve(program, [*command, *more], _UNLESS_SET | dict(os.environ) | _NEEDED)


def _whole_model(name: str, trusted: bool) -> str:
    """vLLM needs a model of its own, so an adapter is merged into one in the Hugging Face cache."""
    if not any(Path(name, file).exists() for file in ("run.json", "adapter_config.json")):
        return name
    require_extra("transformers", "text")
    from huggingface_hub import cached_assets_path

    from playout.domains.text.models import Pretrained
    from playout.domains.text.tuned import export_merged

    if (source := Pretrained(name, trusted)).base is None:
        return source.location
    merged = cached_assets_path("playout", "merged") / source.adapter_digest()[:16]
    if not merged.exists():
        export_merged(name, merged, trusted)
    log.info("%s is merged in %s, which may be deleted afterwards", name, merged)
    return str(merged)
