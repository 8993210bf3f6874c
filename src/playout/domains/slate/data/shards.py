"""The npz shards of Baidu's Evaluator-Generator and MBCAL code.

A list file names the shards, and `conf/npz_config.json` their slots. For each slot, a shard
has the flat values of all its lists, and how many belong to each.
"""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.domains.slate.data.source import Roles, Source, table_of
from playout.errors import InputError, brief, describe
from playout.io import limits
from playout.io.json_text import read_json
from playout.io.limits import COLUMNS
from playout.io.pickles import load_pickle
from playout.io.tables import Table
from playout.io.text import open_bytes, read_text

TEST_LIST = "test_npz_list.txt"
_LABEL = "click_id"
_DERIVED = "last_click_id"  # the label of the item before, which no evaluator may see


def read_shards(path: Path, roles: Roles, allow_pickle: bool) -> Source:
    listing = path / "train_npz_list.txt" if path.is_dir() else path
    shards = [listing.parent / line.strip() for line in read_text(listing).splitlines() if line.strip()]
    if not shards:
        raise InputError(f"{listing} names no shards")
    source = listing.parent / "conf" / "npz_config.json"
    config = read_json(source)
    try:
        names, embedded = [str(name) for name in config["names"]], list(config["embedding_size"])
        widths = {name: int(width) for name, width in dict(config.get("VarFeatureSize", {})).items()}
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(f"{source}: expected JSON with names and embedding_size ({error!r})") from None
    if wrong := {name: width for name, width in widths.items() if not 1 <= width <= COLUMNS.most()}:
        raise InputError(
            f"{source}: a VarFeatureSize should be 1 to {COLUMNS.most():,}, found {brief(wrong)}"
        )
    if _LABEL not in names:
        raise InputError(f"{source}: expected a slot named {_LABEL!r} among the names, found {names}")

    def pieces() -> Iterator[Table]:
        for number, shard in enumerate(shards, 1):
            slots = _slots(shard, names, allow_pickle)
            yield _table(shard, f"{listing.stem.partition('_')[0]}-{number}", slots, widths, roles)

    return Source(pieces(), categorical=embedded)


_Slot = tuple[NDArray[Any], NDArray[np.int64]]
"""Flat values, and each list's length."""


def _table(shard: Path, prefix: str, slots: dict[str, _Slot], widths: dict[str, int], roles: Roles) -> Table:
    """A slot with as many entries as each list has items describes the items; any other, the user."""
    sizes = slots[_LABEL][1]
    owner, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    columns: dict[str, Any] = {}
    for name, (values, lengths) in slots.items():
        width = widths.get(name, 1)
        if len(lengths) != len(sizes) or len(values) not in (lengths.sum(), lengths.sum() * width):
            raise InputError(
                f"{shard}: {name} has {len(values)} values for {len(lengths)} lengths that add up to "
                f"{lengths.sum()}; expected {width} for each entry of {len(sizes)} lists"
            )
        counts = lengths if len(values) == lengths.sum() else lengths * width
        if (counts == sizes * width).all():
            columns[name] = (
                pl.Series(values) if width == 1 else pl.Series(values.reshape(-1, width)).arr.to_list()
            )
        elif (counts == 1).all():
            columns[name] = values[owner]
        else:
            parts = [part.tolist() for part in np.split(values, np.cumsum(counts)[:-1])]
            columns[name] = pl.Series(parts, dtype=pl.List(pl.Series(values).dtype)).gather(owner)
    columns.pop(_DERIVED, None)
    lists, positions = (
        [f"{prefix}-{number + 1}" for number in owner],
        np.arange(len(owner)) - starts[owner] + 1,
    )
    items = columns.pop(roles.item, [f"{name}-{place}" for name, place in zip(lists, positions, strict=True)])
    keys = {"list_id": lists, "position": positions, "item_id": items, "click": columns.pop(_LABEL)}
    return replace(table_of(shard, columns | keys, (owner + 1).tolist(), roles), unit="list")


def _slots(shard: Path, names: list[str], allow_pickle: bool) -> dict[str, _Slot]:
    with open_bytes(shard) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                limits.unpacked(shard).check(sum(part.file_size for part in archive.infolist()), shard)
                values = "data" if "data.npy" in archive.namelist() else "values"
                arrays = [_array(archive, name, shard, allow_pickle) for name in (values, "seq_len")]
            data, lengths = (
                [array[name] for name in names] if isinstance(array, dict) else array for array in arrays
            )
            return {
                name: (_numbers(flat), _numbers(counts).astype(np.int64))
                for name, flat, counts in zip(names, data, lengths, strict=True)
            }
        except InputError:
            raise
        except Exception as error:  # whatever a damaged archive or pickle raises
            raise InputError(
                f"{shard}: expected data (or values) and seq_len, with numbers for each of the {len(names)} "
                f"slots; found {describe(error)}"
            ) from None


def _numbers(values: Any) -> NDArray[Any]:
    flat = np.asarray(values).reshape(-1)
    flat = np.array(flat.tolist()) if flat.dtype.hasobject else flat
    return flat.astype(np.int64 if flat.dtype.kind in "biu" else np.float64)


def _array(archive: zipfile.ZipFile, name: str, shard: Path, allow_pickle: bool) -> Any:
    with archive.open(f"{name}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        if not header(file)[2].hasobject:
            file.seek(0)
            return np.lib.format.read_array(file)
        if not allow_pickle:
            raise InputError(f"{shard} holds pickled arrays. If you trust it, add --allow-pickle.")
        array = load_pickle(file, shard, limits.unpacked(shard))
        return array.item() if array.ndim == 0 else array
