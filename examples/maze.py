"""Learn to follow instructions from pass or fail, then try larger mazes.

Run: python examples/maze.py [STEPS]
"""

import sys
import tempfile
from pathlib import Path

import playout
from playout.domains import maze

steps = int(sys.argv[1]) if sys.argv[1:] else None

run = playout.train(maze.MazeConfig(steps=steps, test_mazes=200))
print(f"7 by 7: {run.evaluate().metrics['success']:.0%} solved")

with tempfile.TemporaryDirectory() as folder:
    maze.generate_mazes(maze.GenerateConfig(size=11, train_mazes=1, dev_mazes=1, test_mazes=200), folder)
    print(f"11 by 11: {run.evaluate(problems=Path(folder, 'test.jsonl')).metrics['success']:.0%} solved")
