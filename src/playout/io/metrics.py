"""A run's metrics: one JSON line for each update, mirrored to TensorBoard."""

import json
import math
import os
import shutil
import time
from typing import Any

from playout.io.files import write_text
from playout.io.folder import RunFolder


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """Every whole line. A kill may have torn the last."""
    lines = folder.metrics.read_bytes().split(b"\n")[:-1] if folder.metrics.exists() else []
    rows = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and type(row.get("step")) is int:
            rows.append(row)
    return rows


class MetricsLog:
    """Opens the log as it stood after update `last_step`, dropping whatever a killed run wrote later."""

    def __init__(self, folder: RunFolder, last_step: int) -> None:
        # TensorBoard's own writer has a thread, which answers a full disk with a traceback.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        rows = [row for row in read_metrics(folder) if row["step"] <= last_step]
        write_text(folder.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self.file = folder.metrics.open("a", encoding="utf-8")
        shutil.rmtree(folder.tensorboard, ignore_errors=True)
        folder.tensorboard.mkdir(exist_ok=True)
        # A new name, so that a TensorBoard that is watching reads it from the start.
        events = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        self.board, self.event = RecordWriter(events.open("wb")), Event
        self.board.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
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
        event = self.event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self.board.write(event.SerializeToString())
        self.board.flush()
