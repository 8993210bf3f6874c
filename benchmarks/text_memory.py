"""Peak memory of `text train` and `text reward`, with 10,000 prompts or labels and with ten times as many.

The rows are the book passages and movie ratings of $PLAYOUT_DATA/text, numbered and repeated. The model is
a tiny one with GPT-2's tokeniser, so that what the data takes is not lost beside it.
"""

import itertools
import json
import tempfile
from pathlib import Path

from _process import measure
from _text import GPT2, data
from _timing import print_table
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

SIZES = (10_000, 100_000)


def megabytes(folder: Path, source: str, field: str, count: int, *command: str) -> tuple[float, float]:
    """The megabytes of a file of `count` rows, and the peak of a command that ends with its name."""
    rows = itertools.cycle(map(json.loads, data(source).read_text().splitlines()))
    file = folder / f"{field}-{count}.jsonl"
    with file.open("w") as lines:
        for number, row in zip(range(count), rows, strict=False):
            print(json.dumps(row | {field: f"{number} {row[field]}"}), file=lines)
    usual = ["--model", "model", "--steps", "2", "--response-length", "4", "--out", file.stem]
    _, peak = measure("text", *command, file.name, *usual, cwd=folder)
    return file.stat().st_size / 1e6, peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained(folder / "model")
        AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder / "model")
        (folder / "mine.py").write_text("def length(queries, responses):\n    return map(len, responses)\n")
        tune = ["train", "--reward", "mine.py:length", "--query-length", "64", "--prompts"]
        cases = [
            ("book_passages_train.jsonl", "text", tune),
            ("movie_ratings_train.jsonl", "sample", ["reward"]),
        ]
        print_table(
            "Peak memory",
            ["Command", "Rows", "File, MB", "Peak, MB"],
            (
                [
                    f"text {command[0]}",
                    f"{n:,}",
                    *(f"{x:,.0f}" for x in megabytes(folder, source, field, n, *command)),
                ]
                for source, field, command in cases
                for n in SIZES
            ),
        )
