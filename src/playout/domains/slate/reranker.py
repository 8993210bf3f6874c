"""The re-ranker that a service loads: one file, one object, one method."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import nn

from playout.algorithms.q import at, q_values
from playout.core.backend import limited_threads, pick_device, seeded_globals
from playout.core.batch import take
from playout.core.choose import Greedy
from playout.core.episodes import best_attempts
from playout.core.rollout import rollout
from playout.core.types import Episodes
from playout.domains.slate.data.cells import is_id, read_cells
from playout.domains.slate.data.formats import open_log
from playout.domains.slate.data.log import names_in, require_columns, with_zeros
from playout.domains.slate.data.requests import SERVED, Pool, Requests, check_size
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.models.generator import Generator, Networks, Shape, make_networks
from playout.domains.slate.models.numpy_twin import NumpyReranker
from playout.domains.slate.task import Attempts, SlateTask, as_recorded, lists_of
from playout.errors import InputError, blaming_excess, brief, describe
from playout.io.folder import RunFolder
from playout.io.tables import Table, column_key, joined
from playout.trainer.storage import load_state, load_weights, save_state

Candidates = pl.DataFrame | Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]

_FILE = "reranker.safetensors"
_ROWS = 10_000  # candidates ranked at once
_FEW = 50


class Reranker:
    """Get one from `playout.domains.slate.load`."""

    def __init__(
        self,
        schema: Schema,
        networks: Networks,
        best_of: int,
        device: torch.device,
        twin: NumpyReranker | None,
    ) -> None:
        self._schema, self._networks, self._best_of, self._device = schema, networks, best_of, device
        self._twin = twin
        self._warned: set[str] = set()

    def rerank(
        self, candidates: Candidates, k: int | None = None, *, best_of: int | None = None
    ) -> pl.DataFrame:
        """The rows of `candidates`, in order, with a `rank` (from 1; null if not chosen) and a `score`.

        `candidates` is a polars or pandas frame, a dict of columns or a list of dicts, with the
        feature columns of the training log. Rows with the same list id are one request, and
        with no such column all are. `k` and `best_of` are by default as in training.
        """
        frame = _as_frame(candidates)
        return _with_ranks(frame, self._ranks(Table.from_frame(frame, Path("candidates")), k, best_of))

    def _ranks(self, table: Table, k: int | None, best_of: int | None) -> list[pl.Series]:
        for name, value in (("k", k), ("best_of", best_of)):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise InputError(f"{name} should be a whole number from 1 up, found {brief(value)}")
        k, best_of = int(k or self._schema.k), int(best_of or self._best_of)
        if best_of > 1 and self._networks.evaluator is None:
            raise InputError("best_of needs a click model to pick a list, and a slate online run has none")
        rank, score = np.zeros(len(table), np.int64), np.zeros(len(table))
        if len(table):
            with blaming_excess({"k": k, "best_of": best_of}), limited_threads(1), torch.inference_mode():
                requests, source = self._requests(table, k)
                for rows, places, scores in self._picks(requests, k, best_of):
                    rank[source[rows]], score[source[rows]] = places + 1, scores
        ranks = pl.Series("rank", [r or None for r in rank.tolist()], dtype=pl.Int64)
        return [ranks, pl.Series("score", score)]

    def _picks(self, requests: Requests, k: int, best_of: int) -> Iterator[tuple[NDArray[Any], ...]]:
        """Chosen rows of the pool, their places in their lists, and their scores."""
        if self._twin is not None and len(requests) == 1:
            picks, scores = self._twin(requests.pool, int(requests.length), best_of)
            yield picks, np.arange(len(picks)), scores
            return
        for part in _parts(requests, _ROWS // best_of):
            episodes = self._play(part, k, best_of)
            rows, valid = lists_of(episodes).rows.cpu().numpy(), episodes.valid.cpu().numpy()
            yield rows[valid], valid.nonzero()[1], self._scores(episodes).cpu().numpy()[valid]

    def _requests(self, table: Table, k: int) -> tuple[Requests, NDArray[np.int64]]:
        """The requests, and for each row of their pool its row in the table."""
        schema, roles = self._schema, self._schema.roles
        require_columns(table.path, schema.kinds, set(table.frame.columns))
        numbers: dict[str, int] = {}
        names = names_in(table, roles.list).to_list() if roles.list in table else [""] * len(table)
        owner = np.array([numbers.setdefault(name, len(numbers)) for name in names])
        source, count = np.argsort(owner, kind="stable"), torch.from_numpy(np.bincount(owner))
        entry = torch.from_numpy(source)
        cells = schema.with_vectors(read_cells(table, schema.kinds), table.path)
        clicks = torch.zeros(len(table))
        if self._networks.evaluator is None and roles.click in table:
            responses = table.numbers(roles.click, optional=True).fill_null(0)
            clicks = torch.from_numpy(responses.to_numpy()[source]).float()
        items, users = (side.encode(cells, entry) for side in (schema.items, schema.users))
        pool, start, none = Pool(items, users, clicks, entry), count.cumsum(0) - count, count * 0
        requests = Requests(pool, start, count, count.clamp(max=k), shown=none, query=none)
        schema.warn_of_unknown(pool, table.path, self._warned)
        check_size(SERVED, requests, table.path, lambda number: list(numbers)[number])
        return requests, source

    def _play(self, requests: Requests, k: int, best_of: int) -> Episodes:
        policy, evaluator = self._networks
        rng = torch.Generator(self._device)
        if evaluator is None:
            return rollout(SlateTask(k, as_recorded), policy, requests, rng=rng, choose=Greedy())
        episodes = rollout(
            SlateTask(k),
            policy,
            requests,
            rng=rng,
            choose=Attempts(best_of) if best_of > 1 else Greedy(),
            samples=best_of,
            reward=lambda played: evaluator.expected(lists_of(played)).mean(0),
        )
        return best_attempts(episodes, best_of) if best_of > 1 else episodes

    def _scores(self, episodes: Episodes) -> torch.Tensor:
        """The evaluator's expected response to each pick or, with no evaluator, the policy's own score."""
        if self._networks.evaluator is not None:
            return episodes.rewards
        scores = self._networks.policy.score(episodes)
        return at(q_values(scores, episodes), episodes.flatten(episodes.actions), episodes)


def rerank_file(
    reranker: Reranker,
    path: Path,
    k: int | None,
    best_of: int | None,
    *,
    typed: bool,
    text_columns: Sequence[str],
    allow_pickle: bool,
) -> pl.DataFrame:
    """`rerank` for a file in any layout of log. See `Table.restored` for `typed`."""
    schema = reranker._schema
    source = open_log(path, schema.roles, allow_pickle=allow_pickle)
    table = joined(list(source.pieces))
    table.find(schema.roles.list)
    filled = replace(table, frame=with_zeros(table.frame, schema.kinds)) if source.sparse else table
    ranks, roles = reranker._ranks(filled, k, best_of), schema.roles
    numbers = {name for name, kind in schema.kinds.items() if kind == "number"}
    ids = {roles.list, roles.item, roles.session, roles.query, *filter(is_id, table.frame.columns)}
    ids |= {*schema.kinds} - numbers | {column_key(table.find(name)) for name in text_columns}
    amounts = numbers | {roles.position, roles.click, roles.propensity, "score"}
    return _with_ranks(table.restored(typed=typed, ids=ids, amounts=amounts), ranks)


def _with_ranks(frame: pl.DataFrame, ranks: list[pl.Series]) -> pl.DataFrame:
    """Add the columns. Any that the frame already has are kept as `input_rank` and `input_score`."""
    names = set(frame.columns)
    for name in names & {"rank", "score"}:
        kept = f"input_{name}"
        while kept in names:
            kept = f"input_{kept}"
        frame = frame.rename({name: kept})
    return frame.hstack(ranks)


def _parts(requests: Requests, rows: int) -> list[Requests]:
    """Batches of about `rows` candidates with their padding. Requests of a like size go together."""
    if len(requests) * int(requests.count.max()) <= rows:
        return [requests]
    sizes, order = requests.count.sort(stable=True)
    _, counts = (sizes.cumsum(0) // max(rows, 1)).unique(return_counts=True)
    return [take(requests, part) for part in order.split(counts.tolist())]


def _as_frame(candidates: Candidates) -> pl.DataFrame:
    if isinstance(candidates, pl.DataFrame):
        return candidates
    try:
        if hasattr(candidates, "isna"):  # pandas, which polars would convert only with pyarrow
            candidates = candidates.astype(object).where(~candidates.isna(), None).to_dict("list")  # type: ignore[union-attr]
        if isinstance(candidates, str | os.PathLike):
            raise TypeError("a path")
        if isinstance(candidates, Mapping) and _are_short_and_plain(columns := candidates.values()):
            candidates = [dict(zip(candidates, row, strict=True)) for row in zip(*columns, strict=True)]
        return pl.DataFrame(candidates, strict=False, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"candidates should be a data frame, a dict of columns or a list of dicts ({describe(error)})"
        ) from None


def _are_short_and_plain(columns: Collection[Any]) -> bool:
    """Whether polars makes the same of their rows, which it takes in one call and not one a column."""
    if any(type(cells) is not list for cells in columns):
        return False
    sizes = set(map(len, columns))
    return len(sizes) == 1 and 0 < min(sizes) <= _FEW and all(map(_is_plain, columns))


def _is_plain(cells: list[Any]) -> bool:
    types = set(map(type, cells)) - {type(None)}
    if int in types:
        return types <= {int, float} and all(abs(cell or 0) < 2**63 for cell in cells)
    return types <= {float} or types == {str}


def _modules(networks: Networks) -> nn.Module:
    policy, evaluator = networks
    return nn.ModuleDict({"policy": policy} | ({"evaluator": evaluator.model} if evaluator else {}))


def save_reranker(folder: RunFolder, schema: Schema, shape: Shape, networks: Networks, best_of: int) -> None:
    state = {"schema": schema.as_json(), "shape": asdict(shape), "best_of": best_of}
    save_state(
        folder.policy.with_name(_FILE), "reranker", state | {"weights": _modules(networks).state_dict()}
    )


def load(path: str | os.PathLike[str], *, device: str = "cpu") -> Reranker:
    """The re-ranker of a finished run, from its folder or from a copy of `policy/reranker.safetensors`."""
    path = Path(path)
    if not path.is_file():
        folder = RunFolder(path)
        if not (domain := folder.read()["domain"]).startswith("slate"):
            raise InputError(f"{path} is a {domain} run; expected one from playout slate train or online")
        if not (path := folder.policy.with_name(_FILE)).is_file():
            raise InputError(f"{folder.path} has not finished; run: {folder.command('resume')}")
    state = load_state(path, "reranker")
    if "schema" not in state or "shape" not in state:
        raise InputError(f"{path} holds no re-ranker; expected a run's policy/{_FILE}")
    schema, shape, place = Schema.from_json(state["schema"]), Shape(**state["shape"]), pick_device(device)
    with seeded_globals(0):  # so that the caller's own random numbers are not disturbed
        networks = make_networks(schema, shape)
    load_weights(_modules(networks).eval(), state["weights"], path)
    (policy, evaluator), twin = networks, None
    if isinstance(policy, Generator) and evaluator is not None and shape.evaluator != "transformer":
        twin = NumpyReranker(policy, evaluator.model, schema.comparable)
    _modules(networks).to(place)
    return Reranker(schema, networks, state["best_of"], place, twin)
