"""Results on stdout."""

import json
import shutil
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from playout.cli.parsing import Options
from playout.errors import printable
from playout.io.terminal import counted

if TYPE_CHECKING:
    from playout.api.run import Run
    from playout.trainer.play import Player

_GAP = 4


def print_run(run: "Run", options: Options) -> None:
    """What a finished run achieved."""
    from playout.trainer.evaluation import Evaluation
    from playout.trainer.findings import SPLITS
    from playout.trainer.recipe import examples

    if not options.ranks.leads:
        return
    recipe, folder = run._recipe, run._workspace.folder
    manifest = folder.read()
    steps, selected = manifest["step"], manifest["selected"]["step"]
    if options.json:
        print(
            json.dumps(
                {"run": str(run.path), "steps": steps, "selected_step": selected, **manifest["result"]}
            )
        )
        return
    lines = [
        side_by_side(examples(recipe.player), shutil.get_terminal_size().columns),
        "",
        f"{SPLITS[recipe.split()]}: {recipe.describe(Evaluation._from_dict(manifest['result']))}",
        f"Kept the weights of update {selected} of {steps}. Report: {folder.report}",
    ]
    print(printable("\n".join(lines).lstrip("\n")))


def print_samples(
    start: Callable[[], "Player"], source: Path | None, out: Path | None, as_json: bool
) -> None:
    """Episodes as drawings, as JSON, or in the table `out`. `source` is the file of their problems."""
    from playout.io.tables import check_destination

    if out is not None:
        check_destination(out, source)
    player = start()
    if out is not None:
        player.write(out)
        summary = {"episodes": player.total, "out": str(out)}
        print(
            json.dumps(summary)
            if as_json
            else printable(f"Wrote {counted(player.total, 'episode')} to {out}")
        )
    elif as_json:
        print(json.dumps({"episodes": player.total, "samples": player.table().to_dicts()}))
    else:
        for drawing in player.drawings():
            print(printable(drawing), flush=True)


def side_by_side(drawings: Sequence[str], columns: int) -> str:
    """Drawings of several lines, as many to a row as fit; those of one line, one below the other."""
    blocks = [drawing.split("\n") for drawing in drawings]
    if all(len(block) == 1 for block in blocks):
        return "\n".join(drawings)
    width = max(len(line) for block in blocks for line in block) + _GAP
    across = max((columns + _GAP) // width, 1)
    bands = [zip_longest(*blocks[i : i + across], fillvalue="") for i in range(0, len(blocks), across)]
    return "\n\n".join(
        "\n".join("".join(x.ljust(width) for x in line).rstrip() for line in band) for band in bands
    )
