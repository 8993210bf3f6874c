"""The default click model as a module to train, and the policy that searches it. `pairs.py` has the model."""

import copy
import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from playout.core.backend import seeded_globals
from playout.core.batch import take, to_device
from playout.core.types import Episodes, Output, Scores
from playout.domains.slate.data.requests import Lists, Pool, Requests, Side, lookup
from playout.domains.slate.data.rules import Limits
from playout.domains.slate.data.schema import Features, Schema
from playout.domains.slate.metrics import Floats
from playout.domains.slate.models import pairs
from playout.domains.slate.models.clicks import ResponseModel
from playout.domains.slate.models.encoder import VariationalTable
from playout.domains.slate.models.pairs import LAGS, Items, Terms, Weights
from playout.domains.slate.models.search import TIES, at_once, search
from playout.domains.slate.task import Seen

_FEW = 12  # values of a category, up to which each pair of them has an effect of its own
_CROSSED = 10_000  # the most pairs of a user's number and an item's that have a weight each
_PACE, _ANYWHERE = 4.0, 0.3
_LINEAR = 0.5  # the slope of a soft sign on the difference that it is taken of
_MANY = 64  # numbers, beyond which their curves share one prior
_DRAWS = 16  # of the weights, to measure the noise in the hidden layer
_SHARP = 3.0  # logits between neighbours in a plan, so that a sample strays a little from it
_SIMPLE, _EARLY = 0.3, 0.25  # shares of training: see `cross_entropy` and `prior_loss`


def _table(sizes: list[int], spread: float, pace: float = 1) -> VariationalTable:
    return VariationalTable(sizes, 1, [0.0] * len(sizes), pace, spread)


class _Reader(nn.Module):
    """The weights of `pairs.read_side`. Each column has priors of its own, so a useless one fades out."""

    def __init__(self, features: Features, width: int) -> None:
        super().__init__()
        columns, inputs = features.categories, features.inputs
        ramps = [(n, *ramp) for n, number in enumerate(features.numbers) for ramp in number.ramps]
        ramped, low, high, average = torch.tensor(ramps).view(-1, 4).T
        curves, unit = [len(number.ramps) for number in features.numbers], 1 / math.sqrt(max(inputs, 1))
        pace = min(_PACE * unit, 1)
        shared = [len(ramps)] if inputs > _MANY else curves
        self.lines = _table([1] * inputs + shared, 0.1 * unit, pace * 0.4)
        scales = [0.3 * unit] * inputs + [0.1 * unit] * len(ramps)
        self.numbers = VariationalTable([1] * len(scales), width, scales, 0.5 * pace, 0.03 * unit)
        sizes = [1 + len(column.values) for column in columns]
        self.effects = _table([1, *sizes], 0.4, _PACE)
        scales = [0.1, *(0.3 if column.common <= _FEW else 0.03 for column in columns)]
        self.vectors = VariationalTable([1, *(column.common for column in columns)], width, scales, 1)
        self.bias = nn.Parameter(torch.randn(width) * 0.1)

        has_vector, slots = torch.zeros(1 + sum(sizes), dtype=torch.int64), [max(c.slots, 1) for c in columns]
        for column, start in zip(columns, features.starts, strict=True):
            has_vector[start + 1 : start + 1 + column.common] = 1
        each = torch.tensor([features.starts, slots], dtype=torch.int64)
        unknown, shared_by = each.repeat_interleave(each[1], 1)
        self.fixed = {"ramped": ramped.long(), "slope": 1 / (high - low), "offset": low / (low - high)}
        self.fixed |= {"average": average, "unknown": unknown, "share": shared_by**-0.5}
        self.fixed["vector_of"] = has_vector.cumsum(0) * has_vector

    def forward(self, tilt: Tensor) -> dict[str, Tensor]:
        effects = self.effects()[:, 0]
        effects = effects if self.training else effects + tilt * self.effects.spread()[:, 0].square()
        return (
            {name: x.to(effects.device) for name, x in self.fixed.items()}
            | {
                "numbers": torch.cat([self.lines(), self.numbers()], 1),
                "effects": pad(effects[1:], (1, 0)),  # the first of each stands for an empty slot
                "vectors": pad(self.vectors()[1:], (0, 0, 1, 0)),
                "bias": pad(self.bias, (1, 0)),
            }
        )


class NeighbourModel(ResponseModel):
    """Most weights have Gaussian posteriors, as in `encoder.py`. Only training draws from them."""

    tilt: Tensor
    blur: Tensor

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__(torch.tensor([0, schema.top]), schema.top)
        self.items, self.users = _Reader(schema.items, width), _Reader(schema.users, width)
        self.heads = nn.Parameter(torch.randn(2, width) * 0.05)
        self.fixed, self.ordered = _layout(schema), schema.ordered
        self.sizes, self.dotted = self.fixed.pop("sizes").tolist(), self.fixed.pop("dots")
        traits, crosses = 1 + len(schema.compared), schema.users.inputs * schema.items.inputs
        self.compared = 3 * (traits - 1) + schema.comparable + 2 * len(self.fixed["families"])
        self.pairs = _table([1] * len(LAGS) * (self.compared + traits), 0.03)
        self.follows = _table([size**2 for size in self.sizes], 0.05)
        self.stops = _table([1] * traits + self.sizes, 0.1, _PACE)
        unit = 1 / math.sqrt(crosses or 1)
        self.crosses = _table([crosses * (crosses <= _CROSSED)], 0.1 * unit, min(2 * unit, 1))
        self.tastes = _table([len(self.fixed["user_hot_values"]) * len(self.fixed["hot_values"])], 0.05, 2)
        self.dots = nn.Parameter(torch.zeros(len(self.dotted)))
        # It starts as the position-only baseline, so that rare clicks cost no time.
        rates = (torch.tensor(schema.rates) / schema.top).clamp(1e-5, 0.85)
        self.attention = nn.Parameter(rates.log())
        self.level = nn.Parameter(rates.max().logit())
        self.stop, self.shift = nn.Parameter(torch.tensor(-2 / _PACE)), _table([len(rates)], 0.05, 2)
        self.first_order = (1 - 2 * float(rates.mean())) / 2
        self.register_buffer("tilt", torch.tensor(0.0))
        self.register_buffer("blur", torch.tensor(0.0))
        self.noise = 0.0

    @torch.no_grad()
    def calibrate(self, lists: Lists, total: float) -> None:
        """Training has fitted a hidden unit as E|x + ε|, which is a little below √(x² + (E|ε|)²)."""

        def hidden() -> Tensor:
            w, rows = self.weights(), lists.rows[lists.valid].to(self.level.device)
            item, user = self._sides(w, lists.pool, rows)
            return (item + user)[:, 1:]

        means = hidden()
        with seeded_globals(0):
            self.train()
            self.noise = fmean((hidden() - means).abs().mean().item() for _ in range(_DRAWS))
            self.eval()
        super().calibrate(lists, total)

    def lean(self, shares: Tensor) -> None:
        self.tilt.fill_(float(shares) * self.first_order)
        self.blur.fill_((float(shares) * self.noise) ** 2)

    def weights(self, simple: bool = False) -> dict[str, Any]:
        """What `pairs` needs. If `simple`, an item feels only the one just above it."""
        device, places = self.level.device, len(self.attention)
        w: dict[str, Any] = {name: x.to(device) for name, x in self.fixed.items()}
        w |= {"items": self.items(self.tilt), "users": self.users(self.tilt)}
        w["bends"], w["products"] = pad(self.heads, (1, 0))
        w |= {} if self.training else {"blur": self.blur}
        spread = min(2 / places, 1)  # a sum over the whole list moves no faster than one neighbour's term
        lags = [1.0, 0, 0, 0, 0] if simple else [1, 1, spread * _ANYWHERE, 1, spread * _ANYWHERE]
        scale = torch.tensor(lags, device=device)[:, None] * self.ordered
        w["pairs"], w["sources"] = (self.pairs().view(len(LAGS), -1) * scale).tensor_split([self.compared], 1)
        more, apart, sign, rest = w["pairs"].tensor_split([n * len(w["compared"]) for n in (1, 2, 3)], 1)
        # Summed over all the others, these would only repeat an item's own number, which its appeal has.
        own, linear = torch.tensor([[1, 1, 1, 1, 0], [0, 0, _LINEAR, 0, _LINEAR]], device=device)[..., None]
        w["pairs"] = torch.cat([more * own - sign * linear, apart, sign, rest], 1)
        if self.sizes:
            blocks = self.follows().split([size**2 for size in self.sizes])
            w["follows"] = torch.block_diag(
                *(x.view(size, -1) for x, size in zip(blocks, self.sizes, strict=True))
            )
            w["pairs"] = torch.cat([w["pairs"], torch.eye(len(LAGS), 1, device=device) * scale], 1)
        if len(self.crosses.mean) or len(self.dots):
            dots = (self.dotted.to(device) * self.dots[:, None, None]).sum(0) * _PACE
            w["crosses"] = dots + self.crosses().view_as(dots) if len(self.crosses.mean) else dots
        if len(self.tastes.mean):
            w["tastes"] = self.tastes().view(-1, len(w["hot_values"]))
        w |= {"stops": self.stops()[:, 0], "stop": self.stop * _PACE - 30 * (not self.ordered)}
        return w | {
            "attention": (self.attention - self.attention.max()).exp(),
            "shift": self.level + self.shift()[:, 0] * (not simple),
        }

    @torch.no_grad()
    def plain(self) -> dict[str, Any]:
        """`weights` on the CPU, in double precision."""

        def copied(x: Tensor) -> Tensor:
            return torch.empty(x.shape, dtype=torch.float64 if x.is_floating_point() else x.dtype).copy_(x)

        return converted(self.weights(), copied)

    def _sides(self, w: Weights, pool: Pool, rows: Tensor) -> tuple[Tensor, Tensor]:
        def side(own: Weights, features: Side) -> Tensor:
            """Each distinct item or user is read once."""
            entries, place = lookup(features.entry, rows).unique(return_inverse=True)
            numbers, values = lookup(features.numbers, entries).float(), lookup(features.categories, entries)
            return lookup(pairs.read_side(torch, own, numbers, values.long()).expand(len(entries), -1), place)

        return side(w["items"], pool.items), side(w["users"], pool.users)

    def read(self, w: Weights, pool: Pool, rows: Tensor) -> Items:
        (numbers, values), (user_numbers, user_values) = pool.items.at(rows), pool.users.at(rows)
        read = self._sides(w, pool, rows)
        return pairs.described(
            torch, w, *read, (numbers.float(), values), (user_numbers.float(), user_values)
        )

    def _terms(self, w: Weights, lists: Lists) -> Terms:
        pool, rows, valid = lists.pool, lists.rows.to(self.level.device), lists.valid.to(self.level.device)
        return pairs.list_terms(torch, w, self.read(w, pool, rows), valid)

    @torch.no_grad()
    def terms(self, lists: Lists) -> Terms:
        return self._terms(self.weights(), lists)

    @torch.no_grad()
    def appeal(self, lists: Lists) -> Tensor:
        return self.read(self.weights(), lists.pool, lists.rows.to(self.level.device)).appeal

    @torch.no_grad()
    def places(self) -> Floats:
        """The logarithm of each place's attention, and its shift: [2, T]."""
        w = self.weights()
        return torch.stack([w["attention"].log(), w["shift"]]).double().cpu().numpy()

    def forward(self, lists: Lists, responses: Tensor | None = None, *, early: bool = False) -> Tensor:
        w = self.weights(simple=early)
        chance = pairs.chances(torch, w, self._terms(w, lists)).clamp(1e-9, 1 - 1e-6)
        return torch.stack([(-chance).log1p(), chance.log()], -1)[None]

    def cross_entropy(self, lists: Lists, progress: float = 1.0) -> Tensor:
        """The model starts simple. The other terms would otherwise take over part of the appeal."""
        return super().cross_entropy(lists, float(progress >= _SIMPLE))

    @torch.no_grad()
    def expected(self, lists: Lists) -> Tensor:
        """The expected response, [B, T], and zero on padding."""
        return self(lists)[0, ..., 1].exp() * self.top * lists.valid.to(self.level.device)

    def prior_loss(self, progress: float) -> Tensor:
        """The hidden layer's prior comes in slowly, so that it first finds columns that only matter together.

        The terms between items pay more than their due, since the search exploits any that is mere chance.
        """
        hidden = [table for side in (self.items, self.users) for table in (side.numbers, side.vectors)]
        tables = [part for part in self.modules() if isinstance(part, VariationalTable) and len(part.mean)]
        slow = min(progress / _EARLY, 1) ** 2
        shares = dict.fromkeys(hidden, slow) | {self.pairs: 4, self.shift: 4, self.follows: 2, self.stops: 2}
        return sum(x.divergence() * shares.get(x, 1) for x in tables) + 2 * slow * self.heads.square().sum()


def converted(weights: Weights, convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: converted(x, convert) if isinstance(x, dict) else convert(x) for name, x in weights.items()}


def _one_hot(side: Features) -> tuple[list[int], dict[str, list[int]]]:
    """For those categories that have few values: how many, and the column and the code of each."""
    few = [n for n, x in enumerate(side.categories) if 1 < x.common <= _FEW and not x.slots][:_FEW]
    sizes = [side.categories[column].common for column in few]
    hot = [(c, side.starts[c] + 1 + n) for c, size in zip(few, sizes, strict=True) for n in range(size)]
    return sizes, {"hot_columns": [column for column, _ in hot], "hot_values": [value for _, value in hot]}


def _layout(schema: Schema) -> dict[str, Tensor]:
    """Which columns are compared, and how."""
    items, users = schema.items, schema.users
    comparable = range(1, 1 + schema.comparable)
    sizes, hot = _one_hot(items)
    _, user_hot = _one_hot(users)
    families, dots = (
        torch.zeros(len(items.families), items.inputs),
        [torch.zeros(0, users.inputs, items.inputs)],
    )
    for row, ours in zip(families, items.families, strict=True):
        row[[*ours.values()]] = 1
        for theirs in users.families:
            if ours.keys() == theirs.keys():  # perhaps embeddings, whose dot product is then the match
                dots.append(dot := torch.zeros(1, users.inputs, items.inputs))
                for part, column in ours.items():
                    dot[0, theirs[part], column] = (
                        users.numbers[theirs[part]].unit * items.numbers[column].unit
                    )
                dot /= dot.norm()
    whole = {"compared": schema.compared, "comparable": comparable, "sizes": sizes}
    whole |= hot | {f"user_{name}": x for name, x in user_hot.items()}
    fixed = {name: torch.tensor([*values], dtype=torch.int64) for name, values in whole.items()}
    return fixed | {"families": families, "dots": torch.cat(dots), "one": torch.ones(1)}


class Planner(nn.Module):
    """The policy: it searches for a whole list, and then prefers the candidates in that order."""

    def __init__(self, model: NeighbourModel, k: int, width: int) -> None:
        super().__init__()
        self.model, self.k, self.width = model, k, width
        self.loyalty, self.by_score, self.scored = TIES, False, False

    def with_width(self, width: int) -> "Planner":
        other = copy.copy(self)
        other.width = width
        return other

    def state(self) -> dict[str, Any]:
        """The fields of a `Searcher`."""
        follows = "score" if self.by_score else "position" if self.scored else None
        return {"weights": self.model.plain(), "loyalty": self.loyalty, "follows": follows}

    def _plans(self, requests: Requests) -> tuple[Tensor, Tensor]:
        """All the candidates in the order that it prefers, [B, N], and how many of them it picks."""
        w, requests = converted(self.model.plain(), np.asarray), to_device(requests, torch.device("cpu"))
        order, lengths = (
            torch.arange(int(requests.count.max())).repeat(len(requests), 1),
            requests.length.clone(),
        )
        for count, steps in {*zip(requests.count.tolist(), requests.length.tolist(), strict=True)}:
            alike = ((requests.count == count) & (requests.length == steps)).nonzero()[:, 0]
            for some in alike.split(at_once(count, self.width)):
                pool, rows, _ = (part := take(requests, some)).candidates()
                sides = (
                    (x.double().numpy(), y.numpy()) for x, y in (pool.items.at(rows), pool.users.at(rows))
                )
                limits = pool.limits and Limits(*(x.numpy() for x in part.limits(self.k)))
                items, given = pairs.read_items(np, w, *sides), part.given_places(self.by_score).numpy()
                plan = search(np, w, items, given, self.loyalty, steps, self.width, limits)
                key, (row, place) = np.argsort(-plan.spare).argsort(), plan.valid.nonzero()
                key[row, plan.picks[row, place]] = place - steps
                order[some, :count], lengths[some] = map(torch.from_numpy, (key.argsort(), plan.valid.sum(1)))
        return order, lengths

    def lists(self, requests: Requests) -> Lists:
        order, lengths = self._plans(requests)
        valid = torch.arange(int(lengths.max())) < lengths[:, None]
        return requests.pick(order[:, : valid.shape[1]] * valid, valid)

    def begin(self, requests: Requests) -> Tensor:
        """Each candidate's logit, [B, N]."""
        return -_SHARP * self._plans(requests)[0].argsort().float().to(requests.count.device)

    def step(self, memory: Tensor, obs: Seen) -> tuple[Output, Tensor]:
        return Output(memory), memory

    def score(self, episodes: Episodes) -> Scores:
        logits = lookup(self.begin(episodes.problems), episodes.problem)
        return Scores.from_logits(logits[:, None].expand(-1, episodes.valid.shape[1], -1), episodes)
