"""Continuous batching: a fixed number of rows decode together, and a finished one makes way for the next."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from playout.core.choose import MIN_TEMPERATURE, pick, uniforms
from playout.domains.text.engine.attention import common_start
from playout.domains.text.engine.kv_cache import Capacity, Decode, KVCache, Prefill, Seat
from playout.domains.text.engine.network import Network
from playout.errors import is_out_of_memory
from playout.io.terminal import logger

log = logger(__name__)

_GRAPHED = {"cuda"}
"""Devices where steps have a few fixed shapes, and the host waits for their tokens only now and then."""
_STEPS_AT_ONCE, _FEWEST_ROWS, _SHORTEST = 8, 16, 128

Step = Callable[[], tuple[Tensor, Tensor]]


class Request(NamedTuple):
    prompt: list[int]
    episodes: Sequence[int]
    """The rows of the `Sheet` that continue it."""
    first: int
    end: int
    """The columns that they fill, unless they stop earlier."""


class Sheet(NamedTuple):
    """What is drawn, and the random numbers that decide it. Each is [B, T]."""

    uniforms: Tensor
    actions: Tensor
    logprobs: Tensor


@dataclass
class _Row:
    request: Request
    episode: int
    seat: Seat
    written: int = 0

    @property
    def column(self) -> int:
        return self.request.first + self.written


class Decoder:
    """A network with a KV cache, and on a GPU the CUDA graphs of its steps."""

    def __init__(self, network: Network, capacity: Capacity, max_tokens: int) -> None:
        self.network, self.max_tokens = network, max_tokens
        self.cache = KVCache(capacity, network.device)
        self.tokens = torch.zeros(capacity.rows, dtype=torch.long, device=network.device)
        self.uniforms = uniforms(torch.Generator(network.device), capacity.rows)
        self.graphed = network.device.type in _GRAPHED
        self.steps: dict[tuple[int, int, float | None], Step] = {}
        self.pool = torch.cuda.graph_pool_handle() if network.device.type == "cuda" else None

    @torch.inference_mode()
    def run(
        self, requests: Sequence[Request], sheet: Sheet, stops: set[int], temperature: float | None
    ) -> None:
        """Fill in the `sheet`, greedily if there is no `temperature`. Some tokens may follow a stop."""
        capacity, waiting = self.cache.capacity, deque(requests)
        seated: deque[_Row] = deque()  # their prompt is in the cache
        rows: list[_Row] = []
        finished: list[int] = []
        while waiting or seated or len(finished) < len(rows):
            live = [row for index, row in enumerate(rows) if index not in finished]
            free = sorted(set(range(capacity.prompts)) - {row.seat.prompt for row in (*live, *seated)})
            admitted = {}
            while waiting and free and len(live) + len(seated) < capacity.rows:
                request = admitted[slot := free.pop(0)] = waiting.popleft()
                seated += (_Row(request, x, Seat(slot, n)) for n, x in enumerate(request.episodes))
            self._prefill({slot: request.prompt for slot, request in admitted.items()})
            for index in reversed(finished):
                if seated:
                    rows[index] = seated.popleft()
                elif (last := rows.pop()) and index < len(rows):
                    self.cache.move(len(rows), index, last.written)
                    rows[index] = last
            rows += [seated.popleft() for _ in range(min(len(seated), capacity.rows - len(rows)))]
            finished = self._advance(rows, sheet, stops, temperature)

    def _prefill(self, prompts: dict[int, list[int]]) -> None:
        start = common_start([*prompts.values()]) if prompts else 0
        while prompts:
            taken, size = dict[int, list[int]](), start
            for slot in [*prompts]:
                if not taken or size + len(prompts[slot]) - start <= self.max_tokens:
                    taken[slot] = prompts.pop(slot)
                    size += len(taken[slot]) - start
            layout = Prefill(self.cache, taken)
            self.network.packed(layout.tokens, layout.positions, layout)

    def _advance(
        self, rows: list[_Row], sheet: Sheet, stops: set[int], temperature: float | None
    ) -> list[int]:
        """Decode until some rows have finished, and say which."""
        cache, count, new = self.cache, len(rows), self.tokens.new_tensor
        cache.seat(*zip(*((row.seat, len(row.request.prompt), row.written) for row in rows), strict=True))
        places = new([row.episode * sheet.actions.shape[1] + row.column for row in rows])
        opening = new([-1 if row.written else row.request.prompt[-1] for row in rows])
        self.tokens[:count] = opening.where(opening >= 0, sheet.actions.take(places - 1))
        while True:
            steps = min(
                _STEPS_AT_ONCE if self.graphed else 1, *(row.request.end - row.column for row in rows)
            )
            length = max(row.written for row in rows) + steps
            drawn = []
            for _ in range(steps):
                self.uniforms[:count] = sheet.uniforms.take(places)
                tokens, logprobs = (x[:count] for x in self._step(count, length, temperature))
                sheet.actions.view(-1)[places], sheet.logprobs.view(-1)[places] = tokens, logprobs
                self.tokens[:count] = tokens
                cache.written[:count] += 1
                places += 1
                drawn.append(tokens.clone())
            finished = []
            for index, (row, latest) in enumerate(zip(rows, torch.stack(drawn, 1).tolist(), strict=True)):
                row.written += steps
                if row.column == row.request.end or not stops.isdisjoint(latest):
                    finished.append(index)
            if finished:
                return finished

    def _step(self, rows: int, length: int, temperature: float | None) -> tuple[Tensor, Tensor]:
        if not self.graphed:
            return self._decode(rows, length, temperature)
        capacity = self.cache.capacity
        rows = _bucket(rows, _FEWEST_ROWS, capacity.rows)
        key = rows, _bucket(length, _SHORTEST, capacity.response_length), temperature
        if key not in self.steps:
            self.steps[key] = self._captured(partial(self._decode, *key))
        return self.steps[key]()

    def _decode(self, rows: int, length: int, temperature: float | None) -> tuple[Tensor, Tensor]:
        """It changes nothing but the cache's entries for these tokens, so it may be repeated."""
        layout = Decode(self.cache, rows, length)
        logits = self.network.head(self.network.packed(self.tokens[:rows], layout.positions, layout))
        if temperature is None:
            largest, tokens = logits.max(1)
            return tokens, largest - largest  # zero, or NaN if `largest` is not finite
        # In place, since fresh memory for each copy of the logits would cost more than the arithmetic.
        weights = logits.sub_(logits.amax(1, keepdim=True)).div_(max(temperature, MIN_TEMPERATURE)).exp_()
        tokens = pick(weights, self.uniforms[:rows])
        return tokens, (weights.gather(1, tokens[:, None])[:, 0] / weights.sum(1)).log()

    def _captured(self, step: Step) -> Step:
        """`step` as a CUDA graph, if the model allows that and a replay gives the same."""
        if self.pool is None:
            return step
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.device(self.network.device), torch.cuda.stream(side := _side_stream()):
                expected = step()
                with torch.cuda.graph(graph, self.pool, side, capture_error_mode="thread_local"):
                    found = step()
                graph.replay()
                side.synchronize()
        except RuntimeError as error:  # as when a layer waits for a number from the device
            if is_out_of_memory(error):
                raise
            log.debug("capturing a step failed", exc_info=True)
        else:
            if (found[0] == expected[0]).float().mean() > 0.8:  # atomic sums may round otherwise
                return partial(_replayed, graph, found)
        log.warning(
            "%s cannot decode from a CUDA graph, so it will be slower", type(self.network.model).__name__
        )
        self.pool = None
        return step


def _replayed(graph: torch.cuda.CUDAGraph, outputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    graph.replay()
    return outputs


def _side_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def _bucket(size: int, least: int, most: int) -> int:
    return min(max(2 ** math.ceil(math.log2(size)), least), most)
