"""Every command, in the order that `--help` lists them."""

from playout.cli import inline, maze, mouselab, runs, slate, text
from playout.cli.command import training
from playout.domains.custom import TaskConfig
from playout.domains.gym import GymConfig
from playout.domains.maze import MazeConfig

COMMANDS = {
    "demo": training("train a maze policy in seconds, with no download", MazeConfig),
    "gym train": training("train on a Gymnasium environment", GymConfig),
    "task train": training("train on a task of your own", TaskConfig),
    **maze.COMMANDS,
    **text.COMMANDS,
    **slate.COMMANDS,
    **inline.COMMANDS,
    **mouselab.COMMANDS,
    **runs.COMMANDS,
}
