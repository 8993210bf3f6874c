from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import Positional, arg

from playout.io.settings import Count
from playout.trainer.config import (
    ES_LEARNER,
    POLICY_LEARNERS,
    Q_LEARNERS,
    ESConfig,
    LearnConfig,
    Learners,
    QConfig,
    RunConfig,
)


@dataclass(frozen=True, kw_only=True)
class GymConfig(ESConfig, QConfig, LearnConfig, RunConfig):
    """Train on a Gymnasium environment with discrete actions and Box or Discrete observations."""

    env_id: Annotated[Positional[str], arg(metavar="ENV_ID")]
    """A registered id such as CartPole-v1, or MODULE:ID to import MODULE first."""
    env_kwargs: str = "{}"
    """Arguments for the environment, as a JSON object."""
    max_episode_steps: Count | None = None
    """Cut episodes short after this many steps. By default, the environment's own limit."""
    width: Count = 64
    """Units in each of the network's two hidden layers."""
    learner: Literal["ppo", "rloo", "grpo", "q", "double-q", "sarsa", "mc", "es"] = "ppo"
    batch_size: Count = 16
    eval_every: Count = 5

    _learners: ClassVar[Learners] = POLICY_LEARNERS | Q_LEARNERS | ES_LEARNER
    _unsuited: ClassVar[dict[str, str]] = {
        "buffers": "it replays a problem's solutions, and here each seed is met only once"
    }
    _rules: ClassVar[dict[str, str]] = {
        "stop_at": "the environment's reward threshold, unless you set --steps or change the environment"
    }

    def _defaults(self) -> dict[str, Any]:
        return {"steps": 300}

    def _code(self) -> dict[str, str]:
        return {"env_id": self.env_id} if ":" in self.env_id else {}
