"""Shards into one table, by way of files that outlast a kill."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from playout.errors import InputError
from playout.io.files import LOCK, exclusive, make_folder, read_manifest, write_manifest
from playout.io.tables import write_table
from playout.io.terminal import logger
from playout.parallel.pool import Pool, Shard

log = logger(__name__)


def write_shards(
    pool: Pool[Shard, pl.DataFrame],
    shards: Iterable[Shard],
    out: Path,
    *,
    job: dict[str, Any],
    seed: int,
    on_done: Callable[[int], None] = lambda count: None,
) -> None:
    """Write the shards' rows, in order, to the table `out`.

    Until all are done they wait in the folder `OUT.shards`, where a later call for the same
    job finds them. `job` holds, as JSON values, everything besides `seed` that decides the rows.
    """
    folder, ranks = out.with_name(f"{out.name}.shards"), pool.ranks
    parts: list[Path] = []

    def unfinished() -> Iterator[tuple[int, Shard]]:
        for index, shard in enumerate(shards):
            parts.append(folder / f"{index:08d}.parquet")
            if parts[index].name not in finished:
                yield index, shard

    def assemble() -> None:
        write_table(out, pl.scan_parquet(parts, glob=False))
        for part in parts:  # before the manifest, so that the folder is ours for as long as it has any
            part.unlink()
        shutil.rmtree(folder)

    with ExitStack() as held:
        finished = ranks.on_leader(partial(_claim, held, folder, out, {**job, "seed": seed}))
        try:
            with pool:
                for index, frame in pool.numbered(unfinished(), seed=seed):
                    if ranks.leads:
                        write_table(parts[index], frame)
                    on_done(index + 1)
        except BaseException:
            if ranks.leads and not any(folder.glob("*.parquet")):
                shutil.rmtree(folder)
            raise
        ranks.on_leader(assemble)


def _claim(held: ExitStack, folder: Path, out: Path, job: dict[str, Any]) -> set[str]:
    """Take the folder for `job`, and return the names of the shards that it already holds."""
    make_folder(folder, out)
    held.enter_context(exclusive(folder))
    manifest = folder / "shards.json"
    if not manifest.exists():
        if any(entry.name != LOCK for entry in folder.iterdir()):
            raise InputError(f"{folder} is in the way: Playout keeps unfinished work under that name")
        write_manifest(manifest, "shards", {"job": job})
        return set()
    earlier = read_manifest(manifest, "shards").get("job", {})
    if differing := sorted(key for key in {*job, *earlier} if job.get(key) != earlier.get(key)):
        raise InputError(
            f"{folder} holds unfinished work with another {', '.join(differing)}. "
            "Repeat the earlier command to finish it, or delete the folder."
        )
    finished = {part.name for part in folder.glob("*.parquet") if _is_whole(part)}
    log.info("going on from the %d finished batches in %s", len(finished), folder)
    return finished


def _is_whole(part: Path) -> bool:
    try:
        pl.scan_parquet(part, glob=False).collect_schema()
    except (pl.exceptions.PolarsError, OSError):
        log.warning("%s is damaged; computing it again", part)
        return False
    return True
