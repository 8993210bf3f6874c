"""The default model, its search, and the rules, which every kind of re-ranker obeys."""

from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import playout
from examples.slate import click_log
from playout import InputError
from playout.core.backend import seeded_globals
from playout.core.batch import take
from playout.domains import slate
from playout.domains.slate.models import pairs
from playout.domains.slate.models.neighbours import NeighbourModel, Planner, converted
from playout.domains.slate.models.search import KEEP
from playout.domains.slate.models.served import Searcher
from playout.domains.slate.onnx import export
from playout.domains.slate.reranker import Reranker
from playout.nn.onnx import session

CANDIDATES = click_log(12, seed=1).drop("position", "click", "propensity")
STORED = Path(__file__).parents[2] / "stored"
RULES = "[pin]\n{} = 2\n[exclude]\nprice = {{ above = 90 }}\nin_stock = [false]\n[cap]\nkind = 1\n"


def rich(rows):
    """With every kind of column."""
    row, item = pl.int_range(pl.len()), pl.col("item_id")
    return rows.with_columns(
        tags=pl.format('["a", "{}"]', item % 7),
        shelf=item % 3,
        in_stock=(item % 9 > 0) * 1,
        price=pl.when(row % 5 > 0).then("price"),
        style=pl.concat_list((item * n).sin() for n in (1, 2, 3)),
        taste=pl.concat_list((pl.col("list_id") * n).sin() for n in (1, 2, 3)),
    )


def random_planner(schema, width=16):
    with seeded_globals(0):
        model = NeighbourModel(schema, 8).eval()
        for name, weights in model.named_parameters():
            weights.data += torch.randn_like(weights) * (0 if "spread" in name else 0.1)
    return Planner(model, schema.k, width)


@pytest.fixture
def data(shop, read):
    rich(shop).write_parquet("log.parquet")
    return read(name="log.parquet")


def test_predictions_allow_for_the_noise_that_the_hidden_layer_was_trained_with(data):
    model, lists = random_planner(data.schema).model, data.part("train").logged()
    model.heads.data[0] = -0.1
    model.items.numbers.log_spread.data.fill_(-0.4)
    with seeded_globals(0):
        drawn = torch.stack([model.train().appeal(lists).mean() for _ in range(50)]).mean()
    before = model.eval().appeal(lists).mean()
    model.calibrate(lists, float(lists.clicks.sum()))
    model.lean(torch.ones(1))
    model.tilt.zero_()
    assert abs(model.appeal(lists).mean() - drawn) < abs(before - drawn) / 3


def test_a_wide_beam_finds_the_best_of_all_lists(data):
    planner = random_planner(data.schema, 2000)
    planner.model.pairs.mean.data.view(len(pairs.LAGS), -1)[3:] = (
        0  # the search has these to first order only
    )
    for request in (take(data.requests, torch.tensor([n])) for n in range(8)):
        every = torch.tensor([*permutations(range(int(request.count)), int(request.length))])
        values = planner.model.expected(request.pick(every, every >= 0)).sum(1)
        found = planner.model.expected(planner.lists(request)).sum().item()
        assert found == pytest.approx(values.max().item(), abs=1e-5)


def test_many_candidates_get_the_same_lists_without_the_table_of_pairs(data, monkeypatch):
    planner = random_planner(data.schema)
    tabled = planner.lists(data.requests).rows
    monkeypatch.setattr("playout.domains.slate.models.search._TABLED", 2)
    assert planner.lists(data.requests).rows.equal(tabled)


def test_full_loyalty_keeps_the_order_of_the_score(shop, read):
    data = read(shop.with_columns(s=pl.int_range(pl.len()).sin()), score_column="s")
    planner = random_planner(data.schema)
    planner.loyalty, planner.by_score = KEEP, True
    pool, rows, valid = planner.lists(data.requests)
    best = pool.columns["score"][data.requests.candidates().rows].where(data.requests.candidates().valid, -9)
    assert pool.columns["score"][rows][valid].equal(best.sort(descending=True).values[:, :4][valid])


@pytest.mark.parametrize("run", ["default", "0.1-slate", "0.1-slate-online"])
def test_rules_hold_exactly_and_the_rest_get_an_order(run, trained):
    reranker = slate.load(trained.path if run == "default" else STORED / run)

    @settings(max_examples=15)
    @given(
        k=st.integers(1, 5),
        cap=st.integers(1, 2),
        most=st.integers(5, 99),
        place=st.integers(1, 5),
        row=st.integers(0, 30),
    )
    def check(k, cap, most, place, row):
        rows, pinned = pl.concat([CANDIDATES[:31], CANDIDATES[[row]]]), CANDIDATES["item_id"][row]
        rules = {"pin": {pinned: place}, "exclude": {"price": {"above": most}}, "cap": {"kind": cap}}
        for request in reranker.rerank(rows, k, rules=rules, backfill=True).partition_by("list_id"):
            allowed, chosen = (
                request.filter(pl.col("price") <= most).unique("item_id"),
                request.drop_nulls("rank"),
            )
            length = min(k, sum(min(count, cap) for count in Counter(allowed["kind"]).values()))
            assert sorted(chosen["rank"]) == [*range(1, length + 1)]
            assert sorted(request["backfill"].drop_nulls()) == [*range(1, len(allowed) - length + 1)]
            ordered = request.filter(pl.col("rank").is_not_null() | pl.col("backfill").is_not_null())
            assert sorted(ordered["item_id"]) == sorted(allowed["item_id"])
            assert max(Counter(chosen["kind"]).values(), default=0) <= cap
            if pinned in allowed["item_id"] and place <= k:
                assert chosen.filter(item_id=pinned)["rank"].to_list() == [min(place, length)]

    check()


def test_an_item_that_comes_twice_is_ranked_once(trained):
    assert slate.load(trained.path).rerank(CANDIDATES[[0, 0, 1]])["rank"].is_null().to_list() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"ban": {}}, "a section should be pin, exclude or cap"),
        ({"pin": {"1": 0}}, "pin.1 should be a whole number from 1 up"),
        ({"pin": {"1": 1, "2": 1}}, "one item for each position"),
        ({"exclude": {"price": {"over": 1}}}, "bounds such as"),
        ({"exclude": {"kind": {"below": 1}}}, "row 1: kind should be a number"),
        ({"cap": {"colour": 1}}, "expected a column named 'colour', which the rules cap by"),
        ({"cap": [1]}, "a table of names and values"),
    ],
)
def test_a_bad_rule_names_its_fault(rules, message, trained):
    with pytest.raises(InputError, match=message):
        slate.load(trained.path).rerank(CANDIDATES, rules=rules)


@pytest.mark.parametrize("flags", [[], ["--learner", "ppo", "--judges", 2]], ids=["search", "generator"])
def test_a_run_with_rules_and_side_tables_obeys_them_and_says_what_they_cost(flags, shop, cli):
    shop = shop.with_columns(in_stock=pl.col("item_id") % 9 > 0, user_id=pl.col("list_id") % 5)
    shop.select("item_id", "kind", "price", "in_stock").unique().write_csv(
        "items.csv", separator=";", decimal_comma=True
    )
    shop.select("user_id", "favourite").unique().write_parquet("users.parquet")
    (bare := shop.drop("kind", "price", "in_stock", "favourite")).write_csv("log.csv")
    pinned = shop.filter("in_stock", pl.col("price") < 90)["item_id"].mode().min()
    Path("rules.toml").write_text(RULES.format(pinned))
    sides = ["--items", "items.csv", "--users", "users.parquet", "--rules", "rules.toml"]
    said = cli(
        "slate",
        "train",
        "log.csv",
        *sides,
        "--steps",
        3,
        "--fit-steps",
        3,
        "--width",
        8,
        *flags,
        "--out",
        "run",
    )
    assert "The rules cost" in said.out
    assert "The rules cost" in Path("run/report.html").read_text()
    Path("items.csv").unlink()

    ranked = slate.load("run").rerank(shop)
    assert slate.load("run").rerank(bare)["rank"].equals(ranked["rank"])
    played = playout.load("run").sample(problems="log.csv").explode("items")
    played = shop.join(
        played.select(pl.col("list_id").cast(int), item_id=pl.col("items").cast(int)), ["list_id", "item_id"]
    )
    for chosen in (ranked.drop_nulls("rank"), played):
        assert chosen["in_stock"].all()
        assert chosen["price"].max() <= 90
        assert not chosen.select("list_id", "kind").is_duplicated().any()
    with pytest.raises(InputError, match="a side table may give it"):
        slate.load("run/policy/reranker.safetensors").rerank(bare)


def test_a_side_table_may_lack_a_key_aloud_but_not_repeat_one(trained, caplog):
    items = CANDIDATES.select("item_id", "price").unique(maintain_order=True)
    slate.load(trained.path, items=items[1:]).rerank(CANDIDATES.drop("price"))
    assert "items has no row for the item_id of" in caplog.text
    with pytest.raises(InputError, match=r"row 2: item_id .* comes twice"):
        slate.load(trained.path, items=items[[0, 0]])


def test_a_title_above_a_side_table_is_skipped_and_slips_in_a_request_are_named(trained, caplog):
    items = CANDIDATES.select("item_id", "price").unique(maintain_order=True)
    Path("items.csv").write_text(f"Price list\n\n{items.write_csv()}")
    Path("none.toml").touch()
    reranker = slate.load(trained.path, items="items.csv", rules="none.toml")
    assert reranker.rerank(CANDIDATES.drop("price"))["rank"].equals(reranker.rerank(CANDIDATES)["rank"])
    for _ in range(2):
        reranker.rerank(CANDIDATES.with_columns(pl.col("kind").replace("hats", "Hats")))
    assert caplog.text.count("'Hats' is new, and does not count as training's 'hats'") == 1
    assert "none.toml has no rules" in caplog.text


def test_onnxruntime_gives_the_same_lists(shop, read):
    rich(shop).write_parquet("log.parquet")
    Path("rules.toml").write_text(RULES.format(shop["item_id"][1]))
    schema = read(name="log.parquet", k=2, rules=Path("rules.toml"), score_column="rating").schema
    planner = random_planner(schema)
    planner.loyalty, planner.by_score = 0.1, True
    export(Path("a.onnx"), schema, planner)
    state = planner.state() | {"weights": converted(planner.model.plain(), np.asarray)}
    reranker, runtime = Reranker(schema, Searcher(schema, **state), 16), session("a.onnx")

    rows = rich(pl.concat([shop[:60], shop[:9]])).with_columns(
        kind=pl.col("kind").replace({"hats": "new", "bags": ""})
    )
    for request in [*rows.partition_by("list_id"), rows[:1], rows[:2], rows.drop("list_id")]:
        cells = request.with_columns(
            pl.col("item_id").cast(pl.String), pl.col("tags").str.json_decode(pl.List(pl.String))
        )
        kinds = {x.name: object if "string" in x.type else float for x in runtime.get_inputs()}
        rank, score = runtime.run(
            None, {name: np.array(cells[name].to_list(), kind) for name, kind in kinds.items()}
        )
        expected = reranker.rerank(request)
        assert rank.tolist() == expected["rank"].fill_null(0).to_list()
        assert score == pytest.approx(expected["score"].to_numpy(), abs=1e-4)
