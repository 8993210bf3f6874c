from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import Positional, arg

from playout.io.settings import Count, Natural
from playout.trainer.config import BufferConfig, ESConfig, LearnConfig, QConfig, RewardTimeout, RunConfig
from playout.trainer.defaults import (
    BUFFER_LEARNERS,
    ES_LEARNER,
    POLICY_LEARNERS,
    Q_LEARNERS,
    BufferLearnerName,
    Learners,
    exploration,
)

_SEARCHING = {name: settings | {"search": None} for name, settings in BUFFER_LEARNERS.items()}
PASS_FAIL_DEFAULTS = {"steps": 300, "search": 1000, "buffer_size": 64}


@dataclass(frozen=True, kw_only=True)
class TaskConfig(ESConfig, QConfig, BufferConfig, LearnConfig, RunConfig):
    """Train on a task of your own. The task and the policy are checked first."""

    task: Annotated[Positional[str], arg(metavar="MODULE:NAME")]
    """MODULE:NAME or FILE.py:NAME of a playout.Setup or PassFail, or of a function that returns one."""
    learner: Literal[
        "auto", "ppo", "rloo", "grpo", "q", "double-q", "sarsa", "mc", "es", BufferLearnerName
    ] = "auto"
    """How the policy is improved. auto is ppo for a Setup, and mml for a PassFail."""
    width: Count = 64
    """Units in each hidden layer of the network that is used if the task brings none."""
    search: Natural | None = None
    """Begin by verifying this many of each problem's shortest sequences."""
    reward_timeout: RewardTimeout = None

    _learners: ClassVar[Learners] = POLICY_LEARNERS | Q_LEARNERS | _SEARCHING | ES_LEARNER
    _rules: ClassVar[dict[str, str]] = {
        **{key: f"{{}}; for a PassFail: {value}" for key, value in PASS_FAIL_DEFAULTS.items()},
        "auxiliary": "features if the task gives any, otherwise counts",
        "explore": f"{{}}; if no solution is known or searched for: {exploration('merl')} for "
        + "/".join(filter(exploration, BUFFER_LEARNERS)),
    }

    def _defaults(self) -> dict[str, Any]:
        return {"steps": 200}

    def _code(self) -> dict[str, str]:
        return {"task": self.task}
