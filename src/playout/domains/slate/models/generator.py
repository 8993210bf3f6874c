"""The policies that build a list. Their scores serve as logits, Q values or predicted responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from playout.core.batch import take
from playout.core.types import Episodes, Output, Scores
from playout.domains.slate.config import EvaluatorKind, GeneratorKind
from playout.domains.slate.data.requests import Requests, lookup
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.models.clicks import ClickModel, FrozenModel
from playout.domains.slate.models.encoder import CODE, REPEATS, Codes, Encoder, kinds, repeats
from playout.domains.slate.task import Seen


class _Memory(NamedTuple):
    keys: Tensor
    """[B, N, W]"""
    kinds: Tensor
    """[B, N, C]"""
    free: Tensor
    """Bool [B, N]"""
    state: Tensor
    """[B, W]"""
    length: Tensor
    picked: Tensor
    """[B, t, C], the kinds of the picks so far."""
    started: bool = False


class Generator(nn.Module):
    """Scores each candidate against the list so far, which a GRU reads.

    A `pointer` compares a query made from the GRU's state with each candidate's key. A `gru`
    advances the state once for each candidate. An `mlp` sees only the candidate, the position
    and the last response. One that `plans` also knows what is left: candidates and places.
    If `codes` is a module, it is trained with the rest.
    """

    def __init__(
        self,
        schema: Schema,
        kind: GeneratorKind,
        width: int,
        codes: Codes,
        code_width: int,
        *,
        plans: bool,
        values: bool = False,
    ) -> None:
        super().__init__()
        self.kind, self.codes, self.plans, self.top = kind, codes, plans, schema.top
        self.comparable = 0 if kind == "mlp" else schema.comparable
        self.key = nn.Linear(code_width, width)
        self.places, self.remaining = (nn.Parameter(torch.randn(schema.k, width) * 0.1) for _ in range(2))
        self.response, self.hidden_pick = (nn.Parameter(torch.randn(width) * 0.3) for _ in range(2))
        self.repeated = nn.Parameter(torch.randn(REPEATS * self.comparable, width) * 0.3)
        self.start, self.rest = nn.Linear(width, width), nn.Linear(width, width)
        self.reader = nn.GRU(width, width, batch_first=True)
        self.query = nn.Linear(width, 2 * width)
        self.trial = nn.GRUCell(width, width) if kind == "gru" else None
        self.head = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 1))
        self.critic = (
            nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1)) if values else None
        )

    def begin(self, requests: Requests) -> _Memory:
        pool, rows, free = requests.candidates()
        keys, alike = self.key(self.codes(pool, rows)), kinds(pool, rows, self.comparable)
        state = self.start(_mean(keys, free[:, None])[:, 0]) if self.plans else torch.zeros_like(keys[:, 0])
        return _Memory(keys, alike, free, state, requests.length, alike[:, :0])

    def step(self, memory: _Memory, obs: Seen) -> tuple[Output, _Memory]:
        keys, alike, free, state, length, picked, started = memory
        pick, response = obs.pick[:, None], obs.response[:, None]
        if started:
            state = self._advance(state, _at(keys, pick)[:, 0], response)
            free, picked = free.scatter(1, pick, False), torch.cat([picked, _at(alike, pick)], 1)
        memory = _Memory(keys, alike, free, state, length, picked, True)
        t = torch.full((1,), picked.shape[1], device=pick.device)
        scores, value = self._scores(
            memory, t, state[:, None], free[:, None], response, repeats(picked, alike)[:, -1:]
        )
        return Output(scores[:, 0], None if value is None else value[:, 0]), memory

    def score(self, episodes: Episodes) -> Scores:
        scores, values = self.along(episodes)
        return Scores.from_logits(scores, episodes, values)

    def along(self, episodes: Episodes, hidden: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Scores [B, T, N] and values [B, T]. Later steps are not told the picks `hidden` [B, T]."""
        memory = take(self.begin(episodes.problems), episodes.problem)
        picks, responses = episodes.actions[:, :-1], episodes.obs.response
        chosen, counted = _at(memory.keys, picks), None
        if hidden is not None:
            counted = ~hidden[:, :-1]
            chosen = chosen.where(counted[..., None], self.hidden_pick)
        states = memory.state[:, None]
        if picks.shape[1]:
            states = torch.cat([states, self._read(memory.state, chosen, responses[:, 1:])], 1)
        t = torch.arange(states.shape[1], device=picks.device)
        repeated = repeats(_at(memory.kinds, picks), memory.kinds, counted)
        taken = nn.functional.one_hot(episodes.actions, memory.free.shape[1])
        free = (memory.free[:, None] & (taken.cumsum(1) == taken)) | ~episodes.valid[..., None]  # rules aside
        return self._scores(memory, t, states, free, responses, repeated)

    def _advance(self, state: Tensor, chosen: Tensor, response: Tensor) -> Tensor:
        """`_read` for one step."""
        if self.kind == "mlp":
            return state
        inputs = chosen + response / self.top * self.response
        return _gru_cell(inputs, state, self.reader.all_weights[0])

    def _read(self, state: Tensor, chosen: Tensor, responses: Tensor) -> Tensor:
        if self.kind == "mlp":
            return state[:, None].expand_as(chosen)
        return self.reader(chosen + responses[..., None] / self.top * self.response, state[None])[0]

    def _scores(
        self, memory: _Memory, t: Tensor, states: Tensor, free: Tensor, responses: Tensor, repeated: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """At the steps `t` [T], given `states` [B, T, W], `free` [B, T, N] and `repeated` [B, T, N, 3·C]."""
        keys, last = memory.keys, len(self.places) - 1
        context = self.places[t.clamp(max=last)] + responses[..., None] / self.top * self.response
        if self.plans:
            context = context + lookup(self.remaining, (memory.length[:, None] - 1 - t).clamp(0, last))
            context = context if self.kind == "mlp" else context + self.rest(_mean(keys, free))
        added, query = self.query(states).chunk(2, -1)
        tokens = (repeated @ self.repeated).add_(keys[:, None])
        if (trial := self.trial) is not None:
            weights = trial.weight_ih, trial.weight_hh, trial.bias_ih, trial.bias_hh
            tokens = _gru_cell(tokens + context[:, :, None], states[:, :, None], weights)
        else:
            tokens = tokens.add_((context + added)[:, :, None]).relu_()
        scores = self.head(tokens)[..., 0]
        if self.kind == "pointer":
            scores = scores + query @ keys.mT / keys.shape[-1]
        return scores, None if self.critic is None else self.critic(torch.cat([states, context], -1))[..., 0]


def _gru_cell(inputs: Tensor, state: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`torch.gru_cell`, but `state` may be broadcast, and a population of policies can share the call."""
    new, old = nn.functional.linear(inputs, *weights[::2]), nn.functional.linear(state, *weights[1::2])
    width = state.shape[-1]
    reset, keep = (new[..., :-width] + old[..., :-width]).sigmoid().chunk(2, -1)
    proposed = (new[..., -width:] + reset * old[..., -width:]).tanh()
    return proposed + keep * (state - proposed)


def _at(table: Tensor, picks: Tensor) -> Tensor:
    """Of `table` [B, N, D], the rows `picks` [B, T]."""
    return table.gather(1, picks[..., None].expand(-1, -1, table.shape[2]))


def _mean(keys: Tensor, among: Tensor) -> Tensor:
    """A summary [B, T, W] of the candidates `among` [B, T, N]."""
    weights = among.to(keys.dtype)
    return weights / weights.sum(-1, keepdim=True) @ keys.relu()


class MBCALPolicy(nn.Module):
    """MBCAL's policy: the predicted response to a candidate, plus its predicted effect on later ones."""

    def __init__(self, response: Generator, credit: Generator) -> None:
        super().__init__()
        self.response, self.credit = response, credit

    def begin(self, requests: Requests) -> tuple[_Memory, _Memory]:
        return self.response.begin(requests), self.credit.begin(requests)

    def step(self, memory: tuple[_Memory, _Memory], obs: Seen) -> tuple[Output, tuple[_Memory, _Memory]]:
        (now, first), (later, second) = self.response.step(memory[0], obs), self.credit.step(memory[1], obs)
        return Output(self._total(now.logits, later.logits)), (first, second)

    def score(self, episodes: Episodes) -> Scores:
        now, later = self.response.along(episodes)[0], self.credit.along(episodes)[0]
        return Scores.from_logits(self._total(now, later), episodes)

    def _total(self, now: Tensor, later: Tensor) -> Tensor:
        return (now.sigmoid() + later) * self.response.top


@dataclass(frozen=True)
class Shape:
    """The few settings that decide the networks of a re-ranker."""

    learner: str
    generator: GeneratorKind
    width: int
    evaluator: EvaluatorKind | None = None
    """None for the online loop, whose policy reads the features itself."""
    evaluators: int = 1


class Networks(NamedTuple):
    policy: Generator | MBCALPolicy
    evaluator: FrozenModel | None


def make_networks(schema: Schema, shape: Shape) -> Networks:
    plans = shape.learner not in ("supervised", "mbcal")
    values = plans and shape.learner not in ("rloo", "grpo")
    if shape.evaluator is not None:
        evaluator = FrozenModel(ClickModel(schema, shape.evaluator, shape.width, shape.evaluators))
        policy = Generator(
            schema, shape.generator, shape.width, evaluator, evaluator.width, plans=plans, values=values
        )
        return Networks(policy, evaluator)
    own = with_own_encoder(schema, shape, plans=plans, values=values)
    return Networks(
        MBCALPolicy(own, with_own_encoder(schema, shape, plans=True)) if shape.learner == "mbcal" else own,
        None,
    )


def with_own_encoder(schema: Schema, shape: Shape, *, plans: bool, values: bool = False) -> Generator:
    """A generator with an encoder of its own."""
    encoder = Encoder(schema, shape.width)
    return Generator(schema, shape.generator, shape.width, encoder, CODE, plans=plans, values=values)
