"""`playout inline train`: clone clang if the network needs it, imitate a search, and then evolve."""

import json
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from playout.algorithms.es import ES, Perturbations
from playout.core.intervals import mean_interval
from playout.domains.inline.compiling import Compiler
from playout.domains.inline.config import InlineConfig
from playout.domains.inline.modules import MANIFEST, Corpus, Module, digest
from playout.domains.inline.network import EXPORT, Network
from playout.domains.inline.sizes import Sizes, measure
from playout.domains.inline.training import findings
from playout.domains.inline.training.learners import MODULES_PER_UPDATE, Decisions, Imitation, Savings, Search
from playout.domains.inline.training.policy import DESIGNS, InlinePolicy
from playout.domains.inline.training.practice import Practice
from playout.errors import InputError
from playout.io.files import atomic
from playout.io.terminal import counted, logger
from playout.trainer.config import (
    EvalConfig,
    RunConfig,
    resolved,
)
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Split
from playout.trainer.learners import (
    configured,
)
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace

log = logger(__name__)

_CLONE_STEPS = 20
_PASSES, _MOST_SEARCH_STEPS = 4, 100


@dataclass(frozen=True)
class SizeEvaluation(Evaluation):
    """An episode is a module, and its return the share of the object's text that is saved."""

    level: str
    modules: list[dict[str, Any]]
    projects: list[dict[str, Any]]
    failed: int


def prepare(config: InlineConfig, data: Path) -> InlineConfig:
    """The run keeps the corpus, so that it can be moved, resumed and measured by itself."""
    if not (data / MANIFEST).exists():
        corpus = Corpus.open(config.corpus)
        corpus.clang()
        corpus.copy_bitcode(data)
        replace(corpus, path=data).save()
    design, count = DESIGNS[config.network], len(_active(Corpus.open(data), "train"))
    if not count:
        raise InputError(f"{config.corpus} has no training module with a call that could be inlined")
    search_steps = min(ceil(_PASSES * count / MODULES_PER_UPDATE), _MOST_SEARCH_STEPS)
    return resolved(config, hidden=design.hidden, quantiles=design.quantiles, search_steps=search_steps)


def recipe(config: InlineConfig, workspace: Workspace) -> Recipe:
    assert config.hidden is not None, "the config is resolved"
    assert config.quantiles is not None
    design = DESIGNS[config.network]._replace(hidden=config.hidden, quantiles=config.quantiles)
    policy, stored = InlinePolicy(design), Corpus.open(workspace.folder.data)
    split: Split = "held out" if _active(stored, "test") else "dev" if _active(stored, "dev") else "train"

    def compiler(where: InlineConfig | EvalConfig, corpus: Corpus | None = None) -> Compiler:
        corpus = corpus or replace(stored, path=workspace.folder.data)
        return Compiler(corpus, config.timeout, where.workers, where.scheduler, workspace.backend.ranks)

    @cache
    def practice() -> Practice:
        """Made when the first stage starts. It also gives the policy its quantiles."""
        modules = _active(stored, "train", "dev")
        log.info("compiling %s with clang's own decisions", counted(len(modules), "module"))
        with compiler(config) as clang:
            made = Practice(clang, modules, policy.network(), config.code_weight, config.seed)
        if not policy.quantiles.any():
            policy.calibrate(made.heuristic.values)
        return made

    def imitate(steps: int, searching: bool) -> Learner:
        data = (
            Search(policy, practice(), config.seed)
            if searching
            else Decisions(policy, practice().heuristic, config.seed)
        )
        return data, Imitation(data, steps, workspace.backend)

    def evolve() -> Learner:
        savings = Savings(policy, practice(), config.batch_size)
        strategy = configured(ES, config, policy, share_seed=False, relative_noise=True)
        return Perturbations(strategy, savings, practice().compiler.pool), strategy

    def validate() -> Evaluation:
        return _saved_on_dev(practice(), policy.network())

    stages = []
    if not design.prior:
        stages.append(
            Stage("cloning", policy, _schedule(config, _CLONE_STEPS), partial(imitate, _CLONE_STEPS, False))
        )
    if steps := config.search_steps:
        stages.append(
            Stage("search", policy, _schedule(config, steps), partial(imitate, steps, True), validate)
        )
    stages.append(Stage("training", policy, config, evolve, validate))

    def check() -> None:
        if not _active(stored, "dev"):
            log.warning(
                "the corpus has no dev modules, so the policy is selected on those that it learns from"
            )

    def evaluate(request: EvalConfig) -> Evaluation:
        for key in sorted(vars(request).keys() - {"problems", "workers", "scheduler", "seed", "greedy"}):
            if getattr(request, key) != getattr(EvalConfig(), key):
                raise InputError(f"{key} means nothing to an inline run, which compiles each module once")
        other = Corpus.open(request.problems) if request.problems else None
        # The measurement that ends training has training's workers.
        ends_training = practice.cache_info().currsize and request == EvalConfig()
        with compiler(config if ends_training else request, other) as clang:
            modules = list(other.modules) if other else _held_out(stored, split)
            return _sizes(clang, modules, policy.network(), workspace.show_progress)

    def export() -> None:
        with atomic(workspace.folder.path / EXPORT) as scratch:
            scratch.write_bytes(policy.network().to_bytes())

    described = [[each.project, each.digest, each.split, each.flags] for each in stored.modules]
    return Recipe(
        stages=stages,
        inputs=lambda: {"modules": digest(json.dumps(described).encode())},
        check=check,
        evaluate=evaluate,
        export=export,
        describe=_in_words,
        split=lambda: split,
        verdict=findings.verdict,
        pictures=findings.pictures,
    )


def _active(corpus: Corpus, *splits: str) -> list[Module]:
    return [module for module in corpus.modules if module.split in splits and module.decisions]


def _schedule(config: InlineConfig, steps: int) -> RunConfig:
    """An early stage is validated four times, however long it is."""
    return replace(config, steps=steps, stop_at=None, eval_every=ceil(steps / 4))


def _saved_on_dev(practice: Practice, network: Network) -> Evaluation:
    """The mean return is the share saved of the dev modules' whole cost. A failure saves nothing."""
    defaults = [practice.defaults[module] for module in practice.dev]
    found = practice.outcomes([(module, network) for module in practice.dev])
    outcomes = [outcome or default for outcome, default in zip(found, defaults, strict=True)]
    before, after = (np.array([[each.cost, *each.size] for each in side]) for side in (defaults, outcomes))
    saved = (before - after) / before.mean(0).clip(min=1)
    returns, decisions = saved[:, 0], float(np.mean([each.decisions for each in outcomes]))
    metrics = {"text_change": -float(saved[:, 1].mean()), "code_change": -float(saved[:, 2].mean())}
    return Evaluation(len(returns), float(returns.mean()), _interval(returns), decisions, metrics)


def _held_out(corpus: Corpus, split: Split) -> list[Module]:
    if split == "train":
        log.warning("the corpus holds nothing out, so these are the modules that the policy learned from")
        return list(corpus.modules)
    if split == "dev":
        log.warning("the corpus has no test modules, so these are the dev modules, which chose the policy")
    return [module for module in corpus.modules if module.split == ("dev" if split == "dev" else "test")]


def _sizes(compiler: Compiler, modules: list[Module], network: Network, show_progress: bool) -> Evaluation:
    shown = show_progress and compiler.pool.ranks.leads
    sizes = measure(
        compiler, modules, lambda _: network, with_default=network.with_default, show_progress=shown
    )
    savings, decisions = sizes.savings(), float(np.mean([row["decisions"] for row in sizes.modules]))
    return SizeEvaluation(
        len(savings), float(savings.mean()), _interval(savings), decisions, sizes.totals(), **vars(sizes)
    )


def _in_words(result: Evaluation) -> str:
    fields = result._as_dict()
    return str(Sizes(fields["level"], fields["modules"], fields["projects"], fields["failed"]))


def _interval(returns: NDArray[np.float64]) -> tuple[float, float] | None:
    return mean_interval(returns) if returns.any() else (0.0, 0.0)
