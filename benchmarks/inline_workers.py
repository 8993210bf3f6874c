"""The compiles of one update of evolution strategies, on one worker and on two.

One worker is also timed on a single core, since waking an idle core for each question is slow.
"""

import copy
import os
from functools import partial

import torch
from _inline import TRAINING, corpus
from _timing import median_seconds, print_table

from playout.algorithms.es import ES, Population
from playout.domains.inline.environment import InliningEnv
from playout.domains.inline.modules import Corpus
from playout.domains.inline.policy import DESIGNS, InlinePolicy, SizeObjective
from playout.domains.inline.units import CompilePool

CORES = os.sched_getaffinity(0)


def evaluate(
    objective: SizeObjective, population: Population, cores: set[int], results: list[torch.Tensor]
) -> None:
    objective.env.cache.clear()
    os.sched_setaffinity(0, cores)
    results.append(objective(population.vectors, population.seeds))
    os.sched_setaffinity(0, CORES)


if __name__ == "__main__":
    torch.set_num_threads(1)
    leveldb = Corpus.open(corpus("leveldb", TRAINING["leveldb"]))
    modules = [module for module in leveldb.modules if module.decisions]
    policy, contenders, results = InlinePolicy(DESIGNS["compact"]), {}, []
    population = ES(policy, share_seed=False, relative_noise=True).ask(seed=0)
    with CompilePool(leveldb, 300, 2, None) as two:
        env = InliningEnv(two, modules, policy.network(), code_weight=1.0, seed=0)
        policy.calibrate(env.heuristic.values)
        alone = copy.copy(env)
        alone.compiler = CompilePool(leveldb, 300, 1, None)
        ways = {"1": (alone, CORES), "1, on one core": (alone, {min(CORES)}), "2": (env, CORES)}
        for name, (each, cores) in ways.items():
            contenders[name] = partial(evaluate, SizeObjective(policy, each, 1), population, cores, results)
        seconds = median_seconds(contenders, repeats=3)
    assert all(torch.equal(each, results[0]) for each in results)
    rows = [[name, f"{took:.2f}", f"{took / seconds['2']:.2f}×"] for name, took in seconds.items()]
    header = ["Workers", "Seconds", "Speed-up of two"]
    print_table(f"{len(population.seeds)} compiles of leveldb (target 1.7×)", header, rows)
