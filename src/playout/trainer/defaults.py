"""The learners, the settings that each takes, and how a config's unset ones are filled in. No torch."""

from dataclasses import replace
from typing import Any, Literal, TypeVar

from playout.errors import InputError, require_extra

C = TypeVar("C")
Learners = dict[str, dict[str, Any]]
"""The settings that each learner takes, with their defaults."""

_ON_POLICY = {"clip": 0.2, "kl_coef": 0.0, "kl_target": None}
_GROUP = {
    **_ON_POLICY,
    "entropy": 0.01,
    "learning_rate": 1e-2,
    "samples_per_problem": 4,
    "epochs": 1,
    "minibatches": 1,
}
POLICY_LEARNERS: Learners = {
    "ppo": {
        **_ON_POLICY,
        "learning_rate": 2e-3,
        "samples_per_problem": 1,
        "epochs": 6,
        "minibatches": 4,
        "entropy": 0.03,
        "gamma": 0.99,
        "lam": 0.98,
    },
    "rloo": _GROUP,
    "grpo": _GROUP,
}
_MONTE_CARLO = {
    "learning_rate": 1e-2,
    "samples_per_problem": 1,
    "minibatches": 8,
    "gamma": 0.99,
    "epsilon": 0.2,
    "memory": 20,
    "target_every": 8,
}
Q_LEARNERS: Learners = {
    **{name: _MONTE_CARLO | {"lam": 0.9} for name in ("q", "double-q", "sarsa")},
    "mc": _MONTE_CARLO,
}
_BUFFERS = {
    "learning_rate": 1e-2,
    "samples_per_problem": 8,
    "entropy": 0.0,
    "buffer_size": 10,
    "buffer_draws": None,
    "buffer_top": None,
    "explore": 0,
}
_EXPLORATION = 100
"""The default updates of exploration, for the learners that need it."""
BUFFER_LEARNERS: Learners = {
    "iml": _BUFFERS,
    "raml": _BUFFERS | {"raml_temperature": 0.2},
    "mml": _BUFFERS,
    "mapo": _BUFFERS,
    "mapox": _BUFFERS | {"explore": _EXPLORATION},
    "merl": _BUFFERS
    | {"auxiliary": None, "meta_learning_rate": 0.01, "merl_form": "posterior", "warm_start": 0},
    "borl": _BUFFERS | {"auxiliary": None, "merl_form": "posterior", "trials": 16, "trial_steps": 150},
    "inverse": _BUFFERS | {"inverse_steps": 400},
}
BufferLearnerName = Literal["iml", "raml", "mml", "mapo", "mapox", "merl", "borl", "inverse"]
ES_DEFAULTS: dict[str, Any] = {
    "directions": 16,
    "sigma": 0.1,
    "differences": "antithetic",
    "top_directions": None,
    "shaping": "standardized",
    "gradient": "monte-carlo",
    "optimizer": "adam",
    "momentum": None,
    "learning_rate": 0.05,
}
ES_LEARNER: Learners = {"es": ES_DEFAULTS | {"population_batch": 32}}

FAMILIES = {
    "ppo": ("ppo",),
    "groups": ("rloo", "grpo", "dr-grpo", "dapo", "gspo"),
    "values": Q_LEARNERS,
    "buffers": BUFFER_LEARNERS,
    "es": ("es",),
}
GRADED = "it keeps the episodes that pass, and here a return is a matter of degree"
"""The usual reason why the learners with buffers do not suit a task."""


def with_defaults(config: C, **defaults: Any) -> C:
    """`config` with `defaults` in place of the settings that are None."""
    unset = {key: value for key, value in defaults.items() if getattr(config, key) is None}
    return replace(config, **unset)  # type: ignore[type-var]


def defaults_of(config: Any, **found: Any) -> dict[str, Any]:
    """Its learner's defaults, then its domain's, then those `found` in the task or the data.

    A domain may give defaults for all its learners. Those that this one lacks are dropped.
    """
    if not hasattr(config, "learner"):
        return config._defaults() | found
    every, foreign = config._learners[config.learner] | config._defaults() | found, _foreign(config)
    return {key: value for key, value in every.items() if key not in foreign}


def _foreign(config: Any) -> set[str]:
    """The settings that only other learners take."""
    return {key for own in config._learners.values() for key in own} - config._learners[config.learner].keys()


def resolved(config: C, **found: Any) -> C:
    """`config` with `defaults_of` it filled in. It refuses what cannot work."""
    given: Any = config
    for key in sorted(_foreign(config)):
        if getattr(config, key) is not None:
            takers = ", ".join(name for name, settings in given._learners.items() if key in settings)
            raise InputError(f"{key} is a setting of {takers}; it means nothing to {given.learner}")
    _check(vars(config := with_defaults(config, **defaults_of(config, **found))), given.learner)
    return config


def _check(settings: dict[str, Any], learner: str) -> None:
    get = settings.get
    if get("kl_target") is not None and not get("kl_coef"):
        raise InputError("kl_target steers kl_coef, which should therefore start above 0")
    if learner in FAMILIES["groups"] and settings["samples_per_problem"] < 2:
        raise InputError(
            f"{learner} compares episodes of one problem, so samples_per_problem should be 2 or more; "
            f"found {settings['samples_per_problem']}"
        )
    if learner not in BUFFER_LEARNERS and get("samples_per_problem") == 0:
        raise InputError(f"samples_per_problem should be 1 or more for {learner}, found 0")
    if learner not in BUFFER_LEARNERS and get("add_greedy"):
        raise InputError(f"add_greedy adds to buffers of solutions, and {learner} keeps none")
    if learner == "borl":
        require_extra("optuna", "maze")
    if learner != "es" and (get("workers", 1) > 1 or get("scheduler")):
        raise InputError(
            f"workers and scheduler share out the population of es; to spread {learner} "
            "over processes, run it under torchrun"
        )
    if get("momentum") is not None and get("optimizer") != "momentum":
        raise InputError("momentum is a setting of --optimizer momentum; it means nothing to adam")
    if (top := get("top_directions")) and top > (directions := settings["directions"]):
        raise InputError(f"top_directions should be at most the {directions} directions, found {top}")


def exploration(learner: str) -> int:
    """The default of `explore` where no solution is known: some learners cannot begin without any."""
    return _EXPLORATION if learner in ("mapox", "merl", "borl", "inverse") else 0
