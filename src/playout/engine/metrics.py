"""A run's metrics: one JSON line for each update, mirrored to TensorBoard."""

import json
import math
import os
import shutil
from typing import Any

from playout.runtime.events import EventFile
from playout.runtime.files import write_text
from playout.runtime.folder import RunFolder
from playout.runtime.metrics import read_metrics


class MetricsLog:
    """Opens the log as it stood after update `last_step`, dropping whatever a killed run wrote later."""

    def __init__(self, folder: RunFolder, last_step: int) -> None:
        rows = [row for row in read_metrics(folder) if row["step"] <= last_step]
        write_text(folder.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self.file = folder.metrics.open("a", encoding="utf-8")
        shutil.rmtree(folder.tensorboard, ignore_errors=True)
        self.board = EventFile(folder.tensorboard)
        for row in rows:
            self._mirror(row)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        row = {"step": step} | {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        print(json.dumps(row), file=self.file, flush=True)
        self._mirror(row)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        with self.file:
            self.board.close()

    def _mirror(self, row: dict[str, Any]) -> None:
        self.board.write(
            row["step"], {name: x for name, x in row.items() if name != "step" and x is not None}
        )
