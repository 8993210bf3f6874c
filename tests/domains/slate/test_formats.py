import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest

from playout import InputError
from playout.domains.slate.data.formats import Roles, open_log
from playout.io.tables import joined

KEYS = ("list_id", "position", "item_id", "click")
MIND = """\
1\tU1\t11/11/2019 9:05:58 AM\tN1 N2\tN3-0 N4-1 N5-0
2\tU2\t11/12/2019 6:11:30 PM\t\tN4-1 N3-0
3\tU1\t11/14/2019 7:01:48 AM\tN1 N2\tN5-1 N4-0
4\tU2\t11/13/2019 7:01:48 AM\t\tN5-1 N3-0
"""


def rows(text, *more, name="log.txt"):
    Path(name).write_text(text)
    return joined(list(open_log(Path(name), Roles()).pieces)).frame.select(*KEYS, *more).rows()


def test_a_yandex_click_goes_to_the_first_match_in_the_latest_list_of_its_session():
    text = "1\t0\tQ\t7\t0\ta\tb\n1\t1\tQ\t8\t0\tc\tb\tb\n1\t2\tC\tb\t\t\n1\t3\tC\tb\n1\t4\tC\ta\n2\t0\tC\tc\n"
    assert rows(text, "query") == [
        ("1", 1, "a", 0, "7"),
        ("1", 2, "b", 0, "7"),
        ("2", 1, "c", 0, "8"),
        ("2", 2, "b", 1, "8"),
        ("2", 3, "b", 0, "8"),
    ]
    assert "2 clicks that match no shown URL, and 1 repeated" in open_log(Path("log.txt"), Roles()).note


def test_a_personalised_yandex_click_goes_to_the_list_that_it_names():
    text = "1\tM\t3\tu9\n1\t0\tQ\t0\t7\t5,6\ta,x\tb,y\n1\t5\tT\t1\t8\t5\tb,y\n1\t9\tC\t0\tb\n"
    assert rows(text, "domain", "user_id", "terms") == [
        ("1", 1, "a", 0, "x", "u9", ["5", "6"]),
        ("1", 2, "b", 1, "y", "u9", ["5", "6"]),
        ("2", None, "b", 0, "y", "u9", ["5"]),
    ]


def test_clara2_has_its_known_counts_and_split(data, read):
    dataset = read(name=data / "slate" / "clara2_log.tsv.gz", split="time", test_share=6314 / 31564)
    clicks = dataset.part("test").logged().clicks
    assert (len(dataset.requests), dataset.requests.pool.clicks.sum()) == (31_564, 9326)
    assert (len(clicks), clicks.any(1).sum()) == (6314, 1743)


def test_mind_is_said_to_have_no_order_and_takes_categories_from_the_news(read, caplog):
    Path("news.tsv").write_text("N3\tsports\tgolf\tA title\nN4\tnews\tworld\tAnother\n")
    assert rows(MIND, "category", "history", name="behaviors.tsv")[1:4] == [
        ("1", 2, "N4", "1", "news", ["N1", "N2"]),
        ("1", 3, "N5", "0", None, ["N1", "N2"]),
        ("2", 1, "N4", "1", "news", []),
    ]
    with caplog.at_level(logging.INFO):
        dataset = read(name="behaviors.tsv", split="time")
    assert "its order carries no signal" in caplog.text
    assert "news.tsv has no line for 1 of the items" in caplog.text
    assert (dataset.schema.ordered, (dataset.split == 2).tolist()) == (False, [False, False, True, False])


@pytest.mark.parametrize("text", [MIND, "1\t0\tQ\t7\t0\ta\tb\n1\t2\tC\tb\n"], ids=["mind", "yandex"])
def test_quoted_cells_and_comment_lines_change_nothing(text):
    quoted = "".join('"' + line.replace("\t", '"\t"') + '"\n' for line in text.splitlines())
    assert rows(f"# Exported today\n{quoted}") == rows(text)


def test_letor_reads_alike_with_qids_and_with_a_query_file():
    expected = [
        ("1", 1, "log.txt:1", 2, 0.5, 0),
        ("1", 2, "log.txt:2", 0, 0, 1),
        ("2", 1, "log.txt:3", 1, 0, 0),
    ]
    assert rows("2 qid:1 1:0.5 # doc 9\n0 qid:1 3:1\n1 qid:2\n", "f1", "f3") == expected
    Path("log.txt.query").write_text("2\n1\n")
    assert rows("2 1:0.5\n0 3:1\n1 2:4\n", "f1", "f3") == expected


def test_a_letor_file_sorted_by_grade_does_not_pass_that_order_on(read):
    dataset = read("".join(f"{g} qid:{q} 1:{g + q}\n" for q in range(100) for g in (3, 2, 1, 0)), "a.txt")
    assert dataset.requests.logged().clicks.mean(0).tolist() == pytest.approx([1.5] * 4, abs=0.35)
    assert dataset.requests.candidates().clicks.mean(0).tolist() == pytest.approx([1.5] * 4, abs=0.35)


def test_the_ranking_example_has_its_known_size(data, read):
    dataset = read(name=data / "slate" / "rank.train.gz", test_log=data / "slate" / "rank.test.gz")
    assert (len(dataset.requests), dataset.part("test").count.sum(), dataset.schema.top) == (251, 768, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\t0\tQ\t7\t0\ta\n1\t0\tX\t7\n", "line 2: expected a Yandex query"),
        ("n/a\t0\tQ\t7\t0\ta\n", "line 1: expected a Yandex query"),
        ("1\t0\tQ\t7\t0\ta\n1\t0\tQ\n", "line 2: expected a Yandex query"),
        pytest.param("9" * 400 + "\t0\tQ\t7\t0\ta\n", "line 1: expected a Yandex query", id="digits"),
        (MIND + "5\tU1\tyesterday\t\tN1-1\n", "line 5: expected id, user, time"),
        ("1 qid:1 1:0.5\n1 qid:1 2=4\n", "line 2: expected a grade"),
        ("1 1:0.5\n", "log.txt.query should give each query's number of rows"),
        ("hello\n", "expected a .csv, .tsv, .jsonl or .parquet table, or a Yandex"),
    ],
)
def test_a_fault_in_a_public_layout_names_its_line(text, message):
    with pytest.raises(InputError, match=message):
        rows(text)


def write_shards(key="data", extra=None):
    def ragged(*parts):
        return np.array([*map(np.array, parts), None], dtype=object)[:-1]

    Path("npz/conf").mkdir(parents=True)
    names = ["uid", "recent", "item_id", "tags", "last_click_id", "click_id"]
    config = {
        "names": names,
        "embedding_size": dict.fromkeys([*names, "pos"], 9),
        "VarFeatureSize": {"tags": 2},
    }
    Path("npz/conf/npz_config.json").write_text(json.dumps(config))
    data = ragged([7, 8], [1, 2, 3, 4], [5, 6, 5], [1, 2, 3, 4, 1, 2], [0, 1, 0], extra or [1, 0, 1])
    np.savez("npz/a.npz", **{key: data}, seq_len=np.array([[1, 1], [1, 3], *[[2, 1]] * 4]))
    Path("npz/train_npz_list.txt").write_text("a.npz\n./a.npz\n")
    Path("npz/test_npz_list.txt").write_text("a.npz\n")


@pytest.mark.parametrize("key", ["data", "values"])
def test_npz_slots_become_item_and_user_columns_and_the_test_list_is_held_out(key, read):
    write_shards(key)
    first = next(iter(open_log(Path("npz"), Roles(), allow_pickle=True).pieces)).frame
    assert first.select(*KEYS, "uid", "recent", "tags").rows() == [
        ("train-1-1", 1, 5, 1, 7, [1], [1, 2]),
        ("train-1-1", 2, 6, 0, 7, [1], [3, 4]),
        ("train-1-2", 1, 5, 1, 8, [2, 3, 4], [1, 2]),
    ]
    assert "last_click_id" not in first
    assert len(read(name="npz", allow_pickle=True).part("test")) == 2


@pytest.mark.parametrize("width", ["0", "1e308", "Infinity", '"wide"'])
def test_an_npz_width_that_is_no_count_names_its_file(width, read):
    write_shards()
    config = Path("npz/conf/npz_config.json")
    config.write_text(config.read_text().replace('"tags": 2', f'"tags": {width}'))
    with pytest.raises(InputError, match=r"npz_config\.json: "):
        read(name="npz", allow_pickle=True)


def test_pickles_are_read_only_on_request_and_may_hold_only_arrays(read):
    write_shards(extra=[os.getcwd])
    with pytest.raises(InputError, match="--allow-pickle"):
        read(name="npz")
    with pytest.raises(InputError, match="getcwd', which is not plain data"):
        read(name="npz", allow_pickle=True)


def test_the_rows_of_a_list_or_a_session_need_not_be_adjacent():
    assert [row[:2] for row in rows("2 qid:1 1:1\n1 qid:2 1:1\n0 qid:1 1:1\n")] == [
        ("1", 1),
        ("2", 1),
        ("1", 2),
    ]
    assert rows("1\t0\tQ\t7\t0\ta\n2\t0\tQ\t7\t0\ta\n1\t1\tC\ta\n") == [("1", 1, "a", 1), ("2", 1, "a", 0)]
    text = "1\tM\t3\tu\n2\tM\t4\tv\n1\t0\tQ\t0\t7\t5\ta,x\n2\t0\tQ\t0\t7\t5\ta,x\n1\t9\tC\t0\ta\n"
    assert rows(text, "user_id", "time") == [("1", 1, "a", 1, "u", 3e9 + 1), ("2", 1, "a", 0, "v", 4e9 + 2)]


def test_letor_keeps_all_the_digits_of_a_code():
    assert [row[-1] for row in rows("1 qid:1 1:1234567801\n0 qid:1 1:0.5\n", "f1")] == [1234567801, 0.5]
