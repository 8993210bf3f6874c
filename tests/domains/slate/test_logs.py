import gzip
import json
import logging
from pathlib import Path

import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout import InputError
from playout.core.batch import fingerprint
from playout.domains.slate.data.cells import category
from playout.domains.slate.data.dataset import Dataset, read_requests
from playout.io.tables import delimited, write_table

HEADER = "list_id,position,item_id,click"


def content(dataset):
    pool = dataset.requests.pool
    tensors = [*pool.items, *pool.users, pool.clicks, pool.order, pool.propensities]
    return dataset.schema, fingerprint((dataset.requests, dataset.split, *tensors))


def names(requests, rows):
    return requests.pool.names["item"].gather(rows.numpy()).to_list()


def lists_in(dataset, split):
    part = dataset.part(split)
    return set(part.pool.names["list"].gather(part.start.numpy()))


@pytest.mark.parametrize("name", ["a.tsv", "a.csv.gz", "a.parquet", "a.jsonl", "a.jsonl.gz"])
def test_any_format_and_any_order_of_rows_give_the_same_data(name, shop, dataset, read):
    write_table(Path(name), shop.sample(fraction=1, shuffle=True, seed=0))
    assert content(read(name=name)) == content(dataset)


def test_a_log_read_in_many_pieces_is_the_same(shop, dataset, read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 5000)
    assert content(read(shop)) == content(dataset)


def test_a_stored_data_set_opens_as_it_was(dataset):
    dataset.save(Path("data"))
    assert content(Dataset.load(Path("data"))) == content(dataset)


def test_the_logged_lists_are_kept_in_order_with_their_clicks(shop, dataset):
    logged = dataset.requests.logged()
    shown = shop.drop_nulls().sort(pl.col("list_id").cast(pl.String), "position")
    assert names(dataset.requests, logged.rows[logged.valid]) == shown["item_id"].cast(pl.String).to_list()
    assert logged.clicks[logged.valid].tolist() == shown["click"].to_list()
    assert (
        dataset.requests.pool.propensities[logged.rows[logged.valid]].tolist()
        == shown["propensity"].to_list()
    )


def test_with_propensities_a_candidates_number_does_not_give_its_position_away(shop, dataset, read):
    def first_is_first(data):
        return (data.requests.logged_actions(data.requests.shown)[0][:, 0] == 0).float().mean()

    assert first_is_first(dataset) < 0.3
    assert first_is_first(read(shop.drop("propensity"))) == 1


def test_each_column_is_understood_and_reported(shop, read, caplog):
    row = pl.int_range(pl.len())
    log = shop.with_columns(
        stock=pl.when(row % 7 > 0).then((row * 1.5).cast(pl.String)).otherwise(pl.lit("N/A")),
        shelf=row % 5,
        seller_id=row % 100,
        age=pl.col("list_id") * 0.5,
        zone=pl.lit("EU"),
        dwell=pl.col("click"),
        tags=pl.format('["a", "{}"]', row % 3),
        embedding=pl.format("[0.5, {}]", row / 8),
    )
    with caplog.at_level(logging.INFO):
        schema = read(log, ignore_columns=("Dwell",)).schema
    assert [n.name for n in schema.items.numbers] == ["embedding[1]", "price", "rating", "shelf", "stock"]
    assert [c.name for c in schema.items.categories] == ["item_id", "kind", "seller_id", "shelf", "tags"]
    assert schema.users.names == ["age", "favourite"]
    report = " ".join(caplog.text.split())
    for line in (
        "number with gaps stock",
        "item bag tags",
        "item vector embedding",
        "or unique zone",
        "ignored dwell",
    ):
        assert line in report


@pytest.mark.parametrize("form", ["${}", "1,{}", "1\u202f{}", "{} kg", "{}%"])
def test_amounts_with_units_or_separators_do_not_become_categories_silently(form, shop, read, caplog):
    read(shop.with_columns(cost=pl.format(form, pl.col("item_id") + 100)))
    [warning] = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "cost is read as a category" in warning


@pytest.mark.parametrize(("other", "warned"), [("Café", 1), ("cafe\u0301", 1), ("café.", 1), ("cafe", 0)])
def test_categories_that_only_look_alike_are_pointed_out(other, warned, shop, read, caplog):
    read(
        shop.with_columns(
            place=pl.when(pl.col("item_id") % 2 == 0).then(pl.lit("café")).otherwise(pl.lit(other))
        )
    )
    assert caplog.text.count("are different categories") == warned


def test_a_log_that_pandas_saved_is_the_same_with_its_index_and_its_lists(shop, read):
    log, index = shop.with_columns(tags=pl.format('["a", "{}"]', "kind")), pl.int_range(pl.len())
    saved = log.with_columns(
        pl.col("tags").str.replace_all('"', "'"), index.alias("Unnamed: 0"), index.alias("__index_level_0__")
    )
    assert content(read(saved)) == content(read(log))


def test_columns_may_have_other_names(shop, dataset, read):
    renamed = shop.rename(
        {"list_id": "Request", "position": "slot", "click": "Was Clicked", "propensity": "p"}
    )
    found = read(
        renamed,
        list_column="request",
        position_column="slot",
        click_column="was clicked",
        propensity_column="p",
    )
    assert content(found)[1] == content(dataset)[1]


def test_unseen_values_are_told_apart_and_missing_numbers_are_average(dataset):
    cells = pl.DataFrame(
        {"item_id": ["new"] * 3, "kind": ["x", "y", "x"], "price": [None, 1e30, 30.0], "rating": [3.0] * 3}
    )
    numbers, categories = dataset.schema.items.encode(cells)
    assert categories.tolist() == [[-1, -1], [-1, -2], [-1, -1]]
    assert numbers[:2, 0].tolist() == [0, 5]


def test_a_vector_may_be_missing_later_but_not_of_another_length(shop, read):
    schema = read(shop.with_columns(place=pl.format("[{}, {}]", "price", "rating"))).schema
    shop.with_columns(place=None).write_csv("none.csv")
    assert not read_requests(Path("none.csv"), schema, False).pool.items.numbers[:, :2].any()
    shop.with_columns(place=pl.lit("[1.5]")).write_csv("short.csv")
    with pytest.raises(InputError, match="place should hold 2 numbers, as in training; found 1"):
        read_requests(Path("short.csv"), schema, False)


def test_a_category_has_one_spelling():
    assert {category(cell) for cell in (7, 7.0, " 7", "7.00")} == {"7"}
    assert [category(cell) for cell in ("007", True, "TRUE", None, float("nan"))] == [
        "007",
        "true",
        "true",
        "",
        "",
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("spell", ["long", "padded"])
def test_ids_keep_their_leading_zeros_and_all_of_19_digits(name, spell, shop, read):
    def spelled(number):
        if spell == "long":
            return number.cast(pl.Int64) + 9_000_000_000_000_000_000
        return (
            pl.when(number % 2 == 0)
            .then(pl.format("0{}", number // 2))
            .otherwise(pl.format("{}", number // 2))
        )

    ids = {"list_id": pl.col("list_id"), "item_id": pl.col("item_id"), "seller": pl.col("item_id") % 100}
    log = shop.with_columns(**{column: spelled(number) for column, number in ids.items()})
    write_table(Path(name), log)
    data = read(name=name)
    assert sorted(data.requests.pool.names.rows()) == sorted(log["list_id", "item_id"].cast(pl.String).rows())
    [seller] = (column for column in data.schema.items.categories if column.name == "seller")
    assert len(seller.values) > 80
    assert set(seller.values) <= set(log["seller"].cast(pl.String))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_clicks_may_be_flags_words_or_floats(name, shop, dataset, read):
    for spelling in ([False, True], ["FALSE", "TRUE"], ["no", "Yes"], [0.0, 1.0], ["0.0", "1.0"]):
        write_table(Path(name), shop.with_columns(pl.col("click").replace_strict([0, 1], spelling)))
        assert content(read(name=name)) == content(dataset)


def test_a_list_that_is_too_long_is_refused_unless_fewer_are_picked(shop, read):
    long = shop[[0] * 400].with_columns(list_id=-1, position=pl.int_range(400), item_id=pl.int_range(400))
    log = pl.concat([shop, long], how="vertical_relaxed")
    with pytest.raises(InputError, match=r"list '-1', with 400 picks \(see -k\) from 400 .* over 100,000"):
        read(log)
    assert read(log, k=20).requests.count.max() == 400


def test_no_split_cuts_a_list_or_a_session(shop, read):
    dataset = read(shop.with_columns(session_id=pl.col("list_id") // 4))
    sessions = [{int(name) // 4 for name in lists_in(dataset, split)} for split in ("train", "dev", "test")]
    assert sum(map(len, sessions)) == 30
    assert len(dataset.part("test")) == 24


DAY = pl.date(2026, 6, 1) - pl.duration(days="list_id")


@pytest.mark.parametrize("time", [-pl.col("list_id"), DAY, DAY.dt.strftime("%Y/%m/%d")])
def test_a_split_by_time_holds_out_the_latest_lists(time, shop, read):
    dataset = read(shop.with_columns(time=time), split="time", test_share=0.1)
    assert lists_in(dataset, "test") == set(map(str, range(12)))
    assert "time" not in dataset.schema.kinds


def test_a_second_log_is_held_out_whole_and_teaches_the_schema_nothing(shop, read):
    shop.head(30).with_columns(kind=pl.lit("new")).write_csv("later.csv")
    dataset = read(shop, test_log=Path("later.csv"))
    assert dataset.part("test").count.sum() == 30
    assert "new" not in dataset.schema.items.categories[1].values


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (f"{HEADER}\nA,1,x,1\nB,1,x,0\nB,1.0,y,0", {}, "list 'B' has more than one row with position 1"),
        (
            f"{HEADER}\nA,1,x,1\nB,1,x,often",
            {},
            "line 3: click in list 'B' should be a number, found 'often'",
        ),
        (f"{HEADER}\nA,1,x,", {}, "click in list 'A' should be a number from 0 up, found nothing"),
        (f"{HEADER}\nA,1,x,-1", {}, "should be a number from 0 up, found '-1'"),
        (f"{HEADER}\nA,,x,1", {}, "click in list 'A' should be 0 or empty where position is empty"),
        (f"{HEADER}\nA,1.5,x,1", {}, "position in list 'A' should be a whole number"),
        (f"{HEADER}\nA,1,,1", {}, "line 2: item_id is missing"),
        (f"{HEADER}\nA,1, ,1", {}, "line 2: item_id in list 'A' should be a name or a number"),
        (f"{HEADER}\nA,1,7,1\nA,2,1.23457E+18,0", {}, "line 3: item_id should be an id with all its digits"),
        (f"{HEADER}\n9.1e+18,1,x,1", {}, "line 2: list_id should be an id with all its digits"),
        (f"{HEADER}\nA,,x,\nB,,x,", {}, "no row has a position"),
        (f"{HEADER}\nA,1,x,0\nB,1,x,0", {}, "click is 0 throughout the log"),
        (f"{HEADER}\nA,1,x,1\nB,1,x,0", {}, "too few lists"),
        ("list_id,position,item_id\nA,1,x", {}, "expected a column named 'click'.*--click-column"),
        (f"{HEADER}\nA,1,x,1", {"user_columns": ("age",)}, "expected a column named 'age'"),
        (f"{HEADER}\nA,1,x,1", {"click_column": "position"}, "'position' cannot be both"),
        (f"{HEADER},propensity\nA,1,x,1,0", {}, "propensity in list 'A' should be above 0 and at most 1"),
        (f"{HEADER},propensity\nA,1,x,1,1\nB,1,x,1,1.5", {}, "list 'B' should be above 0 .* found '1.5'"),
        (f"{HEADER},propensity\nA,1,x,1,", {}, "at most 1, found nothing"),
        (f"{HEADER},size\nA,1,x,1,4\nA,2,y,1,5\nA,3,z,1,XL", {}, "line 4: size .*--categorical-columns size"),
        (f"{HEADER},time\nA,1,x,1,01/02/2026", {"split": "time"}, "time should be a number, or a date"),
    ],
)
def test_a_fault_names_its_list_or_column(text, settings, message, read):
    with pytest.raises(InputError, match=message):
        read(text, **settings)


def test_a_json_column_may_first_appear_late(shop, read, monkeypatch):
    monkeypatch.setattr("playout.io.tables.files._RECORDS", 100)
    rows = [row | ({"late": n / 2} if n > 300 else {}) for n, row in enumerate(shop.to_dicts())]
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    assert [n.gaps for n in read(name="a.jsonl.gz").schema.items.numbers if n.name == "late"] == [True]


def test_expansion_adds_distinct_unlabelled_items_and_leaves_the_logged_lists(dataset):
    requests = dataset.part("train")

    @given(ratio=st.sampled_from([0.5, 1, 2]), seed=st.integers(0, 3))
    def check(ratio, seed):
        grown = requests.expanded(ratio, seed)
        assert 0.9 <= (grown.count - requests.count).sum() / (requests.length * ratio).ceil().sum() <= 1
        before, after = requests.logged(), grown.logged()
        assert names(grown, after.rows.flatten()) == names(requests, before.rows.flatten())
        assert grown.pool.clicks.sum() == after.clicks.sum() == before.clicks.sum()
        assert not grown.pool.names.is_duplicated().any()
        users = grown.pool.users.entry[grown.candidates().rows]
        assert (users == requests.pool.users.entry[requests.start, None]).all()
        assert grown.pool.names.equals(requests.expanded(ratio, seed).pool.names)

    check()


@pytest.mark.parametrize("values", [2, 20, 100])
def test_long_codes_are_as_far_apart_as_short_ones(values, shop, read, caplog):
    short, long = (
        read(shop.with_columns(seller=pl.col("item_id") % values + start)) for start in (100, 1_234_567_800)
    )
    assert ("add --categorical-columns seller" in caplog.text) == (values == 100)
    assert torch.allclose(long.requests.pool.items.numbers, short.requests.pool.items.numbers, atol=1e-3)
    assert long.requests.pool.items.categories.equal(short.requests.pool.items.categories)
    again = read_requests(Path("log.csv"), long.schema, False).pool.items
    assert again.categories.unique().equal(long.requests.pool.items.categories.unique())


@pytest.mark.parametrize("missing", ["NA", "null", None])
def test_a_list_with_no_session_or_query_stands_alone(missing, shop, read):
    known = pl.when(pl.col("list_id") < 20).then((pl.col("list_id") + 50).cast(pl.String))
    ids = known.otherwise(pl.lit(missing, pl.String))
    dataset = read(shop.with_columns(session_id=ids, query_id=ids))
    assert dataset.split.bincount().tolist() == read(shop).split.bincount().tolist()
    assert len(dataset.requests.query.unique()) == 120


def test_json_lines_named_txt_are_a_table(shop, dataset, read):
    assert content(read(shop.write_ndjson(), "a.txt")) == content(dataset)


def test_a_parquet_map_is_no_feature(shop, dataset, read):
    facts = pl.Series("facts", [{"k": 1}] * len(shop), pl.Map(pl.String, pl.Int64))
    shop.with_columns(facts).write_parquet("a.parquet")
    assert content(read(name="a.parquet")) == content(dataset)
