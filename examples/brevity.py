"""Tune distilgpt2 to end its sentence soon. Run: python examples/brevity.py [STEPS]

It needs the `text` extra, and downloads the model.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import playout
from playout.domains.text import TextConfig

WHO = ["The cat", "My neighbour", "The old captain", "A stranger", "Our teacher"]
WHAT = ["opened", "looked at", "forgot about", "walked to", "wanted", "painted"]


def brevity(queries: list[str], responses: list[str]) -> list[float]:
    """Minus the number of words before the first full stop."""
    return [-len(response.partition(".")[0].split()) for response in responses]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.txt")
        prompts.write_text("\n".join(map(" ".join, itertools.product(WHO, WHAT))))
        config = TextConfig(
            model="distilbert/distilgpt2",
            prompts=prompts,
            reward=f"{__file__}:brevity",
            response_length=10,
            batch_size=4,
            steps=int(sys.argv[1]) if sys.argv[1:] else 40,
        )
        run = playout.train(config, progress=True)
    print(run.sample().select("query", "response", "reward"))
