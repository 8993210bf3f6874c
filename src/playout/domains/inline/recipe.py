"""`playout inline train`: clone clang if the network needs it, imitate a search, and then evolve."""

import json
from dataclasses import replace
from functools import cache, partial
from math import ceil
from pathlib import Path

from playout.algorithms.es import ES, Perturbations
from playout.domains.inline.config import InlineConfig
from playout.domains.inline.environment import InliningEnv
from playout.domains.inline.evaluation import (
    describe,
    dev_savings,
    held_out,
    measure_savings,
    pictures,
    verdict,
)
from playout.domains.inline.modules import MANIFEST, Corpus, Module, digest
from playout.domains.inline.network import EXPORT
from playout.domains.inline.policy import (
    DESIGNS,
    MODULES_PER_UPDATE,
    AggregatedExamples,
    FixedExamples,
    Imitation,
    InlinePolicy,
    SizeObjective,
)
from playout.domains.inline.units import CompilePool
from playout.errors import InputError
from playout.io.files import atomic
from playout.io.terminal import counted, logger
from playout.trainer.config import EvalConfig, RunConfig
from playout.trainer.defaults import resolved
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace, configured
from playout.trainer.results import Evaluation, Split

log = logger(__name__)

_CLONE_STEPS = 20
_PASSES, _MOST_SEARCH_STEPS = 4, 100


def prepare(config: InlineConfig, data: Path) -> InlineConfig:
    """The run keeps the corpus, so that it can be moved, resumed and measured by itself."""
    if not (data / MANIFEST).exists():
        corpus = Corpus.open(config.corpus)
        corpus.clang()
        corpus.copy_bitcode(data)
        replace(corpus, path=data, program=None).save()
    count = len(_active(Corpus.open(data), "train"))
    if not count:
        raise InputError(f"{config.corpus} has no training module with a call that could be inlined")
    search_steps = min(ceil(_PASSES * count / MODULES_PER_UPDATE), _MOST_SEARCH_STEPS)
    return resolved(config, search_steps=search_steps)


def recipe(config: InlineConfig, workspace: Workspace) -> Recipe:
    assert config.hidden is not None, "the config is resolved"
    assert config.quantiles is not None
    design = DESIGNS[config.network]._replace(hidden=config.hidden, quantiles=config.quantiles)
    policy, stored = InlinePolicy(design), Corpus.open(workspace.folder.data)
    split: Split = "held out" if _active(stored, "test") else "dev" if _active(stored, "dev") else "train"

    def compiler(where: InlineConfig | EvalConfig, corpus: Corpus | None = None) -> CompilePool:
        corpus = corpus or replace(stored, path=workspace.folder.data)
        return CompilePool(corpus, config.timeout, where.workers, where.scheduler, workspace.backend.ranks)

    @cache
    def env() -> InliningEnv:
        """Made when the first stage starts. It also gives the policy its quantiles."""
        modules = _active(stored, "train", "dev")
        log.info("compiling %s with clang's own decisions", counted(len(modules), "module"))
        with compiler(config) as clang:
            made = InliningEnv(clang, modules, policy.network(), config.code_weight, config.seed)
        if not policy.quantiles.any():
            policy.calibrate(made.heuristic.values)
        return made

    def clone() -> Learner:
        data = FixedExamples(policy, env().heuristic, config.seed)
        return data, Imitation(data, _CLONE_STEPS, workspace.backend)

    def search(steps: int) -> Learner:
        data = AggregatedExamples(policy, env(), config.seed)
        return data, Imitation(data, steps, workspace.backend)

    def evolve() -> Learner:
        savings = SizeObjective(policy, env(), config.batch_size)
        strategy = configured(ES, config, policy, share_seed=False, relative_noise=True)
        return Perturbations(strategy, savings, env().compiler.pool), strategy

    def validate() -> Evaluation:
        return dev_savings(env(), policy.network())

    stages = [] if design.prior else [Stage("cloning", policy, _schedule(config, _CLONE_STEPS), clone)]
    if steps := config.search_steps:
        stages.append(Stage("search", policy, _schedule(config, steps), partial(search, steps), validate))
    stages.append(Stage("training", policy, config, evolve, validate))

    def check() -> None:
        if not _active(stored, "dev"):
            log.warning("the corpus has no validation modules, so the training modules select the policy")

    def evaluate(request: EvalConfig) -> Evaluation:
        for key in sorted(vars(request).keys() - {"problems", "workers", "scheduler", "seed", "greedy"}):
            if getattr(request, key) != getattr(EvalConfig(), key):
                raise InputError(f"{key} means nothing to an inline run, which compiles each module once")
        other = Corpus.open(request.problems) if request.problems else None
        # The measurement that ends training has training's workers.
        ends_training = env.cache_info().currsize and request == EvalConfig()
        with compiler(config if ends_training else request, other) as clang:
            modules = list(other.modules) if other else held_out(stored, split)
            return measure_savings(clang, modules, policy.network(), workspace.show_progress)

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
        describe=describe,
        split=lambda: split,
        verdict=verdict,
        pictures=pictures,
    )


def _active(corpus: Corpus, *splits: str) -> list[Module]:
    return [module for module in corpus.modules if module.split in splits and module.decisions]


def _schedule(config: InlineConfig, steps: int) -> RunConfig:
    """An early stage is validated four times, however long it is."""
    return replace(config, steps=steps, stop_at=None, eval_every=ceil(steps / 4))
