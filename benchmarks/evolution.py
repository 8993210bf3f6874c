"""Evolution strategies beside CMA-ES (the `cma` package), on one objective with as many evaluations."""

import itertools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cma
import gymnasium
import numpy as np
import torch
from _timing import print_table

from playout import Greedy, get_vector, rollout
from playout.algorithms.es import ES
from playout.core.backend import seeded_globals
from playout.core.population import play_population
from playout.domains.gym.recipe import GymTask, spaces_of
from playout.nn.mlp import MLPPolicy

SEEDS, POPULATION, DIMENSIONS = range(3), 32, 1000


def ours(objective, start, generations, seed):
    """The defaults of `--learner es`."""
    strategy = ES(torch.nn.ParameterList([start.clone()]), directions=POPULATION // 2)
    for generation in range(generations):
        population = strategy.ask(seed * generations + generation)
        strategy.update(
            (population, objective(population.vectors, generation)), generation, torch.Generator()
        )
    return strategy.center.detach()


def theirs(objective, start, generations, seed, diagonal=False):
    """It starts with the same noise, and adapts it."""
    options = {"popsize": POPULATION, "seed": seed + 1, "verbose": -9, "CMA_diagonal": diagonal}
    search = cma.CMAEvolutionStrategy(start.double().numpy(), ES.sigma, options)
    for generation in range(generations):
        points = search.ask()
        search.tell(points, (-objective(torch.tensor(np.array(points)).float(), generation)).tolist())
    return torch.tensor(search.mean).float()


def cartpole(seed):
    """An evaluation is the mean of 2 episodes, and the result that of 100 others."""
    make = partial(gymnasium.make, "CartPole-v1", disable_env_checker=True)
    task = GymTask(make, 500, spaces_of(make()))
    with seeded_globals(seed):
        policy = MLPPolicy(4, 2, 8)
    policy.critic.requires_grad_(False)

    def returns(vectors, problems):
        play = partial(rollout, task, rng=torch.Generator(), choose=Greedy())
        return play_population(play, policy, vectors, problems).returns.view(len(vectors), -1).mean(1)

    def objective(vectors, generation):
        return returns(vectors, 1000 * (seed + 1) + 2 * generation + torch.arange(2))

    return objective, get_vector(policy), 20, lambda found: returns(found[None], torch.arange(100)).item()


def function(loss, seed):
    start = torch.randn(DIMENSIONS, generator=torch.Generator().manual_seed(seed))
    return (
        (lambda vectors, _: -loss(vectors.double())),
        start,
        320,
        lambda found: loss(found[None].double()).item(),
    )


def sphere(x):
    return x.square().sum(1)


def rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


PROBLEMS = {
    "CartPole, return": cartpole,
    "Sphere, loss": partial(function, sphere),
    "Rosenbrock, loss": partial(function, rosenbrock),
}
METHODS = {"Playout": ours, "cma": theirs, "cma, diagonal": partial(theirs, diagonal=True)}


def row(problem, method):
    firsts, results, seconds = [], [], []
    for seed in SEEDS:
        objective, start, generations, judge = PROBLEMS[problem](seed)
        began = time.perf_counter()
        found = METHODS[method](objective, start, generations, seed)
        seconds.append(time.perf_counter() - began)
        firsts.append(judge(start))
        results.append(f"{judge(found):,.1f}")
    size = f"{generations * POPULATION:,}"
    return (
        problem,
        len(start),
        size,
        f"{statistics.mean(firsts):,.0f}",
        method,
        "; ".join(results),
        f"{statistics.mean(seconds):.2f}",
    )


def on_one_thread(pair):
    torch.set_num_threads(1)
    return row(*pair)


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        print_table(
            "One core each, seeds 0 to 2",
            ["Problem", "Dimensions", "Evaluations", "At the start", "Method", "At the end", "Mean seconds"],
            pool.map(on_one_thread, itertools.product(PROBLEMS, METHODS)),
        )
