import json
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import playout
from examples.slate import click_log
from playout import InputError
from playout.core.backend import seeded_globals
from playout.domains import slate
from playout.domains.slate.models.generator import Shape, make_networks
from playout.domains.slate.models.numpy_twin import NumpyReranker
from playout.domains.slate.models.played import Played, _modules
from playout.domains.slate.reranker import Reranker, _as_frame

CANDIDATES = click_log(12, seed=1).drop("position", "click", "propensity")
STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(scope="module")
def reranker(trained):
    return slate.load(trained.path)


def test_serving_gives_the_lists_that_were_judged(trained, reranker):
    CANDIDATES.write_csv("new.csv")
    played = trained.sample(problems="new.csv", greedy=True)
    chosen = reranker.rerank(CANDIDATES).filter(pl.col("rank") > 0).sort("list_id", "rank")
    assert chosen["item_id"].cast(pl.String).to_list() == played["items"].explode().to_list()
    assert chosen["score"].to_list() == pytest.approx(played["rewards"].explode().to_list(), abs=1e-5)
    assert trained.evaluate(problems="new.csv").metrics["evaluator_claim"] == pytest.approx(
        chosen["score"].sum() / 12
    )


@settings(max_examples=20)
@given(k=st.integers(1, 9), best_of=st.sampled_from([1, 3]), seed=st.integers(0, 99))
def test_rows_come_back_in_order_with_each_rank_once_and_as_if_each_list_came_alone(
    reranker, k, best_of, seed
):
    rows = CANDIDATES.sample(fraction=0.8, shuffle=True, seed=seed)
    ranked = reranker.rerank(rows, k, best_of=best_of)
    assert ranked.drop("rank", "score").equals(rows)
    assert ((ranked["score"] > 0) == ranked["rank"].is_not_null()).all()
    for request in ranked.partition_by("list_id"):
        assert sorted(request["rank"].drop_nulls()) == list(range(1, min(k, len(request)) + 1))
    alone = reranker.rerank(request.drop("list_id", "rank", "score"), k, best_of=best_of)
    assert alone["rank"].equals(request["rank"])


@pytest.mark.parametrize(
    "shape",
    [
        Shape("rloo", "pointer", 8, "bigru", 2),
        Shape("q", "gru", 8, "gru", 3),
        Shape("ppo", "mlp", 8, "bigru", 1),
        Shape("supervised", "pointer", 8, "pointwise", 2),
        Shape("supervised", "mlp", 8, "pointwise", 1),
    ],
    ids=lambda shape: f"{shape.learner}-{shape.generator}-{shape.evaluator}",
)
@pytest.mark.parametrize("columns", ["all", "none"])
def test_the_path_for_one_request_equals_the_rollout(shape, columns, shop, read):
    def described(rows):
        row = pl.int_range(pl.len())
        more = {"tags": pl.format('["a", "{}"]', row % 7), "age": pl.col("list_id") * 0.5, "shelf": row % 3}
        rows = rows.with_columns(**more, price=pl.when(row % 5 > 0).then("price"))
        return rows if columns == "all" else rows.select(pl.col("^(list_id|item_id|position|click)$"))

    schema = read(described(shop.with_columns(pl.col("click") * 3))).schema
    with seeded_globals(0):
        networks = make_networks(schema, shape)
        modules = _modules(networks).eval()
        for name, weights in modules.named_parameters():
            weights.data += torch.randn_like(weights) * (0.05 if "encoders" in name else 0.3)
    single = NumpyReranker(networks.policy, networks.evaluator.model, schema.comparable)
    fast, plain = (
        Reranker(schema, Played(networks, torch.device("cpu"), path), 1) for path in (single, None)
    )
    known = described(shop.head(40).with_columns(list_id=0).unique("item_id", maintain_order=True))

    @settings(max_examples=12)
    @given(count=st.integers(1, 25), k=st.integers(1, 6), best_of=st.integers(1, 5))
    def check(count, k, best_of):
        found, expected = (r.rerank(known.head(count), k, best_of=best_of) for r in (fast, plain))
        assert found["rank"].equals(expected["rank"])
        assert found["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-4)

    check()


def test_candidates_that_are_alike_keep_their_order_alone_and_in_a_batch(reranker):
    twins = CANDIDATES[[0] * 7].with_columns(item_id=pl.format("new{}", pl.int_range(7)))
    batch = pl.concat([twins, twins.with_columns(pl.col("list_id") + 1)])
    for rows in (twins, batch):
        assert reranker.rerank(rows, 4)["rank"][:7].to_list() == [1, 2, 3, 4, None, None, None]


def test_the_default_reranker_serves_without_torch(trained):
    code = f"""import sys; from playout.domains import slate
reranker = slate.load({str(trained.path)!r})
rows = reranker.rerank({CANDIDATES.head(5).to_dicts()}, rules={{"cap": {{"kind": 2}}}})
assert rows["rank"].min() == 1 and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stored_run_with_no_first_entropy_goes_on_with_a_constant_bonus():
    shutil.copytree(STORED / "0.1-slate", "run")
    playout.resume("run", steps=6)
    assert "first_entropy" not in Path("run/config.toml").read_text()
    assert "entropy_weight" not in Path("run/metrics.jsonl").read_text()


def test_a_large_batch_is_ranked_in_parts_to_the_same_result(reranker, monkeypatch):
    whole = reranker.rerank(CANDIDATES)
    monkeypatch.setattr("playout.domains.slate.models.search._PAIRS", 20)
    assert reranker.rerank(CANDIDATES)["rank"].equals(whole["rank"])


def test_any_kind_of_table_and_any_spelling_gives_the_same_ranks(reranker):
    text = CANDIDATES.cast(pl.String).rename({"item_id": "Item ID"})
    floats = CANDIDATES.cast({"item_id": pl.Float64, "price": pl.Float32, "kind": pl.Categorical})
    for given_as in (CANDIDATES.to_dicts(), CANDIDATES.to_dict(as_series=False), text, floats):
        assert reranker.rerank(given_as)["rank"].equals(reranker.rerank(CANDIDATES)["rank"])


NUMBERS, TEXTS = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False), st.text(max_size=2)
COLUMNS = st.one_of(
    st.tuples(*[st.none() | cells] * 3).map(list) for cells in (NUMBERS, TEXTS, NUMBERS | TEXTS)
)


@given(st.dictionaries(st.sampled_from("abc"), COLUMNS))
def test_a_small_dict_of_columns_becomes_the_frame_that_polars_would_make(columns):
    found, expected = _as_frame(columns), pl.DataFrame(columns, strict=False)
    assert (found.schema, found.rows()) == (expected.schema, expected.rows())


def test_new_items_new_kinds_and_gaps_are_ranked_by_what_is_known(reranker):
    rows = {
        "item_id": ["a", "b", "c"],
        "kind": ["toys", None, "toys"],
        "price": [None] * 3,
        "rating": [1, 5, 3],
    }
    assert reranker.rerank(rows | {"favourite": ["?"] * 3}, 1)["rank"].to_list() == [None, 1, None]
    assert reranker.rerank(CANDIDATES.clear()).columns == [*CANDIDATES.columns, "rank", "score"]


@pytest.mark.parametrize(
    ("candidates", "k", "message"),
    [
        (CANDIDATES.drop("price"), 2, "expected a column named 'price'"),
        (CANDIDATES.with_columns(price=pl.lit("cheap")), 2, "row 1: price should be a number"),
        (CANDIDATES, 0, "k should be a whole number from 1 up"),
        (CANDIDATES[[0] * 1001], 1000, r"list '0', with 1,000 picks \(see -k\) from 1,001 .* over 1,000,000"),
        (CANDIDATES.with_columns(item_id=2.0**60), 2, "row 1: item_id should be an id with all its digits"),
        ("new.csv", 2, "should be a data frame"),
    ],
)
def test_a_bad_request_names_its_fault(reranker, candidates, k, message):
    with pytest.raises(InputError, match=message):
        reranker.rerank(candidates, k)


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet"])
def test_the_command_gives_back_every_cell_from_one_copied_file(out, trained, reranker, cli):
    shutil.copy(trained.path / "policy" / "reranker.safetensors", "served")
    rows = CANDIDATES.with_columns(score=-pl.col("price"), code=pl.lit("007")).rename({"list_id": "List ID"})
    rows.write_csv("new.csv")
    printed = cli("slate", "rerank", "served", "new.csv", "-k", 3, "--out", out, "--json").out
    assert json.loads(printed) == {"lists": 12, "rows": len(rows), "out": out}
    readers = {
        "csv": lambda path: pl.read_csv(path, schema_overrides={"code": pl.String}),
        "jsonl": pl.read_ndjson,
    }
    assert readers.get(out[4:], pl.read_parquet)(out).equals(reranker.rerank(rows, 3))
    assert reranker.rerank(rows, 3).columns[-4:] == ["input_score", "code", "rank", "score"]


@pytest.mark.parametrize("name", ["0.1-slate", "0.1-slate-online", "0.1-slate-curves"])
def test_a_stored_reranker_ranks_as_it_did(name):
    expected = pl.read_csv(STORED / name / "ranked.csv")
    for rows in (expected, *expected.partition_by("list_id")):
        found = slate.load(STORED / name).rerank(rows.drop("rank", "score"))
        assert found["rank"].equals(rows["rank"])
        assert found["score"].to_list() == pytest.approx(rows["score"].to_list(), abs=1e-4)


IDS = """\
list_id,item_id,kind,price,rating,favourite
1,1.10,hats,3.50,4,hats
1,1.1,hats,3,4,hats
1,12E3,shoes,5,4,hats
"""


def reranked(cli, trained, name, content, *flags):
    Path(name).write_text(content)
    printed = cli("slate", "rerank", trained.path, name, "--out", "o.jsonl", *flags)
    return [json.loads(line) for line in Path("o.jsonl").read_text().splitlines()], printed.err


def test_ids_come_back_as_typed_and_unknown_ones_are_pointed_out(trained, cli):
    rows, said = reranked(cli, trained, "a.csv", IDS)
    assert [(row["item_id"], row["price"]) for row in rows] == [("1.10", 3.5), ("1.1", 3), ("12E3", 5)]
    assert said.startswith("a.csv: no item_id here is known from training")
    assert said.count("\n") == 1
    assert "no item_id here" in cli("eval", trained.path, "--problems", "a.csv").err


def test_a_service_hears_of_unknown_ids_once_and_only_if_all_are(trained, caplog):
    reranker, new = slate.load(trained.path), pl.format("new{}", "item_id")
    reranker.rerank(
        CANDIDATES.with_columns(item_id=pl.when(pl.col("list_id") > 0).then(new).otherwise("item_id"))
    )
    assert not caplog.messages
    for _ in range(2):
        reranker.rerank(CANDIDATES.with_columns(item_id=new))
    assert len(caplog.messages) == 1


def test_another_column_is_respelled_only_aloud_and_never_so_that_cells_merge(trained, cli):
    text = (
        CANDIDATES.head(2)
        .with_columns(a=pl.lit("1.10"), b=pl.Series(["1.10", "1.1"]), c=pl.lit("12E345"))
        .write_csv()
    )
    [row, _], said = reranked(cli, trained, "a.csv", text)
    assert (row["a"], row["b"], row["c"]) == (1.1, "1.10", "12E345")
    assert "1.10 becomes 1.1. If it holds codes, add --text-columns a." in said
    [row, _], said = reranked(cli, trained, "a.csv", text, "--text-columns", "a")
    assert (row["a"], said) == ("1.10", "")


def test_mixed_json_and_maps_pass_through(trained, cli):
    given = [
        row | {"mixed": x, "facts": {str(x): 1}}
        for row, x in zip(CANDIDATES.to_dicts(), [4, "4", [4]], strict=False)
    ]
    rows, _ = reranked(cli, trained, "a.jsonl", "\n".join(map(json.dumps, given)))
    assert [{key: row[key] for key in given[0]} for row in rows] == given
    cli("slate", "rerank", trained.path, "a.jsonl", "--out", "o.parquet")
    assert pl.read_parquet("o.parquet")["mixed"].to_list() == ["4", "4", "[4]"]
    CANDIDATES.head(1).with_columns(
        facts=pl.Series([{1: 2}], dtype=pl.Map(pl.Int64, pl.Int64))
    ).write_parquet("a.parquet")
    [row] = json.loads(cli("slate", "rerank", trained.path, "a.parquet", "--json").out)["candidates"]
    assert row["facts"] == {"1": 2}


def test_printed_csv_is_the_file_and_has_decimal_points_throughout(trained, cli):
    header = "list_id;item_id;kind;price;rating;favourite;note\n"
    text = f'{header}1;1,5;hats;3,5;NA;hats;"a;=1"\n1;2;hats;4;4,5;hats;=2\n'
    rows, _ = reranked(cli, trained, "a.csv", text)
    assert (rows[0]["item_id"], rows[0]["price"]) == ("1,5", 3.5)
    cli("slate", "rerank", trained.path, "a.csv", "--out", "o.csv")
    printed = cli("slate", "rerank", trained.path, "a.csv").out
    assert printed.splitlines()[1:] == Path("o.csv").read_text().splitlines()[1:]
    assert '"4","4.5","hats","\'=2"' in printed


@pytest.mark.parametrize(("version", "codes"), [(2, 1), (3, 2)])
def test_a_stored_reranker_with_long_codes_ranks_as_it_did(version, codes):
    reranker = slate.load(STORED / "rerankers" / f"codes-{version}.safetensors")
    expected = pl.read_csv(STORED / "rerankers" / f"codes-{version}.csv")
    found = reranker.rerank(expected.drop("rank", "score"))
    assert found["rank"].equals(expected["rank"])
    assert found["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-5)
    [seller] = (column for column in reranker._schema.items.categories if column.name == "seller")
    assert len(seller.values) == 4 * codes
