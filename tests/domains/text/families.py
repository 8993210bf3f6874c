"""Tiny random models of many architectures, and the plain forward pass that they are tested against."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from playout.core.backend import Backend, seeded_globals
from playout.domains.text.data.queries import Query
from playout.domains.text.engine.adapters import Adapters
from playout.domains.text.engine.policy import LanguagePolicy

BACKEND = Backend.of("auto")
"""On a machine with a GPU, these tests run there."""
QUERIES = [Query(tokens) for tokens in ([5], [0, 3, 0, 7, 9, 2, 1], [4, 4, 8])]

GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
EXPERTS = GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
PACKED = {
    "gpt2": {},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED | {"sliding_window": 4, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.3},
    "gemma3_text": GROUPED | {"sliding_window": 4},
    "granite": GROUPED | {"logits_scaling": 3.0},
    "cohere": GROUPED | {"logit_scale": 0.5},
    "phi3": GROUPED
    | {"original_max_position_embeddings": 6, "max_position_embeddings": 32, "rope_parameters": LONGROPE},
    "mixtral": EXPERTS,
    "phimoe": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 32},
    "gpt_neox": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.3},
}
UNPACKED = {"bloom": {}, "gpt_oss": EXPERTS | {"sliding_window": 4}, "mamba": {}, "openai-gpt": {}}
FAMILIES = PACKED | UNPACKED
_TARGETS = {"target_modules": "all-linear", "exclude_modules": ["router"]}


def tiny(family, **settings):
    sizes = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.3}
    with seeded_globals(0):
        own = copy.deepcopy(FAMILIES.get(family, {})) | settings
        config = AutoConfig.for_model(family, **sizes, **tokens, **own)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def nudge(model, size=0.1):
    """Change all that learns, as an update would."""
    with seeded_globals(1):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += size * torch.randn(weight.shape).to(weight.device)
    return model


def pair(family, rank=0, backend=BACKEND, **options):
    """A policy, and a model with the same weights that Playout has not touched."""
    model, plain = tiny(family), tiny(family)
    if rank:
        with seeded_globals(0), warnings.catch_warnings(action="ignore"):
            Adapters(model, rank)
            get_peft_model(plain, LoraConfig(r=rank, lora_alpha=2 * rank, **_TARGETS))
        plain.load_state_dict(nudge(model).state_dict())
    return LanguagePolicy(model, backend, **options), plain.eval().to(backend.device)


def distributions(model, episodes):
    """For each episode, its tokens and what they were drawn from: one pass over the text so far for each."""
    for row, length in enumerate(episodes.lengths):
        query, response = episodes.problems[episodes.problem[row]].tokens, episodes.actions[row, :length]
        text = torch.cat([response.new_tensor(query), response])[None]
        if getattr(model.config, "original_max_position_embeddings", None):
            ends = range(len(query), text.shape[1])
            logits = torch.stack([model(text[:, :end]).logits[0, -1] for end in ends])
        else:  # later tokens change nothing
            logits = model(text).logits[0, len(query) - 1 : -1]
        yield response, torch.distributions.Categorical(logits=logits / episodes.temperature)


@torch.no_grad()
def assert_plain(model, episodes, logprobs=None, tolerance=1e-4):
    found = episodes.flatten(episodes.logprobs if logprobs is None else logprobs)
    plain = torch.cat([chances.log_prob(tokens) for tokens, chances in distributions(model, episodes)])
    torch.testing.assert_close(found, plain, atol=tolerance, rtol=0)
