"""The built-in sampler: `rollout` for a language model, on a copy of its weights that suits decoding."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from playout.core.choose import Choose, Greedy, Sample, uniforms
from playout.core.collectors import Rollout
from playout.core.episodes import join
from playout.core.rollout import rollout
from playout.core.types import Episodes
from playout.domains.text.data.queries import Query
from playout.domains.text.engine.adapters import merged_weights, unadapted
from playout.domains.text.engine.decoder import Decoder, Request, Sheet
from playout.domains.text.engine.kv_cache import Capacity
from playout.domains.text.engine.layers import pack, twin
from playout.domains.text.engine.memory import free_bytes
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.task import Note, TextRollout, TextTask, episodes_of
from playout.errors import NonFiniteError, out_of_memory

_PROMPT_STEP = 64


class BuiltInSampler:
    """Each call takes a snapshot of the policy's weights, and gives a `rollout` that plays it.

    A GPU keeps a snapshot that is done with, and refills it, so that its CUDA graphs stay good.
    Where there is no room for a copy, the policy itself decodes, adapters and all.
    """

    def __init__(self, policy: LanguagePolicy, rows_flag: str = "--micro-batch") -> None:
        self.policy, self.advice = policy, f"in sampling; lower {rows_flag} or --response-length"
        bare = unadapted(policy)
        self.outline, self.spare = _without_weights(bare), list[_Snapshot]()
        size = sum(weight.numel() for weight in bare.parameters()) * policy.network.dtype.itemsize
        self.has_room = 1.5 * size < free_bytes(policy.model.device)

    def __call__(self) -> Rollout:
        try:
            snapshot = self.spare.pop()
        except IndexError:
            snapshot = _Snapshot(
                _without_weights(self.outline) if self.has_room else self.policy, self.advice
            )
        if self.has_room:
            with out_of_memory(self.advice):
                self._fill(snapshot.policy)
        play = TextRollout(snapshot.draw)
        if self.policy.model.device.type == "cuda":
            weakref.finalize(play, self.spare.append, snapshot)
        return play

    def _fill(self, copy: LanguagePolicy) -> None:
        """With adapters merged, matrices in the dtype of the products, and packed if that pays."""
        model, network = copy.model, copy.network
        for name, weight in merged_weights(self.policy.model):
            if not (own := model.get_parameter(name)).numel():
                own.data = weight.to(network.dtype) if weight.ndim > 1 else weight
            elif own.data_ptr() != weight.data_ptr():
                own.copy_(weight)
            if network.packs_up_to:
                pack(model.get_submodule(name.rpartition(".")[0]))
        if network.packs_up_to:  # the head may be tied to the embedding, and have no name of its own
            pack(model.get_output_embeddings())


def _without_weights(policy: LanguagePolicy) -> LanguagePolicy:
    empty = torch.empty(0, device=policy.model.device)
    copy = twin(policy, [(weight, nn.Parameter(empty, False)) for weight in policy.parameters()])
    copy.value_head = None
    return copy


class _Snapshot:
    def __init__(self, policy: LanguagePolicy, advice: str) -> None:
        self.policy, self.advice, self.lock = policy, advice, threading.Lock()
        self.decoder: Decoder | None = None

    def draw(
        self, task: TextTask, queries: list[Query], counts: list[int], choose: Choose, rng: torch.Generator
    ) -> Episodes:
        problem = torch.repeat_interleave(torch.tensor(counts, device=rng.device))
        longest = max(len(query.tokens) for query in queries) + task.horizon - 1
        quick = type(choose) in (Sample, Greedy) and longest <= self.policy.network.packs_up_to
        with out_of_memory(self.advice):
            return (self._decoded if quick else self._plain)(task, queries, problem, choose, rng)

    def decode(
        self, requests: Sequence[Request], sheet: Sheet, stops: set[int], temperature: float | None
    ) -> None:
        policy = self.policy
        rows = min(policy.max_rows, sum(len(request.episodes) for request in requests))
        requests = [
            request._replace(episodes=request.episodes[first : first + rows])
            for request in requests
            for first in range(0, len(request.episodes), rows)
        ]
        group, longest = max(len(x.episodes) for x in requests), max(len(x.prompt) for x in requests)
        needed = Capacity(
            prompts=min(len(requests), rows, 2 * -(-rows // group)),  # some serve only a straggler
            prompt_length=longest + (-longest % _PROMPT_STEP if sheet.actions.is_cuda else 0),
            group=group,
            rows=rows,
            response_length=max(request.end - request.first for request in requests),
        )
        with self.lock, policy.network.precision():
            if self.decoder is None or not _serves(self.decoder.cache.capacity, needed):
                self.decoder = None  # frees its cache first
                self.decoder = Decoder(policy.network, needed, policy.max_tokens)
            self.decoder.run(requests, sheet, stops, temperature)
            if not sheet.actions.is_cuda:  # with no graphs to keep, the memory is better spent on scoring
                self.decoder = None

    def _decoded(
        self, task: TextTask, queries: list[Query], problem: Tensor, choose: Choose, rng: torch.Generator
    ) -> Episodes:
        """Each token has its random number in advance, so the order of the work does not matter."""
        horizon, stops = task.horizon, set(task.stop_tokens)
        chance = uniforms(rng, horizon, len(problem)).T.contiguous()
        sheet = Sheet(chance, problem.new_zeros(chance.shape), torch.zeros(chance.shape, device=rng.device))
        temperature = None if isinstance(choose, Greedy) else choose.temperature
        bounds = pairwise(accumulate(problem.bincount(minlength=len(queries)).tolist(), initial=0))

        # Past LongRoPE's switch all that is cached is out of date, so a text starts again as a prompt.
        short, long = list[Request](), list[Request]()
        for query, rows in zip(queries, bounds, strict=True):
            room = self.policy.network.rope_switch + 1 - len(query.tokens)
            if room > 0:
                short.append(Request(query.tokens, range(*rows), 0, int(min(room, horizon))))
            else:
                long.append(Request(query.tokens, range(*rows), 0, horizon))
        if short:
            self.decode(short, sheet, stops, temperature)
        for prompt, episodes, _, end in short:
            begun = ((row, sheet.actions[row, :end].tolist()) for row in episodes if end < horizon)
            long += [Request(prompt + x, [row], end, horizon) for row, x in begun if stops.isdisjoint(x)]
        if long:
            self.decode(long, sheet, stops, temperature)

        found = episodes_of(task, queries, problem, sheet.actions, sheet.logprobs, choose.temperature)
        if len(wrong := found.logprobs.isnan().nonzero()):
            row, step = wrong[0].tolist()
            raise NonFiniteError(f"the policy's logits are not finite in episode {row}, step {step}")
        return found

    def _plain(
        self, task: TextTask, queries: list[Query], problem: Tensor, choose: Choose, rng: torch.Generator
    ) -> Episodes:
        policy, parts = self.policy, []
        for rows in problem.split(min(policy.max_rows, len(problem))):
            own, counts = rows.unique(return_counts=True)
            played = [queries[index] for index in own.tolist()]
            parts.append(rollout(task, policy, played, rng=rng, choose=choose, samples=counts))
        return replace(join(parts, queries), problem=problem, _notes=[Note() for _ in problem])


def _serves(held: Capacity, needed: Capacity) -> bool:
    """Whether a cache is large enough, and not so large as to waste much work."""
    return all(need <= have <= 2 * need for have, need in zip(held, needed, strict=True))
