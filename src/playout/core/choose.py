"""How logits become probabilities, which acting and scoring share, and ways to choose an action."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from playout.errors import InputError

_VOCABULARY, _BLOCK = 4096, 256


class Turn(NamedTuple):
    """One decision in each running episode."""

    logits: Tensor
    """[B, A]"""
    legal: Tensor | None
    """Bool [B, A]"""
    rows: Tensor
    """[B], which of the rollout's episodes these are."""
    t: int
    part: int | None = None
    """Which part of the action this decides, if it has several."""


class Choose(Protocol):
    @property
    def temperature(self) -> float:
        """The temperature at which the episodes are to be scored."""

    def __call__(self, turn: Turn, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Actions [B], and their log-probabilities under the distribution they were drawn from.

        A log-probability is NaN where the logits give no distribution.
        """


def draw(weights: Tensor, rng: torch.Generator) -> Tensor:
    """An index for each row of `weights` [B, A], in proportion to them. A zero is never drawn.

    This inverts the cumulative sum with one random number a row, where `torch.multinomial`
    spends one for each action.
    """
    return pick(weights, uniforms(rng, len(weights)))


def uniforms(rng: torch.Generator, *shape: int) -> Tensor:
    """In double precision, so that the tail of a large vocabulary keeps its share."""
    dtype = torch.float32 if rng.device.type == "mps" else torch.float64
    return torch.rand(shape, generator=rng, dtype=dtype, device=rng.device)


def pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """`draw`, given the random number of each row. In a vocabulary, it first picks a block of words."""
    share, count = 1 - uniform[:, None], weights.shape[1]
    if count <= _VOCABULARY:
        return _search(weights, share)[0][:, 0]
    whole, rest = weights.tensor_split([count - count % _BLOCK], 1)
    sums = torch.cat([whole.unflatten(1, (-1, _BLOCK)).sum(2), rest.sum(1, keepdim=True)], 1)
    block, totals = _search(sums, share)
    before = torch.nn.functional.pad(totals, (1, 0)).gather(1, block)
    share = (share * totals[:, -1:] - before) / (totals.gather(1, block) - before)
    places = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    words = places.clamp(max=count - 1)
    return words.gather(1, _search(weights.gather(1, words) * (places < count), share)[0])[:, 0]


def _search(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Where the cumulative sum of each row reaches that `share` of its total, and those sums."""
    cumulative = weights.cumsum(1, dtype=share.dtype).contiguous()
    index = torch.searchsorted(cumulative, share * cumulative[:, -1:])
    return index.clamp_(max=weights.shape[1] - 1), cumulative  # only a NaN lands past the end


def _check_temperature(temperature: float) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature should be a number from 0 up, found {temperature}")


@dataclass(frozen=True)
class Sample:
    """Draw from softmax(logits / temperature) over the legal actions."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        _check_temperature(self.temperature)

    def __call__(self, turn: Turn, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        logp = log_probabilities(turn.logits, turn.legal, self.temperature)
        action = draw(logp.exp(), rng)
        return action, logp.gather(1, action[:, None])[:, 0]


@dataclass(frozen=True)
class Greedy:
    """Take the legal action with the largest logit, the first if several tie. Its probability is 1."""

    temperature = 1.0

    def __call__(self, turn: Turn, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        largest, action = legal_logits(turn.logits, turn.legal).max(1)
        return action, largest - largest  # zero, or NaN if `largest` is not finite


@dataclass(frozen=True)
class EpsilonGreedy:
    """With probability `epsilon` take any legal action, uniformly; otherwise the greedy one."""

    epsilon: float
    temperature = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon <= 1:
            raise InputError(f"epsilon should be between 0 and 1, found {self.epsilon}")

    def __call__(self, turn: Turn, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        best, zero = Greedy()(turn, rng)
        allowed = zero.new_ones(turn.logits.shape) if turn.legal is None else turn.legal.to(zero.dtype)
        chances = allowed * (self.epsilon / allowed.sum(1, keepdim=True))
        chances.scatter_add_(1, best[:, None], zero[:, None] + (1 - self.epsilon))
        action = draw(chances, rng)
        return action, chances.gather(1, action[:, None])[:, 0].log() + zero


@dataclass(frozen=True)
class Forced:
    """Replay `actions` [B, T], recording their log-probabilities under the policy.

    Each row must last until its episode ends; what follows is ignored. Pad with -1 to have
    an episode that outlasts its row reported.
    """

    actions: Tensor
    temperature: float = 1.0

    def __post_init__(self) -> None:
        _check_temperature(self.temperature)

    def __call__(self, turn: Turn, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        if turn.part is not None and self.actions.ndim == 3:
            return Forced(self.actions[..., turn.part], self.temperature)(turn._replace(part=None), rng)
        if turn.t == 0 and (self.actions.ndim != 2 or len(self.actions) != len(turn.rows)):
            found = list(self.actions.shape)
            raise InputError(f"forced actions should have shape [{len(turn.rows)}, T], found {found}")
        if turn.t < self.actions.shape[1]:
            action = self.actions[:, turn.t].to(turn.rows)[turn.rows]
        else:
            action = torch.full_like(turn.rows, -1)
        known = action.clamp(0, turn.logits.shape[1] - 1)
        allowed = action == known
        if turn.legal is not None:
            allowed &= turn.legal.gather(1, known[:, None])[:, 0]
        if not allowed.all():
            row, wrong = int(turn.rows[~allowed][0]), int(action[~allowed][0])
            fault = "the episode goes on, but its actions have run out"
            raise InputError(
                f"forced episode {row}, step {turn.t}: {fault if wrong < 0 else f'{wrong} is not legal'}"
            )
        logp = log_probabilities(turn.logits, turn.legal, self.temperature)
        return action, logp.gather(1, action[:, None])[:, 0]


MIN_TEMPERATURE = 1e-10


def legal_logits(logits: Tensor, legal: Tensor | None) -> Tensor:
    """`logits` in at least single precision, and minus infinity where an action is not legal."""
    if logits.dtype not in (torch.float32, torch.float64):
        logits = logits.float()
    return logits if legal is None else logits.masked_fill(~legal, -torch.inf)


def log_probabilities(logits: Tensor, legal: Tensor | None, temperature: float) -> Tensor:
    """log softmax(logits / temperature) over the legal actions, [N, A]."""
    logits = legal_logits(logits, legal)
    if temperature != 1:
        # Subtracting first keeps a tiny temperature from overflowing.
        logits = (logits - logits.detach().amax(-1, keepdim=True)) / max(temperature, MIN_TEMPERATURE)
    if logits.shape[-1] < 16 and len(logits) > 256:
        # The CPU kernel vectorises along the last axis, so a short one is several times slower.
        return logits.T.log_softmax(0).T
    return logits.log_softmax(-1)
