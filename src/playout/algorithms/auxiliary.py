"""Auxiliary rewards: linear scores of a problem and a solution, which say which solutions to trust.

The features of Agarwal et al. 2019 (arXiv 1902.07198) count unigrams and bigrams in the actions
and in the problem's tokens. Feature (g, h) is on when g occurs among the actions as often as h
does among the tokens, and at least once. They know nothing of what an action or a token means.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from playout.core.batch import Batch, count_rows
from playout.core.buffers import BufferedRollouts, Solution
from playout.core.types import Episodes
from playout.errors import InputError, brief

Context = Callable[[Batch], Tensor]
"""The tokens that describe each problem: int64 [P, L], counted from 1 and padded with 0."""
Features = Callable[[Episodes], Tensor]
"""[B, D]"""

FEATURE_VALUE = 1 / 20
"""What a count feature is worth when it is on, as in the original."""
_AT_ONCE = 256
_TIE = 1e-5
"""Scores this close, relatively, differ only by the order in which they were added up."""


def count_features(episodes: Episodes, context: Tensor, actions: int, tokens: int) -> Tensor:
    """The unigram pairs, then the bigram pairs, each row-major with the actions first: [B, A·V + A²·V²]."""
    blocks = []
    for n in (1, 2):
        episode, taken, told = _matches(episodes, context, n)
        block = episodes.rewards.new_zeros(len(episodes), *[actions] * n, *[tokens] * n)
        block[episode, *taken, *told] = FEATURE_VALUE
        blocks.append(block.flatten(1))
    return torch.cat(blocks, 1)


class CountReward(nn.Module):
    """A score that is linear in the count features, with A·V + 2 parameters.

    Action i with token l weighs k[i, l]. The bigram ij with the bigram lm weighs
    w₁·k[i, l]·k[j, m] + w₂·k[i, m]·k[j, l], so that w says in which order tokens come.
    A feature that is on is worth `unit`. A search tries w from `least_order` to 1.
    """

    def __init__(
        self,
        context: Context,
        actions: int,
        tokens: int,
        unit: float = FEATURE_VALUE,
        least_order: float = -1.0,
    ) -> None:
        super().__init__()
        self.context, self.unit = context, unit
        self.box = [(0.0, 1.0)] * (actions * tokens) + [(least_order, 1.0)] * 2
        self.pairs = nn.Parameter(torch.rand(actions, tokens))
        self.orders = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, episodes: Episodes) -> Tensor:
        def k(action: Tensor, token: Tensor) -> Tensor:
            return self.pairs.flatten().index_select(0, action * self.pairs.shape[1] + token)

        context = self.context(episodes.problems)
        episode, (action,), (token,) = _matches(episodes, context, 1)
        score = self.pairs.new_zeros(len(episodes)).index_add(0, episode, k(action, token))
        episode, (first, second), (early, late) = _matches(episodes, context, 2)
        along, against = k(first, early) * k(second, late), k(first, late) * k(second, early)
        return self.unit * score.index_add(0, episode, self.orders[0] * along + self.orders[1] * against)


class LinearReward(nn.Module):
    """A free weight for each of `count` features. It starts with no preference."""

    def __init__(self, features: Features, count: int) -> None:
        super().__init__()
        self.features, self.weights = features, nn.Parameter(torch.zeros(count))
        self.box = [(-1.0, 1.0)] * count

    def forward(self, episodes: Episodes) -> Tensor:
        return checked_features(self.features, episodes).to(self.weights) @ self.weights


AuxiliaryReward = CountReward | LinearReward
"""Scores episodes, [B]. Its `box` is where a search looks for each of its weights."""


def weights_of(reward: AuxiliaryReward) -> list[float]:
    return nn.utils.parameters_to_vector(reward.parameters()).tolist()


def set_weights(reward: AuxiliaryReward, weights: Sequence[float]) -> None:
    nn.utils.vector_to_parameters(next(reward.parameters()).new_tensor(weights), reward.parameters())


@torch.no_grad()
def top_solutions(
    known: BufferedRollouts, reward: AuxiliaryReward, rng: torch.Generator
) -> list[list[Solution]]:
    """Those of each buffer's solutions that `reward` scores highest. Ties all stay."""
    buffers, kept = known.buffers.solutions, []
    for rows in torch.arange(len(buffers), device="cpu").split(_AT_ONCE):
        episodes = known.replay(rows, rng)
        scores = iter([] if episodes is None else reward(episodes).tolist())
        for row in rows.tolist():
            scored = [(next(scores), solution) for solution in buffers[row]]
            best = max(scored, default=(0,))[0]
            kept.append([solution for score, solution in scored if math.isclose(score, best, rel_tol=_TIE)])
    return kept


def checked_context(context: Context, problems: Batch) -> Tensor:
    found, count = context(problems), count_rows(problems)
    if not isinstance(found, Tensor) or found.dtype != torch.int64 or found.shape[:-1] != (count,):
        kind = f"{found.dtype} {list(found.shape)}" if isinstance(found, Tensor) else brief(found)
        raise InputError(f"context should be an int64 tensor of shape [{count}, L], found {kind}")
    if (found < 0).any() or ((found[:, :-1] == 0) & (found[:, 1:] > 0)).any():
        raise InputError("context should count its tokens from 1, and use 0 only to pad the end of a row")
    return found


def checked_features(features: Features, episodes: Episodes) -> Tensor:
    found = features(episodes)
    if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != len(episodes):
        shape = list(found.shape) if isinstance(found, Tensor) else brief(found)
        raise InputError(f"features should be a tensor of shape [{len(episodes)}, D], found {shape}")
    if not found.isfinite().all():
        raise InputError("the features hold a NaN or an infinity")
    return found


def _matches(episodes: Episodes, context: Tensor, n: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The M features of n-grams that are on: the episode [M], its n actions and the n tokens, from 0."""
    taken, taken_counts = _grams(episodes.actions.where(episodes.valid, -1), n)
    told, told_counts = _grams(context - 1, n)
    told_counts = told_counts.where(told_counts > 0, -1)[episodes.problem]
    episode, step, place = (taken_counts[:, :, None] == told_counts[:, None]).nonzero().T
    step, place = episode * taken.shape[2] + step, episodes.problem[episode] * told.shape[2] + place
    return episode, [*taken.flatten(1).index_select(1, step)], [*told.flatten(1).index_select(1, place)]


def _grams(items: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n-gram at each place of `items` [B, T] padded with -1, as [n, B, T], and how often it occurs.

    The count, [B, T], stands at a gram's first place and is zero elsewhere.
    """
    grams = nn.functional.pad(items, (0, n - 1), value=-1).unfold(1, n, 1).permute(2, 0, 1).contiguous()
    code = grams[0] if n == 1 else grams[0] * (items.max() + 2) + grams[1]
    ranked, order = code.sort(stable=True)
    starts = torch.searchsorted(ranked, ranked)
    counts = torch.searchsorted(ranked, ranked, right=True) - starts
    first = starts == torch.arange(items.shape[1], device=items.device)
    return grams, (torch.empty_like(counts).scatter(1, order, counts * first) * (grams[-1] >= 0)).short()
