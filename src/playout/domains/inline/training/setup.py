"""An inline run: its corpus, its phases and how it is judged."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from playout.algorithms.base import Learner
from playout.algorithms.es import Evolution
from playout.core.intervals import mean_interval
from playout.domains.inline.compiling import Compiler
from playout.domains.inline.config import InlineConfig
from playout.domains.inline.modules import MANIFEST, Corpus, Module, digest
from playout.domains.inline.network import EXPORT
from playout.domains.inline.sizes import Sizes, measure
from playout.domains.inline.training import findings
from playout.domains.inline.training.learners import MODULES_PER_UPDATE, Imitation, Savings, Search
from playout.domains.inline.training.policy import DESIGNS, InlinePolicy
from playout.domains.inline.training.practice import Practice
from playout.errors import InputError
from playout.io.files import atomic
from playout.io.terminal import counted, logger
from playout.trainer.config import EvalConfig
from playout.trainer.es_config import ES_DEFAULTS
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Picture, Split, Verdict
from playout.trainer.job import Job, Phase

log = logger(__name__)

_CLONE_STEPS = 20
_PASSES, _MOST_SEARCH_STEPS = 4, 100
_ES = {"steps": 20, "sigma": 0.05, "learning_rate": 0.001}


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
    return config._with_defaults(
        **ES_DEFAULTS | _ES, hidden=design.hidden, quantiles=design.quantiles, search_steps=search_steps
    )


def build(config: InlineConfig, data: Path) -> "InlineJob":
    return InlineJob(config, Corpus.open(data))


def _active(corpus: Corpus, *splits: str) -> list[Module]:
    return [module for module in corpus.modules if module.split in splits and module.decisions]


class InlineJob(Job[InlineConfig]):
    def __init__(self, config: InlineConfig, corpus: Corpus) -> None:
        assert config.hidden is not None, "the config is resolved"
        assert config.quantiles is not None
        design = DESIGNS[config.network]._replace(hidden=config.hidden, quantiles=config.quantiles)
        self.policy, self._corpus = InlinePolicy(design), corpus
        phases = {}
        if not design.prior:
            phases["cloning"] = Phase(self.policy, self._cloning, _phase(config, _CLONE_STEPS))
        if config.search_steps:
            phases["search"] = Phase(self.policy, self._search, _phase(config, config.search_steps), self.dev)
        super().__init__(config, self.policy, phases)

    @property
    def corpus(self) -> Corpus:
        return replace(self._corpus, path=self.folder.data)

    def inputs(self) -> dict[str, str]:
        described = [[each.project, each.digest, each.split, each.flags] for each in self._corpus.modules]
        return {"modules": digest(json.dumps(described).encode())}

    def check(self) -> None:
        self.config._strategy()
        if not _active(self._corpus, "dev"):
            log.warning(
                "the corpus has no dev modules, so the policy is selected on those that it learns from"
            )

    @cached_property
    def practice(self) -> Practice:
        """Made when the first learner is. It also gives the policy its quantiles."""
        config, modules = self.config, _active(self._corpus, "train", "dev")
        compiler = self.resources.enter_context(Compiler(self.corpus, config.timeout, **config._where()))
        log.info("compiling %s with clang's own decisions", counted(len(modules), "module"))
        practice = Practice(compiler, modules, self.policy.network(), config.code_weight, config.seed)
        if not self.policy.quantiles.any():
            self.policy.calibrate(practice.heuristic.values)
        return practice

    def _cloning(self) -> Learner:
        return Imitation(self.policy, self.practice.heuristic, _CLONE_STEPS, self.config.seed)

    def _search(self) -> Learner:
        return Search(self.policy, self.practice, self.config.search_steps or 0, self.config.seed)

    def learner(self) -> Learner:
        objective = Savings(self.policy, self.practice, self.config.batch_size)
        return Evolution(self.policy, objective, self.config._strategy(share_seed=False, relative_noise=True))

    def dev(self) -> Evaluation:
        """The mean return is the share saved of the dev modules' whole cost. A failure saves nothing."""
        practice, network = self.practice, self.policy.network()
        defaults = [practice.defaults[module] for module in practice.dev]
        found = practice.outcomes([(module, network) for module in practice.dev])
        outcomes = [outcome or default for outcome, default in zip(found, defaults, strict=True)]
        before, after = (
            np.array([[each.cost, *each.size] for each in side]) for side in (defaults, outcomes)
        )
        saved = (before - after) / before.mean(0).clip(min=1)
        returns, decisions = saved[:, 0], float(np.mean([each.decisions for each in outcomes]))
        metrics = {"text_change": -float(saved[:, 1].mean()), "code_change": -float(saved[:, 2].mean())}
        return Evaluation(len(returns), float(returns.mean()), _interval(returns), decisions, metrics)

    def export(self) -> None:
        with atomic(self.folder.path / EXPORT) as scratch:
            scratch.write_bytes(self.policy.network().to_bytes())

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        for key in sorted(vars(config).keys() - {"problems", "workers", "scheduler", "seed", "greedy"}):
            if getattr(config, key) != getattr(EvalConfig(), key):
                raise InputError(f"{key} means nothing to an inline run, which compiles each module once")
        corpus = self.corpus if config.problems is None else Corpus.open(config.problems)
        modules = list(corpus.modules) if config.problems else self._held_out()
        # The measurement that ends training has training's workers.
        where = (self.config if "practice" in vars(self) and config == EvalConfig() else config)._where()
        network = self.policy.network()
        with Compiler(corpus, self.config.timeout, **where) as compiler:
            sizes = measure(
                compiler,
                modules,
                lambda _: network,
                with_default=network.with_default,
                show_progress=show_progress,
            )
        savings, decisions = sizes.savings(), float(np.mean([row["decisions"] for row in sizes.modules]))
        return SizeEvaluation(
            len(savings), float(savings.mean()), _interval(savings), decisions, sizes.totals(), **vars(sizes)
        )

    def _held_out(self) -> list[Module]:
        for split in ("test", "dev"):
            if _active(self._corpus, split):
                if split == "dev":
                    log.warning(
                        "the corpus has no test modules, so these are the dev modules, which chose the policy"
                    )
                return [module for module in self._corpus.modules if module.split == split]
        log.warning("the corpus holds nothing out, so these are the modules that the policy learned from")
        return list(self._corpus.modules)

    def split(self) -> Split:
        if _active(self._corpus, "test"):
            return "held out"
        return "dev" if _active(self._corpus, "dev") else "train"

    def verdict(self, result: Evaluation) -> Verdict:
        return findings.verdict(result)

    def pictures(self, result: Evaluation) -> list[Picture]:
        return findings.pictures(result)

    def describe(self, result: Evaluation) -> str:
        fields = result._as_dict()
        return str(Sizes(fields["level"], fields["modules"], fields["projects"], fields["failed"]))


def _phase(config: InlineConfig, steps: int) -> InlineConfig:
    """It is judged four times, however long it is."""
    return replace(config, steps=steps, stop_at=None, eval_every=ceil(steps / 4))


def _interval(returns: NDArray[np.float64]) -> tuple[float, float] | None:
    return mean_interval(returns) if returns.any() else (0.0, 0.0)
