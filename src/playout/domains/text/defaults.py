"""The settings that `text train` fills in: from a preset first, and then by learner and way of tuning."""

from typing import Any

from playout.io.settings import each
from playout.trainer.defaults import POLICY_LEARNERS, Learners

_GROUP = POLICY_LEARNERS["grpo"]
LEARNERS: Learners = POLICY_LEARNERS | {
    "ppo": POLICY_LEARNERS["ppo"] | {"value_weight": 0.1, "value_clip": 0.2, "whiten_rewards": True},
    "dapo": _GROUP | {"clip_high": 0.28},
    "dr-grpo": _GROUP,
    "gspo": _GROUP | {"clip": 3e-4, "clip_high": 4e-4},
}

_PLAIN, _REPLY = 24, 256
_TASK = {
    "response_length": _PLAIN,
    "stop_at_eos": False,
    "temperature": 1.0,
    "truncate_after": 0,
    "penalty": -1.0,
}
_SUMMARY = {"query_length": 500, "response_length": 75, "suffix": "\n\nTL;DR:"}
_SUMMARY |= {"truncate_text": "\n", "truncate_after": 55}
PRESETS: dict[str, dict[str, Any]] = {
    "books": {
        "query_length": 64,
        "start_text": ".",
        "end_text": ".",
        "truncate_text": ".",
        "truncate_after": 16,
        "temperature": 0.7,
    },
    "cnndm": _SUMMARY | {"prefix": "Article:\n\n", "end_text": "\n", "temperature": 0.5},
    "tldr": _SUMMARY | {"temperature": 0.7},
}

_ORIGINAL: dict[str | None, dict[str, Any]] = {
    None: {"batch_size": 64, "learning_rate": 5e-6, "kl_coef": 0.2},
    "books": {"batch_size": 512, "learning_rate": 1e-5, "kl_coef": 0.15, "kl_target": 6.0},
    "cnndm": {"batch_size": 32, "learning_rate": 2e-6, "kl_coef": 0.01, "whiten_rewards": False},
    "tldr": {"batch_size": 32, "learning_rate": 2e-6, "kl_coef": 0.03, "whiten_rewards": False},
}
"""PPO on all the weights follows Ziegler et al. 2019 (arXiv 1909.08593), for each of their tasks."""

_STEERED = {"kl_coef": 0.1, "kl_target": 8.0, "kl_horizon": 100, "learning_rate": 2e-3, "steps": 150}
_FREE = {"batch_size": 4, "samples_per_problem": 8, "max_grad_norm": 1.0, "kl_coef": 0.0, "kl_target": None}
_FREE |= {"learning_rate": 5e-4}
_SHORT: dict[str, dict[str, Any]] = {
    "rloo": {"batch_size": 4, "samples_per_problem": 4, "max_grad_norm": 1.0},
    "grpo": {"batch_size": 4, "samples_per_problem": 4, "max_grad_norm": 1.0},
    # Their papers have no KL penalty.
    **dict.fromkeys(["dapo", "dr-grpo", "gspo"], _FREE),
    # The value head's gradient would take up the whole of a clipped norm, and starve the adapters.
    "ppo": {"batch_size": 16, "epochs": 2, "max_grad_norm": 0.0},
}
"""Every other way has settings for minutes on a laptop."""
_ALL_WEIGHTS_RATE = 2e-5


def text_defaults(config: Any) -> dict[str, Any]:
    """For a `TextConfig`."""
    defaults = _TASK | PRESETS.get(config.preset, {}) | {"entropy": 0.0, "minibatches": 1}
    if config.learner == "ppo":
        defaults |= {"gamma": 1.0, "lam": 0.95}
    if config.learner == "ppo" and not config.lora_rank:
        defaults |= {"epochs": 4, "kl_horizon": 10_000, "max_grad_norm": 0.0} | _ORIGINAL[config.preset]
        episodes = (config.batch_size or defaults["batch_size"]) * (config.samples_per_problem or 1)
        defaults["steps"] = -(-(1_000_000 if config.preset else 2_000_000) // int(episodes))
    else:
        defaults |= _STEERED | _SHORT[config.learner]
        defaults |= {} if config.lora_rank else {"learning_rate": _ALL_WEIGHTS_RATE}
        defaults |= {"kl_coef": 0.0, "kl_target": None} if is_verified(config) else {}
    if config.kl_coef is not None:  # a cost that is given stays fixed, unless a target is given too
        defaults.pop("kl_target", None)
    return defaults


def is_verified(config: Any) -> bool:
    """Whether checked answers are all the reward. There is then no reward model for a KL penalty to guard."""
    rewards = each(config.reward)
    anchored = config.environment or config.reference or config.kl_target
    return bool(rewards) and not anchored and all(reward in ("exact", "math") for reward in rewards)


def response_defaults(conversations: bool, context: int | None) -> dict[str, Any]:
    """A reply ends with its turn, and leaves half the model's room to the prompt."""
    length = min(_REPLY, (context or 2 * _REPLY) // 2) if conversations else _PLAIN
    return {"response_length": length, "stop_at_eos": conversations}
