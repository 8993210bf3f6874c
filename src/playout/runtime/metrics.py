"""Reading a run's metrics, which takes no torch. `engine/metrics.py` writes them."""

import json
from typing import Any

from playout.runtime.folder import RunFolder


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
