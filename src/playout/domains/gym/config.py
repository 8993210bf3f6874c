import json
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NoReturn, Self

from tyro.conf import Positional, arg

from playout.errors import InputError, brief
from playout.io.objects import Given
from playout.io.settings import Count, Natural, OrObject
from playout.trainer.config import ESConfig, LearnConfig, QConfig, RunConfig
from playout.trainer.defaults import ES_LEARNER, POLICY_LEARNERS, Q_LEARNERS, Learners

if TYPE_CHECKING:  # Python may give more than a flag can, and `__post_init__` makes a string of it
    _Arguments = str | Mapping[str, Any]
else:
    _Arguments = str


@dataclass(frozen=True, kw_only=True)
class GymConfig(ESConfig, QConfig, LearnConfig, RunConfig):
    """Train on a Gymnasium environment with discrete actions."""

    env_id: Annotated[Positional[OrObject[str]], arg(metavar="ENV_ID")]
    """A registered id such as CartPole-v1, MODULE:ID to import MODULE first, or MODULE:FUNCTION."""
    env_kwargs: _Arguments = "{}"
    """Arguments for the environment, as a JSON object."""
    max_episode_steps: Count | None = None
    """Cut episodes short after this many steps. By default, the environment's own limit, or else 1000."""
    width: Count = 64
    """Units in each of the network's two hidden layers."""
    learner: Literal["ppo", "rloo", "grpo", "q", "double-q", "sarsa", "mc", "es"] = "ppo"
    batch_size: Count = 16
    batch_steps: Natural | None = None
    """While an update has fewer steps than this, ppo, rloo and grpo play up to 8 times as many episodes.
    By default, 2048 unless you change --batch-size."""
    eval_every: Count = 5

    _learners: ClassVar[Learners] = POLICY_LEARNERS | Q_LEARNERS | ES_LEARNER
    _unsuited: ClassVar[dict[str, str]] = {
        "buffers": "it replays a problem's solutions, and here each seed is met only once"
    }
    _rules: ClassVar[dict[str, str]] = {
        "stop_at": "the environment's reward threshold, unless you set --steps or change the environment"
    }

    _formerly: ClassVar[dict[str, int]] = {"batch_steps": 0}

    def __post_init__(self) -> None:
        if hasattr(self.env_id, "action_space") and not callable(self.env_id):
            raise InputError("episodes run side by side, so env_id should be a function that makes new ones")
        if isinstance(self.env_kwargs, Mapping):
            object.__setattr__(self, "env_kwargs", _written(dict(self.env_kwargs)))

    def _defaults(self) -> dict[str, Any]:
        return {"steps": 300}

    def _code(self) -> dict[str, str]:
        return {"env_id": name} if ":" in (name := str(self.env_id)) else {}

    def _without_code(self, refusal: InputError) -> Self:
        """A policy acts without its environment, so only making that needs the user's trust."""

        def refuse(**arguments: Any) -> NoReturn:
            raise refusal

        return replace(self, env_id=Given.of(refuse))


def _written(arguments: dict[str, Any]) -> str:
    """As JSON, or as Python where JSON would turn a tuple into a list or a key into a string."""
    for write, read in ((partial(json.dumps, default=lambda x: x.item()), json.loads), (repr, literal_eval)):
        with suppress(AttributeError, TypeError, ValueError, SyntaxError):
            if read(text := write(arguments)) == arguments:
                return text
    raise InputError(
        f"a run stores its env_kwargs, so they should be plain values; found {brief(arguments)}. "
        "Give env_id a function that passes the others to the environment."
    )
