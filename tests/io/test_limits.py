import gzip
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import polars as pl
import pytest

from playout import InputError
from playout.io import limits
from playout.io.json_text import read_json
from playout.io.tables import read_table
from tests.readers import saved

CAPPED = """
import json, resource, sys
from pathlib import Path
from playout.domains.maze.files import read_mazes
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import env_of
from playout.domains.slate.data.formats import _slots
from playout.io.settings import read_config
from playout.errors import InputError
from playout.io.tables import read_table

readers = {
    "env": lambda path: env_of(EnvConfig(env=str(path))),
    "toml": lambda path: read_config(path, EnvConfig),
    "pkl": lambda path: read_mazes(path, 4),
    "npz": lambda path: _slots(path, ["a"], False),
}
read_table(Path("small.parquet"))  # so that polars has started its threads
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 600_000_000,) * 2)
for name in sys.argv[1:]:
    try:
        readers.get(name.split(".")[1], lambda path: read_table(path, ["a"]).values("a", list))(Path(name))
        print(json.dumps("read"))
    except InputError as error:
        print(json.dumps(str(error)))
"""


def packed(start, unit, megabytes):
    return gzip.compress(start) + gzip.compress(unit * (10**6 // len(unit))) * megabytes


def doubled(pair):
    """A pickle of 2**60 leaves."""
    value = []
    for _ in range(60):
        value = pair(value)
    return pickle.dumps({"a": value})


def beyond_the_limits():
    deep, nested, many = "[" * 101 + "]" * 101, "too deeply nested", "over 5,000,000 list items"
    long, large = "over 64,000,000 characters", "over 1,000,000,000 bytes once unpacked"
    return {
        "line.csv.gz": (packed(b"a\n1\n", b"x", 900), f"line 3 has {long}"),
        "wide.csv.gz": (packed(b"a,b\n", b"xy,", 6), "line 2 has over 20,000 columns"),
        "header.csv.gz": (packed(b"a,", b"xy,", 6), "line 1 has over 20,000 columns"),
        "cell.csv.gz": (packed(b'a\n"', b"x" * 999 + b"\n", 70), f"line 2: a cell has {long}"),
        "line.jsonl.gz": (packed(b'{"a": "', b"x", 70), f"line 1 has {long}"),
        "line.json.gz": (packed(b'[{"a": "', b"x", 70), f"a row has {long}"),
        "line.toml": (packed(b"# ", b"x", 70), long),
        "rows.csv.gz": (packed(b"a\n", b"[]\n", 3000), large),
        "list.jsonl.gz": (packed(b'{"a": [', b"[],", 60), many),
        "list.json.gz": (packed(b'[{"a": [', b"[],", 60), many),
        "list.csv": ('a\n"[' + "0," * 6_000_000 + '0]"', many),
        "literal.csv": ('a\n"[' + "(0,)," * 200_000 + ']"', "over 500,000 characters that are not JSON"),
        "list.toml": ("cost = [" + "0," * 6_000_000, many),
        "keys.jsonl": ("".join(f'{{"k{n}": 1}}\n' for n in range(10_000)), large),
        "deep.csv": (f"a\n{deep}", nested),
        "deep.jsonl": (f'{{"a": {deep}}}', nested),
        "deeper.jsonl": ('{"a":' * 200_000, nested),
        "deeper.json": ("[" * 200_000, nested),
        "deep.env": (deep, nested),
        "deep.toml": (f"cost = {deep}", nested),
        "dotted.toml": ("a." * 200_000 + "a = 1", nested),
        "deep.pkl": (b"]" * 200_000 + b"a" * 199_999 + b".", nested),
        "circle.pkl": (b"]q\0h\0a.", nested),
        "doubled.pkl": (doubled(lambda part: [part, part]), large),
        "key.pkl": (b"})" + b"2\x86" * 60 + b"Ns.", "deeply nested tuple"),
        "memo.pkl": (b"}r\xff\xff\xff\x7f.", "holds no maze"),
        "wide.env": (json.dumps({"branching": [1000, 1000]}), "2,000 nodes"),
        "tall.env": (json.dumps({"branching": [9] * 200_000}), "100 levels"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_file_beyond_a_limit_is_refused_under_a_memory_cap():
    expected = {saved(name, content).name: said for name, (content, said) in beyond_the_limits().items()}
    pl.DataFrame({"a": ["x"]}).write_parquet("small.parquet")
    pl.select(a=pl.repeat(None, 130_000_000, dtype=pl.Boolean)).write_parquet("rows.parquet")
    with zipfile.ZipFile("large.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.npy", b"")
        archive.getinfo("data.npy").file_size = 2 * 10**9
    expected |= dict.fromkeys(["rows.parquet", "large.npz"], "bytes once unpacked")
    ended = subprocess.run(
        [sys.executable, "-c", CAPPED, *expected],
        env=os.environ | {"POLARS_MAX_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    for (name, said), line in zip(expected.items(), ended.stdout.splitlines(), strict=True):
        assert name in json.loads(line)
        assert said in json.loads(line)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(limits, "LINE", limits.Size(300_000, "characters"))
    monkeypatch.setattr(limits, "UNPACKED", 400_000)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_a_line_may_be_exactly_as_long_as_the_limit(small, encoding, end):
    def read(length):
        return read_table(saved("a.csv", end.join(["a", "é" * length, "b" * 300_000]).encode(encoding)))

    assert len(read(300_000)) == 2
    with pytest.raises(InputError, match="line 2 has over 300,000 characters"):
        read(300_001)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.parquet"])
def test_the_factor_raises_a_size_limit(small, name, monkeypatch):
    saved("a.csv", "a\n" + "x" * 500_000)
    saved("a.csv.gz", gzip.compress(b"a\n" + b"x\n" * 250_000))
    saved("a.jsonl", json.dumps({"a": "x" * 500_000}))
    pl.DataFrame({"a": [["x" * 1000]] * 500}).write_parquet("a.parquet")
    with pytest.raises(InputError, match="set PLAYOUT_LIMIT_FACTOR=10"):
        read_table(Path(name))
    for factor in ("10", "inf"):
        monkeypatch.setenv("PLAYOUT_LIMIT_FACTOR", factor)
        assert "a" in read_table(Path(name))
    monkeypatch.setenv("PLAYOUT_LIMIT_FACTOR", "lots")
    with pytest.raises(InputError, match="should be a number from 1 up, found 'lots'"):
        read_table(Path(name))


def test_a_large_file_may_unpack_to_a_multiple_of_its_size(small):
    assert len(read_table(saved("a.csv.gz", gzip.compress(b"a\n" + b"x\n" * 250_000, 0)))) == 250_000


def test_an_array_on_one_line_is_limited_by_row(small):
    assert len(read_table(saved("a.json", json.dumps([{"a": "x" * 1000}] * 3000)))) == 3000


def test_brackets_in_text_are_no_nesting():
    value = {"a": '\\"[' * 500, "b": json.loads("[" * 99 + "]" * 99)}
    assert read_json(saved("a.json", json.dumps(value))) == value
