from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from playout.engine.config import LearnConfig
from playout.runtime.config import Count


@dataclass(frozen=True, kw_only=True)
class TaskConfig(LearnConfig):
    """Train on a task of your own. The task and the policy are checked first."""

    task: Annotated[Positional[str], arg(metavar="MODULE:NAME")]
    """MODULE:NAME or FILE.py:NAME of a playout.Setup, or of a function that returns one."""
    learner: Literal["ppo", "rloo", "grpo", "mml"] = "ppo"
    width: Count = 64
    """Units in each hidden layer of the network that is used if the setup has no policy."""

    def _code(self) -> dict[str, str]:
        return {"task": self.task}
