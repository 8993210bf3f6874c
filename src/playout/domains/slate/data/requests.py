"""Requests as tensors: the problems of the slate task.

All candidates lie end to end in one `Pool` of R rows, and a request is a stretch of it.
A batch is therefore padded only to its own widest request, and features are never copied.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from playout.domains.slate.data.rules import Limits, reserved


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]` on the device of `rows`. The table itself stays where it is."""
    if rows.device == table.device and not torch.is_grad_enabled() and rows.numel() < 100:
        return table[rows]  # one call in place of five, which counts when one request is served
    found = table.index_select(0, rows.reshape(-1).to(table.device))
    return found.view(*rows.shape, *table.shape[1:]).to(rows.device)


class Side(NamedTuple):
    """The features of the items, or of the users. Rows that are alike share one of U entries."""

    entry: Tensor
    """[R]"""
    numbers: Tensor
    """[U, F], standardised."""
    categories: Tensor
    """[U, S]. 0 is an empty slot, and values that training never saw are numbered down from −1."""

    def at(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        entries = lookup(self.entry, rows)
        return lookup(self.numbers, entries), lookup(self.categories, entries).long()


class Pool:
    """Not a dataclass, so that a batch shares it instead of taking rows from it."""

    def __init__(
        self,
        items: Side,
        users: Side,
        clicks: Tensor,
        order: Tensor,
        propensities: Tensor | None = None,
        names: pl.DataFrame | None = None,
        limits: Limits | None = None,
        columns: dict[str, Tensor] | None = None,
    ) -> None:
        self.items, self.users, self.clicks, self.propensities = items, users, clicks, propensities
        self.order = order
        """[R]. A request's t-th entry is the number of the candidate that the log showed t-th."""
        self.names = names
        """Each row's `list` and `item`."""
        self.limits = limits
        """What the rules say of each row. None if there are none, and no item is twice in a list."""
        self.columns = columns or {}
        """Those that the log has of each row's `score` (higher first), its `time`, and its place from 0, or
        else −1, in the `baseline` and in the `rank` to judge."""


class Lists(NamedTuple):
    """Ordered picks from a pool. Padding repeats a real row."""

    pool: Pool
    rows: Tensor
    """[B, T]"""
    valid: Tensor
    """Bool [B, T]"""

    @property
    def clicks(self) -> Tensor:
        """[B, T], as logged wherever these candidates were shown."""
        return lookup(self.pool.clicks, self.rows).where(self.valid, 0)


@dataclass(frozen=True)
class Requests:
    pool: Pool
    start: Tensor
    """[P], the first row."""
    count: Tensor
    """[P], how many candidates there are."""
    length: Tensor
    """[P], how many to pick."""
    shown: Tensor
    """[P], how many have a logged response."""
    query: Tensor
    """[P]. Requests with the same number are not independent."""

    def __len__(self) -> int:
        return len(self.start)

    def candidates(self) -> Lists:
        present = _below(self.count)
        return self.pick(torch.arange(present.shape[1], device=present.device) * present, present)

    def pick(self, actions: Tensor, valid: Tensor) -> Lists:
        return Lists(self.pool, self.start[:, None] + actions, valid)

    def logged_actions(self, length: Tensor) -> tuple[Tensor, Tensor]:
        """The first `length` [P] picks of the log, [P, T], and which are valid."""
        valid = _below(length)
        places = torch.arange(valid.shape[1], device=valid.device) * valid
        return lookup(self.pool.order, self.start[:, None] + places) * valid, valid

    def logged(self, length: Tensor | None = None) -> Lists:
        """The lists that were shown, cut to `length` [P] if given."""
        return self.pick(*self.logged_actions(self.shown if length is None else length))

    def logged_places(self) -> Tensor:
        """[P, N], the inverse of the logged order. Candidates that were not shown follow, and padding."""
        actions, present = self.logged_actions(self.count)
        return actions.where(present, present.shape[1]).argsort(dim=1, stable=True)

    def given_places(self, by_score: bool) -> Tensor:
        """[P, N], the order that a re-ranker starts from: the scores', or else the one in which they came."""
        pool, rows, present = self.candidates()
        if "score" not in pool.columns:
            return torch.arange(rows.shape[1], device=rows.device).expand_as(rows)
        scores, logged = lookup(pool.columns["score"], rows), self.logged_places()
        by_scores = (-scores).where(present, torch.nan).argsort(dim=1, stable=True).argsort(1)
        came = (logged < self.shown[:, None]) | (self.shown == 0)[:, None]
        return by_scores if by_score else logged.where(came, rows.shape[1] + by_scores).argsort(1).argsort(1)

    def limits(self, k: int) -> Limits:
        """Before the first pick."""
        pool, rows, present = self.candidates()
        if pool.limits is None:
            return Limits(~present, rows * 0, rows[..., None][..., :0], rows[..., None][..., :0])
        limits = Limits(*(lookup(x, rows) for x in pool.limits))
        pins = [position for position in limits.pin.unique().tolist() if position]
        return reserved(limits, present, k, pins)

    def expanded(self, ratio: float, seed: int) -> Self:
        """Give each request `ratio` more candidates for each pick, drawn from all of these requests' rows.

        A draw is dropped if the request already has that item, so a few requests gain fewer.
        """
        if not ratio:
            return self
        pool, start, count = self.pool, self.start.numpy(), self.count.numpy()
        assert pool.names is not None
        own = np.repeat(start, count) + places_within(count)
        gained = np.ceil(self.length.numpy() * ratio).astype(np.int64)
        rows = np.concatenate([own, np.random.default_rng(seed).choice(own, gained.sum())])
        owner = np.concatenate([np.repeat(np.arange(len(self)), each) for each in (count, gained)])
        pairs = pl.DataFrame({"owner": owner, "item": pool.names["item"].gather(rows)})
        fresh = pairs.select(pl.struct("owner", "item").is_first_distinct()).to_series().to_numpy()
        borrowed = np.arange(len(rows)) >= len(own)
        kept = np.flatnonzero(fresh | ~borrowed)
        kept = kept[np.argsort(owner[kept], kind="stable")]

        rows, borrowed, count = rows[kept], borrowed[kept], np.bincount(owner[kept])
        hosts = np.where(borrowed, start[owner[kept]], rows)  # a borrowed item meets this request's user
        grown = Pool(
            pool.items._replace(entry=pool.items.entry[rows]),
            pool.users._replace(entry=pool.users.entry[hosts]),
            pool.clicks[rows] * torch.from_numpy(~borrowed),
            torch.from_numpy(np.where(borrowed, places_within(count), pool.order.numpy()[rows])),
            names=pl.DataFrame([pool.names["list"].gather(hosts), pool.names["item"].gather(rows)]),
            limits=pool.limits and Limits(*(x[rows] for x in pool.limits)),
        )
        sizes = torch.from_numpy(count)
        return replace(self, pool=grown, start=sizes.cumsum(0) - sizes, count=sizes)


def places_within(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0 to count − 1 for each of `counts`, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _below(counts: Tensor) -> Tensor:
    return torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
