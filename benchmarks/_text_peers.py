"""Other trainers and samplers on the chat setting, each with the fastest settings found for it.

Each takes the prompts of several updates. The first update is an untimed warm-up, and each later one is a
`Turn`. All use as many threads as torch does here. Keywords override a peer's settings, to try others.
"""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from _chat import Conversation, Turn, Work, reward, token_ids

Tokens = list[list[int]]


class NotInstalled(Exception):
    """The peer cannot run here. The message says what it lacks."""


def trl(work: Work, prompts: Sequence[Conversation], micro_batch: int = 0, **settings: Any) -> list[Turn]:
    """Whole updates of `GRPOTrainer`. On a CPU, where one takes minutes, the warm-up is a small one."""
    _require("trl")
    if work.device != "cpu":
        return _trl_updates(work, prompts, micro_batch, settings)[1:]
    _trl_updates(replace(work, prompts=1, reply_length=4), prompts[:1], micro_batch, settings)
    return _trl_updates(work, prompts[work.prompts :], micro_batch, settings)


def _trl_updates(work: Work, prompts: Sequence[Conversation], micro_batch: int, settings: dict) -> list[Turn]:
    import datasets
    import peft
    from trl import GRPOConfig, GRPOTrainer

    replies, gpu = work.prompts * work.group, work.device != "cpu"
    micro_batch = min(micro_batch or (32 if gpu else 2), replies)
    tokens, starts, ends = [], [], []

    def vowels(prompts: list, completions: list, completion_ids: Tokens, **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return reward(prompts, [reply[0]["content"] for reply in completions])

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            starts.append(time.perf_counter())

        def on_step_end(self, *_: object, **__: object) -> None:
            if gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    chosen = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": replies // micro_batch,
        "activation_checkpointing": False,
        "bf16": work.dtype == "bfloat16",
        "use_transformers_continuous_batching": gpu,
        "generation_kwargs": {} if work.stops else {"eos_token_id": -1},
    }
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            num_generations=work.group,
            max_completion_length=work.reply_length,
            learning_rate=work.learning_rate,
            lr_scheduler_type="constant",
            beta=work.beta,
            max_steps=len(prompts) // work.prompts,
            shuffle_dataset=False,
            disable_dropout=True,
            use_cpu=not gpu,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **chosen | settings,
        )
        trainer = GRPOTrainer(
            model=_model(work),
            reward_funcs=vowels,
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            processing_class=transformers.AutoTokenizer.from_pretrained(work.model),
            peft_config=peft.LoraConfig(
                r=work.rank, lora_alpha=2 * work.rank, target_modules="all-linear", task_type="CAUSAL_LM"
            ),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [Turn(count, end - start) for count, start, end in zip(tokens, starts, ends, strict=True)]


def generate(work: Work, prompts: Sequence[Conversation], **settings: Any) -> list[Turn]:
    """Sampling alone, with transformers' `generate`."""
    model, end = _model(work), _end(work)
    chosen = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    chosen |= {"num_return_sequences": work.group, "max_new_tokens": work.reply_length}
    chosen |= {"eos_token_id": end if work.stops else None, "pad_token_id": end}

    @torch.inference_mode()
    def sample(batch: Tokens) -> Tokens:
        ids = torch.tensor(batch, device=work.device)
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), **chosen | settings)
        replies = rows[:, work.prompt_length :].tolist()
        return [row[: row.index(end) + 1] if work.stops and end in row else row for row in replies]

    return _timed(sample, work, prompts)


_VLLM = """
import json, sys, time
from vllm import LLM, SamplingParams
engine, sampling, batches = json.load(sys.stdin)
llm, turns = LLM(**engine), []
for batch in batches:
    start = time.perf_counter()
    done = llm.generate([{"prompt_token_ids": x} for x in batch], SamplingParams(**sampling), use_tqdm=False)
    turns.append([sum(len(y.token_ids) for x in done for y in x.outputs), time.perf_counter() - start])
print("TURNS", json.dumps(turns[1:]), flush=True)
"""


def vllm(work: Work, prompts: Sequence[Conversation], variables=None, **settings: Any) -> list[Turn]:
    """Sampling alone, with vLLM's CPU build run by the python in $PLAYOUT_VLLM.

    Left alone it looks up an outside route and sends usage statistics, so it runs with loopback only.
    """
    if not (python := os.environ.get("PLAYOUT_VLLM")):
        raise NotInstalled("PLAYOUT_VLLM does not name the python of an environment with vLLM")
    offline = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], capture_output=True).returncode:
        raise NotInstalled("vLLM is run without a network, which needs `ip` and the right to `unshare -n`")
    cores = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
    openmp = Path(python).absolute().parents[1] / "lib/libiomp5.so"
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "LD_PRELOAD": ":".join(filter(None, [find_library("tcmalloc_minimal"), str(openmp)])),
    } | (variables or {})
    engine = {
        "model": _folder(work),
        "dtype": work.dtype,
        "max_model_len": work.prompt_length + work.reply_length,
        "generation_config": "vllm",
        "enable_prefix_caching": True,
        "enforce_eager": True,
    }
    sampling = {"n": work.group, "max_tokens": work.reply_length, "ignore_eos": not work.stops}
    job = json.dumps([engine | settings, sampling | {"detokenize": False}, _batches(work, prompts)])
    line = [*offline, python, "-c", _VLLM]
    done = subprocess.run(line, input=job, env=os.environ | variables, capture_output=True, text=True)
    assert "TURNS" in done.stdout, done.stdout + done.stderr
    return [Turn(*turn) for turn in json.loads(done.stdout.split("TURNS")[1].splitlines()[0])]


def llama_cpp(work: Work, prompts: Sequence[Conversation], *flags: str) -> list[Turn]:
    """Sampling alone, with the `llama-server` on the PATH, once its greedy reply equals transformers'."""
    if not shutil.which("llama-server"):
        raise NotInstalled("llama-server is not on the PATH; conda-forge has it as llama.cpp")
    _require("gguf")
    assert (work.dtype, work.device) == ("float32", "cpu")
    model, first = _model(work), token_ids(work, prompts[:1])
    greedy = model.generate(torch.tensor(first), do_sample=False, max_new_tokens=32)[0, work.prompt_length :]
    # A chain of one sampler has no top-k, top-p or min-p, and never sorts the vocabulary.
    request = {"samplers": ["temperature"], "temperature": 1, "ignore_eos": not work.stops}
    request |= {"n_cmpl": work.group, "n_predict": work.reply_length}
    with _llama_server(work, model, flags) as complete:
        assert complete(prompt=first, temperature=0, n_predict=32) == [greedy.tolist()]
        return _timed(lambda batch: complete(prompt=batch, **request), work, prompts)


@contextmanager
def _llama_server(work: Work, model: Any, flags: Sequence[str]) -> Iterator[Callable[..., Tokens]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, slots = f"http://127.0.0.1:{port}", work.prompts * work.group
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(**request: object) -> Tokens:
        body = json.dumps(request | {"return_tokens": True, "response_fields": ["tokens"]}).encode()
        with direct.open(f"{url}/completion", body) as answer:
            found = json.load(answer)
        return [reply["tokens"] for reply in (found if isinstance(found, list) else [found])]

    def ready() -> bool:
        with suppress(OSError), direct.open(f"{url}/health"):
            return True
        return False

    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "model.gguf"), Path(folder, "log")
        _write_gguf(model, _end(work), file)
        line = ["llama-server", "--model", file, "--host", "127.0.0.1", "--port", port, "--offline"]
        line += ["--threads", torch.get_num_threads(), "--cache-type-k", "f32", "--cache-type-v", "f32"]
        line += ["--parallel", slots, "--ctx-size", slots * (work.prompt_length + work.reply_length + 1)]
        line += ["--cache-ram", 0, "--device", "none", "--flash-attn", "off"]  # BLAS and that are slower
        with log.open("w") as sink:
            server = subprocess.Popen([*map(str, line), *flags], stdout=sink, stderr=sink)
        try:
            while not ready():
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield complete
        finally:
            server.kill()
            server.wait()


def _write_gguf(model: Any, end: int, file: Path) -> None:
    """A Llama's weights. Only ids go in and out, so the vocabulary is numbers, and `end` alone stops."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    assert config.model_type == "llama", config.model_type
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"{n}," for n in range(config.vocab_size)])
    writer.add_eos_token_id(end)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates one half of a head against the other; llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _timed(sample: Callable[[Tokens], Tokens], work: Work, prompts: Sequence[Conversation]) -> list[Turn]:
    turns = []
    for batch in _batches(work, prompts):
        start = time.perf_counter()
        replies = sample(batch)
        turns.append(Turn(sum(map(len, replies)), time.perf_counter() - start))
        assert len(replies) == work.prompts * work.group
    return turns[1:]


def _batches(work: Work, prompts: Sequence[Conversation]) -> list[Tokens]:
    ids = token_ids(work, prompts)
    return [ids[start : start + work.prompts] for start in range(0, len(ids), work.prompts)]


def _model(work: Work) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype).to(work.device)


def _end(work: Work) -> int:
    return transformers.AutoTokenizer.from_pretrained(work.model).eos_token_id


def _folder(work: Work) -> str:
    """Where the model is on disk, fetched if need be."""
    _model(work)
    return str(Path(transformers.utils.cached_file(work.model, "config.json")).absolute().parent)


def _require(package: str) -> None:
    if not importlib.util.find_spec(package):
        raise NotInstalled(f"{package} is not installed; it is in the `bench` extra")
