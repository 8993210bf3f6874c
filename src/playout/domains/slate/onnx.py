"""The default re-ranker as one ONNX graph: from a request's columns, through the rules, to its ranks.

It is `Reranker.rerank` for one request, in torch's terms. The model and the search are the same functions.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from playout.domains.slate.data.rules import Limits, Rules, reserved
from playout.domains.slate.data.schema import LIMIT, Features, Schema
from playout.domains.slate.models import pairs
from playout.domains.slate.models.neighbours import Planner
from playout.domains.slate.models.search import search
from playout.errors import InputError
from playout.nn.onnx import write_onnx

_MISSING = -1e300  # stands for NaN where numbers are compared


def _number(name: str) -> float:
    try:
        return float(name) if name else _MISSING
    except ValueError:
        return torch.nan


class _Graph(nn.Module):
    """A column of text comes in as tokens: a value's place in its vocabulary, or below 0 if it has none."""

    def __init__(self, schema: Schema, planner: Planner) -> None:
        super().__init__()
        self.schema, self.width, self.state = schema, planner.width, planner.state()
        rules, item = schema.rules, schema.roles.item
        names: dict[str, Iterable[str]] = {item: rules.pin}
        listed = [
            (column.name, column.values)
            for side in (schema.items, schema.users)
            for column in side.categories
        ]
        for column, values in (*listed, *rules.exclude.items(), *rules.cap.items()):
            names[column] = [*names.get(column, ()), *(() if isinstance(values, int) else values)]
        self.vocabulary = {column: [*dict.fromkeys(["", *values])] for column, values in names.items()}
        self.kinds = dict.fromkeys(names, "category") | schema.kinds
        bounded = [column for column, rule in rules.exclude.items() if isinstance(rule, dict)]
        if wrong := [column for column in bounded if schema.kinds.get(column, "number") != "number"]:
            raise InputError(
                f"the rules bound {wrong[0]}, which is a category; list its values to export them"
            )
        score = schema.roles.score if self.state["follows"] == "score" else None
        self.kinds |= dict.fromkeys(filter(None, [*bounded, score]), "number")

    def _tokens(self, column: str, cells: Tensor) -> Tensor:
        if not cells.is_floating_point():
            return cells
        cells = cells.where(cells == cells, torch.tensor(_MISSING, dtype=torch.float64))[:, None]
        known = cells == torch.tensor([*map(_number, self.vocabulary[column])], dtype=torch.float64)
        return known.int().argmax(1).where(known.any(1), -1 - (cells == cells.T).int().argmax(1))

    def _looked_up(self, column: str, cells: Tensor, values: Mapping[str, int], otherwise: int) -> Tensor:
        table = torch.tensor([otherwise, *(values.get(name, otherwise) for name in self.vocabulary[column])])
        return table[(self._tokens(column, cells) + 1).clamp(min=0)]

    def _encoded(self, side: Features, columns: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """`Features.encode`"""
        first = columns[self.schema.roles.item]
        numbers, codes = torch.zeros_like(first)[:, None][:, :0].double(), [torch.zeros_like(first)[:, None]]
        if side.numbers:
            parts = [number.name.rstrip("]").rpartition("[") for number in side.numbers]
            raw = torch.stack(
                [
                    columns[n.name] if n.name in columns else columns[x[0]][:, int(x[2])]
                    for n, x in zip(side.numbers, parts, strict=True)
                ],
                1,
            )
            raw = (raw if side.origins is None else raw - torch.tensor(side.origins)).float()
            centre, spread, mean, deviation, _ = (torch.tensor(x) for x in side.scaling)
            values = ((((raw - centre) / spread).asinh() - mean) / deviation).clamp(-LIMIT, LIMIT)
            gaps = [(raw != raw)[:, [n]].float() for n, number in enumerate(side.numbers) if number.gaps]
            numbers = torch.cat([values.where(raw == raw, 0), *gaps], 1).half().float().double()
        for column, known in side.known:
            cells = columns[column.name]
            code = self._looked_up(column.name, cells, known, -1)
            tokens = self._tokens(column.name, cells)
            code = code.where(
                code > 0, tokens - len(self.vocabulary[column.name])
            )  # the unknown stay distinct
            codes.append(code.where(tokens != 0, 0) if column.slots else code[:, None])
        return numbers[None], torch.cat(codes[1:] or codes, 1)[None]

    def _limits(self, rules: Rules, columns: dict[str, Tensor], earlier: Tensor) -> Limits:
        """`Rules.limits` and `without_repeats`"""
        items = columns[item := self.schema.roles.item]
        barred, groups, rooms = items != items, [items], [torch.ones_like(items) * self.schema.k]
        for column, rule in rules.exclude.items():
            cells = columns[column]
            if isinstance(rule, dict):
                low, high = (
                    torch.tensor(rule.get(*x), dtype=torch.float64)
                    for x in (("below", -1e308), ("above", 1e308))
                )
                barred = barred | (cells < low) | (cells > high)
            else:
                barred = barred | (self._looked_up(column, cells, dict.fromkeys(rule, 1), 0) > 0)
        for column in rules.cap:
            groups.append(self._tokens(column, columns[column]))
            rooms.append(self._looked_up(column, columns[column], *rules.room(column)))
        barred = barred | ((items[:, None] == items) & earlier & ~barred & (items != 0)).any(1)
        pin = self._looked_up(item, items, rules.pin, 0)
        limits = Limits(*(x[None] for x in (barred, pin, torch.stack(groups, 1), torch.stack(rooms, 1))))
        return reserved(limits, ~limits.barred, self.schema.k, rules.pin.values())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        schema, w, columns = self.schema, self.state["weights"], dict(zip(self.kinds, inputs, strict=True))
        given = index = torch.arange(inputs[0].shape[0])
        earlier = index < index[:, None]
        if self.state["follows"] == "score":
            score = columns[schema.roles.score or ""] * schema.score_sign
            score = score.where(score == score, torch.tensor(_MISSING, dtype=torch.float64))
            given = ((score > score[:, None]) | ((score == score[:, None]) & earlier)).sum(1)
        items = pairs.read_items(
            torch, w, self._encoded(schema.items, columns), self._encoded(schema.users, columns)
        )
        limits = self._limits(schema.rules, columns, earlier)
        picks, valid, _ = search(
            torch, w, items, given[None], self.state["loyalty"], schema.k, self.width, limits
        )
        terms = pairs.list_terms(torch, w, pairs.Items(*(x[:, picks[0]] for x in items)), valid)
        here = (index[:, None] == picks) & valid
        return (here * torch.arange(1, schema.k + 1)).sum(1), (here * pairs.chances(torch, w, terms)).sum(
            1
        ) * schema.top

    def examples(self, count: int) -> dict[str, Tensor]:
        """Made-up candidates, from the commonest values."""
        rng, schema = torch.Generator().manual_seed(0), self.schema
        numbers = {number.name: number for side in (schema.items, schema.users) for number in side.numbers}
        slots = {
            column.name: column.slots for side in (schema.items, schema.users) for column in side.categories
        }

        def example(column: str, kind: str) -> Any:
            if kind in ("category", "bag"):
                shape = (count, slots[column]) if kind == "bag" else (count,)
                return torch.randint(-2, len(self.vocabulary[column]), shape, generator=rng)
            shape = (count, schema.vectors[column]) if kind == "vector" else (count,)
            centre, unit = (numbers[column].centre, numbers[column].unit) if column in numbers else (0, 1)
            return centre + unit * torch.randn(shape, generator=rng, dtype=torch.float64)

        return {column: example(column, kind) for column, kind in self.kinds.items()}


def export(path: Path, schema: Schema, planner: Planner) -> None:
    graph = _Graph(schema, planner)
    outputs = [f"output_{name}" if name in graph.kinds else name for name in ("rank", "score")]
    inputs = graph.examples(3 * schema.k + 7)
    texts = {name: graph.vocabulary[name] for name, x in inputs.items() if not x.is_floating_point()}
    axes = {name: ["candidates"] for name in inputs}
    write_onnx(path, graph, inputs, outputs, axes=axes, metadata={"k": str(schema.k)}, texts=texts)
