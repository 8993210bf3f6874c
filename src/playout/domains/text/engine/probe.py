"""Trying a model on a few tokens when it loads, to find the quickest way that equals a plain pass."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from playout.core.batch import take
from playout.domains.text.engine import attention
from playout.domains.text.engine.head import Head
from playout.domains.text.engine.kv_cache import Capacity, Decode, KVCache, Prefill, Seat
from playout.domains.text.engine.layers import Checkpointable, Exclusive, blocks, extend, speed_up
from playout.domains.text.engine.network import Group, Network, Padded
from playout.domains.text.models import quiet
from playout.errors import InputError, is_out_of_memory
from playout.io.terminal import logger

log = logger(__name__)

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


@torch.no_grad()
def probe(model: PreTrainedModel, dtype: torch.dtype) -> Network:
    """This also gives the model the layers and the attention that suit it."""
    layer = speed_up(model.eval()).get_output_embeddings()
    for block in blocks(model):
        extend(block, Checkpointable)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default ignores the cap
    if dtype != torch.float32:  # a residual stream in float32 halves the gap between sampler and trainer
        model.get_input_embeddings().register_forward_hook(_in_float32)
    head = Head(None, layer.weight.shape[1], model.config.get_text_config().vocab_size)
    network = Network(model, head, dtype=dtype, rope_switch=_rope_switch(model))
    with network.precision(), quiet():
        network = _with_head(network, layer)
        a, b, c = (head.vocabulary * n // 4 for n in (1, 2, 3))
        groups = [Group([a, b, c], [[a, b], [b, c]]), Group([c, b], [[c, a]])]
        texts = Padded.of([prompt + x for prompt, each in groups for x in each], model.device)
        plain = network.unpadded(texts, 3)
        if not _close(plain[0, 0], plain[1, 0], _TOLERANCE[dtype] / 10):
            raise InputError(f"{model.name_or_path} is not a causal model: it looks at later tokens")

        def agrees(way: Callable[[], Tensor]) -> bool:
            try:
                return _close(way(), plain, _TOLERANCE[dtype])
            except _FAILURES as error:
                if is_out_of_memory(error):
                    raise
                log.debug("a quicker pass failed", exc_info=True)
                return False

        own, windows = model.config._attn_implementation, set[int | None]()
        packing = replace(network, packs_up_to=math.inf)

        def packed() -> Tensor:
            model.set_attn_implementation(attention.NAME)
            return packing.states(groups).view_as(plain)

        if network.trunk and agrees(packed) and agrees(lambda: _decoded(packing, groups, windows)):
            network = replace(network, packs_up_to=_packing_limit(model, any(windows)))
        if not network.packs_up_to:
            model.set_attn_implementation(own)
        network = replace(network, pads=agrees(lambda: _decoded_padded(network, texts)))
    if not network.packs_up_to:
        way = "padded rows" if network.pads else "the whole text for each token"
        log.warning("%s does not suit packed tokens; it runs slower, on %s", type(model).__name__, way)
    return network


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).float().norm() <= tolerance * expected.float().norm())


def _in_float32(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def _with_head(network: Network, layer: nn.Module) -> Network:
    """Have the output layer give known logits, and read the scale and the cap off what becomes of them."""
    model, seen = network.model, []
    known = torch.linspace(-100, 100, network.head.vocabulary, device=model.device)
    known[:2] = known.new_tensor([2**-20, 2**40])

    def intercept(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        seen.append(inputs[0])
        return known.clone().expand(*output.shape[:-1], -1).contiguous()

    trunks = {name: part for name, part in model.named_children() if isinstance(part, PreTrainedModel)}
    if len(trunks) != 1 or not isinstance(layer, nn.Linear) or layer.out_features != len(known):
        return network
    tokens = Padded.of([[len(known) // 2]], model.device)
    with layer.register_forward_hook(intercept):
        logits = model(input_ids=tokens.tokens).logits[0, 0].float()
    scale, cap = float(logits[0] / known[0]), float(logits[1])
    head = replace(network.head, layer=layer, scale=scale, cap=cap if cap < 2**20 else None)
    found = replace(network, head=head, trunk=next(iter(trunks)))
    states = found.padded(tokens, 1)[0]
    fed = (
        len(seen) == 1 and seen[0].shape == states.shape and _close(seen[0], states, _TOLERANCE[found.dtype])
    )
    return found if fed and torch.allclose(head.finish(known), logits, rtol=1e-5) else network


def _decoded(network: Network, groups: list[Group], windows: set[int | None]) -> Tensor:
    """Through the KV cache. The `windows` that layers ask for are noted."""
    cache, lengths = KVCache(Capacity(2, 3, 2, 3, 3), network.device), [len(x.prompt) for x in groups]
    prefill = Prefill(cache, {slot: group.prompt for slot, group in enumerate(groups)})
    network.packed(prefill.tokens, prefill.positions, prefill)
    seats, states = [Seat(0, 0), Seat(0, 1), Seat(1, 0)], []
    rows = [prompt[-1:] + x for prompt, continuations in groups for x in continuations]
    for written, column in enumerate(torch.tensor(rows, device=network.device).T):
        cache.seat(seats, [lengths[seat.prompt] for seat in seats], [written] * len(seats))
        step = Decode(cache, len(seats), written + 1)
        states.append(network.packed(column, step.positions, step))
        windows.update(step.biases)
    return torch.stack(states, 1)


def _decoded_padded(network: Network, texts: Padded) -> Tensor:
    """Through the model's own cache, whose rows are reordered on the way."""
    back = torch.arange(len(texts.tokens), device=network.device).flip(0)
    first, cache = network.padded(take(Padded(*(x[:, :-1] for x in texts)), back), 2, use_cache=True)
    cache.reorder_cache(back)
    return torch.cat([first[back], network.padded(texts, 1, cache, use_cache=True)[0]], 1)


def _packing_limit(model: PreTrainedModel, told_of_windows: bool) -> float:
    """A few tokens cannot show what sets in only in a long text, so that is read from the config."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - _ATTENTION:
        return 0
    names = ["attention_chunk_size", "index_topk", "keep_window_size"]
    names += [] if told_of_windows or kinds == {"full_attention"} else ["sliding_window"]
    limits = [getattr(config, name, None) for name in names]
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    return min(filter(None, limits), default=math.inf)


def _rope_switch(model: PreTrainedModel) -> float:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    for name, part in model.named_modules():
        if name.endswith("rotary_emb"):  # it writes the frequencies for each pass into a buffer
            extend(part, Exclusive)
    return rope["original_max_position_embeddings"]
