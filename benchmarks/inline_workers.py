"""The compiles of one update of evolution strategies, on one worker and on two."""

from contextlib import ExitStack
from functools import partial

import torch
from _inline import TRAINING, corpus
from _timing import median_seconds, print_table

from playout.core.vectors import get_vector
from playout.domains.inline.compiling import Compiler
from playout.domains.inline.modules import Corpus
from playout.domains.inline.training.learners import Savings
from playout.domains.inline.training.policy import DESIGNS, InlinePolicy
from playout.domains.inline.training.practice import Practice
from playout.learn.es import ESSettings, Population, Strategy


def evaluate(objective: Savings, population: Population, results: list[torch.Tensor]) -> None:
    objective.practice.cache.clear()
    results.append(objective(population.vectors, population.seeds))


if __name__ == "__main__":
    leveldb = Corpus.open(corpus("leveldb", TRAINING["leveldb"]))
    modules = [module for module in leveldb.modules if module.decisions]
    policy, contenders, results = InlinePolicy(DESIGNS["compact"]), {}, []
    settings = ESSettings(share_seed=False, relative_noise=True)
    population = Strategy(get_vector(policy), settings).ask(seed=0)
    with ExitStack() as stack:
        for workers in (1, 2):
            compiler = stack.enter_context(Compiler(leveldb, 300, workers, None))
            practice = Practice(compiler, modules, policy.network(), code_weight=1.0, seed=0)
            policy.calibrate(practice.heuristic.values)
            contenders[workers] = partial(evaluate, Savings(policy, practice, 1), population, results)
        seconds = median_seconds(contenders, repeats=5)
    assert all(torch.equal(each, results[0]) for each in results)
    rows = [[workers, f"{took:.2f}", f"{seconds[1] / took:.2f}×"] for workers, took in seconds.items()]
    print_table(
        f"{len(population.seeds)} compiles of leveldb (target 1.7×)", ["Workers", "Seconds", "Speed-up"], rows
    )
