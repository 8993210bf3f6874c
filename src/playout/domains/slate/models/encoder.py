"""From a candidate's features, and its user's, to a short code.

A log shows most items only a few times, and most features say nothing about clicks. The
weights that read features are therefore Bayesian: each has a Gaussian posterior, under a
prior whose scale is learned for each column (Blundell et al. 2015, arXiv 1505.05424). A rare
item is shrunk toward what its features suggest, and a useless column toward zero, with
nothing to tune.
"""

import math
from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor, nn

from playout.domains.slate.data.requests import Pool, Side, lookup
from playout.domains.slate.data.schema import Features, Number, Schema

ITEM, USER = 8, 4
CODE = ITEM + USER
"""A code is the candidate's appeal (a logit), the rest of what matters about it, and then the user."""

Codes = Callable[[Pool, Tensor], Tensor]
"""Given rows of a pool, [...], their codes, [..., D]."""

_PACE = 4.0  # Adam's steps are of one size, so a factor on a parameter sets how fast it moves
_PRIOR_SPREAD = 0.8  # where the effects' prior starts, in logits. Rare values move it only slowly.
_CACHED = 2**17  # floats in a block that stays in the processor's cache
_FEW = 64  # a column with no more values than this starts with distinct vectors


class VariationalTable(nn.Module):
    """A table of uncertain weights. The rows of a group share one prior, N(0, σ²), with the best σ."""

    group: Tensor

    def __init__(
        self, sizes: list[int], width: int, scales: list[float], pace: float, spread: float | None = None
    ) -> None:
        """Each group's means start at its scale, and the posteriors at `spread`, or half of that scale."""
        super().__init__()
        group = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
        scale = torch.tensor(scales)[group, None]
        self.register_buffer("group", group, persistent=False)
        self.groups, self.pace = len(sizes), pace
        self.mean = nn.Parameter(torch.randn(len(group), width) * scale / pace)
        self.log_spread = nn.Parameter(
            (scale / 2 if spread is None else torch.full_like(scale, spread)).log() / _PACE
        )

    def forward(self, rows: Tensor | None = None) -> Tensor:
        """The whole table, or `rows` of it: a draw in training, and otherwise the means."""
        mean = (self.mean if rows is None else lookup(self.mean, rows)) * self.pace
        return mean + self.spread(rows) * torch.randn_like(mean) if self.training else mean

    def spread(self, rows: Tensor | None = None) -> Tensor:
        """The posterior's standard deviation, which is one number for a row."""
        return ((self.log_spread if rows is None else lookup(self.log_spread, rows)) * _PACE).exp()

    def divergence(self) -> Tensor:
        """KL from the prior. At the best σ², the group's mean square, it is Σ log(σ / spread)."""
        log_variance = self.log_spread[:, 0] * (2 * _PACE)
        squares = self.mean.square().mean(1) * self.pace**2 + log_variance.exp()
        totals = squares.new_zeros(self.groups).index_add(0, self.group, squares)
        prior = totals / self.group.bincount(minlength=self.groups).clamp(min=1)
        return (lookup(prior, self.group).log() - log_variance).sum() * self.mean.shape[1] / 2


class _Curves(nn.Module):
    """The sum of a piecewise linear curve for each number (Gorishniy et al. 2022, arXiv 2203.05556).

    A curve is a sum of ramps that rise from one quantile to the next. It can follow a threshold or a
    plateau, which a narrow layer over many numbers learns only from far more clicks.
    """

    slope: Tensor
    offset: Tensor
    average: Tensor

    def __init__(self, numbers: list[Number]) -> None:
        super().__init__()
        ramps = torch.zeros(3, max(len(number.ramps) for number in numbers), len(numbers))
        for column, number in enumerate(numbers):
            for row, (low, high, average) in enumerate(number.ramps):
                ramps[:, row, column] = torch.tensor([1 / (high - low), -low / (high - low), average])
        for name, table in zip(("slope", "offset", "average"), ramps, strict=True):
            self.register_buffer(name, table, persistent=False)
        unit = 1 / math.sqrt(self.slope.numel())
        self.rises = VariationalTable(
            [self.slope.numel()], 1, [0.0], pace=min(2 * _PACE * unit, 1), spread=_PRIOR_SPREAD * unit
        )

    def forward(self, numbers: Tensor) -> Tensor:
        """[U], from standardised `numbers` [U, F]."""
        rises, numbers = self.rises()[:, 0], numbers[:, None, : self.slope.shape[1]]
        climbed = [
            self.offset.addcmul(block, self.slope).clamp_(0, 1).flatten(1) @ rises
            for block in numbers.split(max(_CACHED // len(rises), 1))
        ]
        return torch.cat(climbed) - self.average.flatten() @ rises


class _SideEncoder(nn.Module):
    """Sums one side's features into a vector and an effect on the appeal.

    Each column has one more effect, which its unknown values share. Only common values have a vector.
    """

    vector_of: Tensor
    unknown: Tensor
    share: Tensor
    tilt: Tensor

    def __init__(self, features: Features, width: int, rate: float) -> None:
        super().__init__()
        columns, inputs = features.categories, features.inputs
        unit = 1 / math.sqrt(max(inputs, 1))
        self.numbers = VariationalTable([1] * inputs, width, [0.3 * unit] * inputs, pace=min(_PACE * unit, 1))
        self.curves = _Curves(features.numbers) if any(n.ramps for n in features.numbers) else None
        sizes = [1 + len(column.values) for column in columns]
        self.effects = VariationalTable(
            [1, *sizes], 1, [0.0] * (1 + len(sizes)), pace=_PACE, spread=_PRIOR_SPREAD
        )
        scales = [0.3 if size <= _FEW else 0.03 for size in sizes]
        self.vectors = VariationalTable(
            [1, *(column.common for column in columns)], width, [0.1, *scales], pace=1
        )
        # To first order, E σ(z + s·ε) = σ(z + (1 − 2p)·s²/2): doubt raises a small chance.
        self.first_order = (1 - 2 * rate) / 2
        self.register_buffer("tilt", torch.tensor(self.first_order))
        self.register_load_state_dict_pre_hook(_first_order_tilt)

        has_vector = torch.zeros(1 + sum(sizes), dtype=torch.int64)
        unknown, shares = [], []
        for column, start in zip(columns, features.starts, strict=True):
            slots = max(column.slots, 1)
            has_vector[start + 1 : start + 1 + column.common] = 1
            unknown += [start] * slots
            shares += [slots**-0.5] * slots
        self.register_buffer("vector_of", has_vector.cumsum(0) * has_vector, persistent=False)
        self.register_buffer("unknown", torch.tensor(unknown, dtype=torch.int64), persistent=False)
        self.register_buffer("share", torch.tensor(shares), persistent=False)

    def forward(self, side: Side, rows: Tensor) -> tuple[Tensor, Tensor]:
        entries, place = lookup(side.entry, rows).unique(return_inverse=True)
        numbers = lookup(side.numbers, entries).float()
        vector = numbers @ self.numbers()
        effect = numbers.new_zeros(len(numbers)) if self.curves is None else self.curves(numbers)
        if not len(self.share):
            return lookup(vector, place), lookup(effect, place)
        values = lookup(side.categories, entries).long()
        values = values.where(values >= 0, self.unknown)
        common, share = lookup(self.vector_of, values), self.share * (values > 0)
        vector = vector + (self.vectors(common) * (share * (common > 0))[..., None]).sum(1)
        effects = self.effects(values)[..., 0] * share
        if not self.training:
            effects = effects + self.tilt * (self.effects.spread(values)[..., 0] * share).square()
        return lookup(vector, place), lookup(effect + effects.sum(1), place)


def _first_order_tilt(reader: _SideEncoder, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Weights that were stored without a tilt were used with this one."""
    weights.setdefault(f"{prefix}tilt", torch.tensor(reader.first_order))


class Encoder(nn.Module):
    """`Codes`. Each distinct item and user among the rows is read once."""

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__()
        rate = fmean(schema.rates) / schema.top
        self.items, self.users = (
            _SideEncoder(schema.items, width, rate),
            _SideEncoder(schema.users, width, rate),
        )
        self.bias = nn.Parameter(torch.zeros(width))
        self.item_code, self.user_code = nn.Linear(3 * width, ITEM), nn.Linear(width, USER)

    def lean(self, share: float) -> None:
        """Outside training, let doubt raise the appeal by this share of its first-order effect."""
        for reader in (self.items, self.users):
            reader.tilt.fill_(share * reader.first_order)

    def forward(self, pool: Pool, rows: Tensor) -> Tensor:
        (item, item_effect), (user, user_effect) = self.items(pool.items, rows), self.users(pool.users, rows)
        code = self.item_code(torch.cat([(item + user + self.bias).relu(), item * user, item], -1))
        appeal = code[..., :1] + (item_effect + user_effect)[..., None]
        return torch.cat([appeal, code[..., 1:], self.user_code(user.relu())], -1)


def kinds(pool: Pool, rows: Tensor, count: int) -> Tensor:
    """[..., C], the categories by which candidates are alike: the first `count` after the item's name."""
    return lookup(pool.items.categories, lookup(pool.items.entry, rows))[..., 1 : 1 + count]


REPEATS = 3


def repeats(picked: Tensor, candidates: Tensor, counted: Tensor | None = None) -> Tensor:
    """How each candidate repeats the picks before each step, [B, T + 1, N, 3·C].

    `picked` [B, T, C] and `candidates` [B, N, C] are `kinds`; picks not `counted` [B, T] match nothing.
    For each category: whether the last pick shares it, whether the one before does, and n / (n + 1)
    for the n picks so far that do. A network could learn these, but only from far more clicks.
    """
    same = picked[:, :, None] == candidates[:, None]
    if counted is not None:
        same = same & counted[:, :, None, None]
    # Not `pad`, which in torch 2.9 refuses a tensor with no categories.
    padded = torch.cat([same.new_zeros(len(same), 2, *same.shape[2:]), same], 1).float()
    earlier = padded[:, 1:].cumsum(1)
    return torch.cat([padded[:, 1:], padded[:, :-1], earlier / (earlier + 1)], -1)
