"""The policies, and the names, files and runs that they come from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from playout.domains.mouselab.config import EnvConfig, MouselabConfig, PolicyConfig
from playout.domains.mouselab.env import TIE
from playout.domains.mouselab.env_files import number
from playout.domains.mouselab.kernels.features import FEATURES
from playout.domains.mouselab.reduction import Detail
from playout.errors import InputError, brief
from playout.io.files import check_format
from playout.io.folder import RunFolder
from playout.io.json_text import read_json
from playout.io.terminal import logger

log = logger(__name__)

WEIGHTS_FILE = "weights.json"
"""In a run's `policy/`."""

SEARCH_LEVELS = ("aspiration", "pruning", "depth_limit", "gap")


@dataclass(frozen=True)
class Policy:
    """It takes the action with the largest weights · features, or with no weights the largest Q*."""

    weights: tuple[float, ...] | None = None
    """One for each of FEATURES."""
    searches: bool = False
    aspiration: float = math.inf
    pruning: float = -math.inf
    depth_limit: float = math.inf
    gap: float = math.inf

    @classmethod
    def weighing(cls, *, searches: bool = False, **weights: float) -> Self:
        return cls(tuple(float(weights.get(name, 0)) for name in FEATURES), searches)

    @classmethod
    def bmps(cls, x: Sequence[float], cost_weight: float = 0.0) -> Self:
        """From the weights of the first five features. The last three are divided by their sum."""
        total = sum(x[2:]) or 1.0
        named = dict(zip(FEATURES, [*x[:2], *(weight / total for weight in x[2:])], strict=False))
        return cls.weighing(searches=False, **named, cost=-cost_weight)

    @property
    def named(self) -> dict[str, float]:
        """The weights that are not zero."""
        return {name: w for name, w in zip(FEATURES, self.weights or (), strict=False) if w}

    @property
    def detail(self) -> Detail:
        """How much of a belief its choices depend on."""
        if self.weights is None:
            return Detail.VALUE
        if "quality_std" in self.named or self.gap < math.inf:  # both look at paths other than the best
            return Detail.EVERYTHING
        return Detail.DEPTHS if self.searches or "depth" in self.named else Detail.CHOICES


NAMED = {
    "optimal": Policy(),
    "bmps": Policy.weighing(term_reward=1),
    "myopic": Policy.weighing(voi_myopic=1, cost=-1, is_term=2 * TIE),  # a click that just breaks even loses
    "random": Policy.weighing(),
    "depth_first": Policy.weighing(depth=1, searches=True),
    "breadth_first": Policy.weighing(depth=-1, searches=True),
    "best_first": Policy.weighing(quality_ev=1, searches=True),
}


def policy_of(config: PolicyConfig) -> Policy:
    assert isinstance(config, EnvConfig)
    policy = find_policy(config.policy, config)
    levels = {name: value for name in SEARCH_LEVELS if (value := getattr(config, name)) is not None}
    if levels and not policy.searches:
        raise InputError(
            f"{next(iter(levels))} is a setting of depth_first, breadth_first and best_first; "
            f"it means nothing to {config.policy}"
        )
    return replace(policy, **levels)


def find_policy(name: str, task: EnvConfig) -> Policy:
    """The policy with this name, or in this file or run, which is to play `task`."""
    if named := NAMED.get(name.replace("-", "_")):
        return named
    path = Path(name)
    if path.is_dir():
        return _read(_weights_of(RunFolder(path), task))
    if not path.exists():
        raise InputError(f"policy should be a run, a file or one of {', '.join(NAMED)}; found {name!r}")
    return _read(path)


def _weights_of(run: RunFolder, task: EnvConfig) -> Path:
    manifest, path = run.read(), run.policy.with_name(WEIGHTS_FILE)
    if manifest["domain"] != "mouselab":
        raise InputError(
            f"{run.path} is a {manifest['domain']} run; expected one from playout mouselab train"
        )
    if manifest["status"] != "finished":
        raise InputError(f"{run.path} is not finished; run: {run.command('resume')}")
    if not path.exists():
        raise InputError(f"{run.path} holds a network, not BMPS weights; play it with playout sample or eval")
    trained = run.settings(MouselabConfig)
    for key in ("env", "cost"):
        if (own := getattr(trained, key)) != (given := getattr(task, key)):
            log.warning("%s was trained with --%s %s, and is now used with %s", run.path, key, own, given)
    return path


def _read(path: Path) -> Policy:
    content = read_json(path)
    fields = content if isinstance(content, dict) else {}
    check_format("weights", fields.get("format", 1), path)
    weights, priced = fields.get("weights"), "cost_weight" in fields
    if unknown := sorted(fields.keys() - {"format", "weights", "cost_weight"}):
        raise InputError(f"{path}: unknown key {unknown[0]!r}; expected weights, and perhaps cost_weight")
    if isinstance(weights, Mapping) and not priced:
        if unknown := sorted(weights.keys() - FEATURES):
            raise InputError(f"{path}: there is no feature {unknown[0]!r}; expected {', '.join(FEATURES)}")
        return Policy(tuple(number(weights.get(name, 0), f"{path}: {name}") for name in FEATURES))
    if not isinstance(weights, list) or len(weights) != (3 if priced else 5):
        raise InputError(
            f'{path}: expected "weights" to be five numbers, three numbers with a "cost_weight", '
            f"or a number for each named feature; found {brief(content)}"
        )
    x = [number(weight, f"{path}: a weight") for weight in weights]
    if priced:
        return Policy.bmps([0, 0, *x], number(fields["cost_weight"], f"{path}: cost_weight"))
    return Policy.bmps(x)
