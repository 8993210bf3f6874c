"""A rollout task as the objective of evolution strategies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from playout.algorithms.es import ES, Perturbations
from playout.core.backend import Backend, limited_threads
from playout.core.batch import count_rows, take
from playout.core.choose import Greedy
from playout.core.collectors import next_rows
from playout.core.population import play_population
from playout.core.rollout import rollout
from playout.core.types import Episodes, Policy, Setup
from playout.errors import InputError
from playout.parallel.pool import Pool

_MOST_WEIGHTS = 1_000_000

_Buffers = dict[str, NDArray[np.generic]]
"""What a policy has noted of its inputs. Arrays, as torch would send tensors through shared memory."""


class _Members(NamedTuple):
    vectors: NDArray[np.float32]
    seed: int
    buffers: _Buffers


_Outcome = tuple[NDArray[np.float64], _Buffers]


def evolution(
    strategy: ES, config: Any, backend: Backend, setup: Setup, reopen: Callable[[], Setup]
) -> tuple[Perturbations, ES]:
    """Have `strategy` climb the mean return on the training problems. A worker calls `reopen` for its own."""
    module = strategy.module
    if (size := len(strategy.center)) > _MOST_WEIGHTS:
        raise InputError(
            f"es suits a policy of up to {_MOST_WEIGHTS:,} trainable weights, and this one has {size:,}; "
            "freeze some, or try ppo or rloo"
        )
    work = _Trial(setup, reopen, backend, config.batch_size)
    pool = Pool(work, workers=config.workers, scheduler=config.scheduler, ranks=backend.ranks)

    def objective(vectors: Tensor, seeds: list[int]) -> Tensor:
        buffers = _buffers(module)
        batches = vectors.split(config.population_batch or len(vectors))
        returns, noted = zip(
            *pool.map((_Members(x.numpy(), seeds[0], buffers) for x in batches), seed=0), strict=True
        )
        _load(module, noted[0])
        return torch.from_numpy(np.concatenate(returns))

    return Perturbations(strategy, objective, pool), strategy


@dataclass(frozen=True)
class _Trial:
    """Members act greedily, as they would be judged, so their weights are all the exploration there is."""

    setup: Setup
    reopen: Callable[[], Setup]
    backend: Backend
    batch_size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_trial, (self.reopen, self.backend, self.batch_size)

    def __call__(self, members: _Members, shard_seed: int) -> _Outcome:
        setup, module = self.setup, cast(nn.Module, self.setup._policy)
        problems = take(setup.train, next_rows(count_rows(setup.train), self.batch_size, members.seed, 0))
        _load(module, members.buffers)
        with limited_threads(self.backend.threads):
            play = partial(self._play, members.seed)
            episodes = play_population(play, setup._policy, torch.tensor(members.vectors), problems)
            if observe := getattr(module, "observe", None):
                observe(episodes)
        return episodes.returns.double().view(-1, self.batch_size).mean(1).cpu().numpy(), _buffers(module)

    def _play(self, seed: int, policy: Policy, problems: object) -> Episodes:
        setup, rng = self.setup, self.backend.rng(seed, "luck")
        return rollout(setup.task, policy, problems, rng=rng, choose=Greedy(), reward=setup.reward)


def _own_trial(reopen: Callable[[], Setup], backend: Backend, batch_size: int) -> _Trial:
    return _Trial(reopen(), reopen, backend, batch_size)


def _buffers(module: nn.Module) -> _Buffers:
    adapts = hasattr(module, "observe")
    return {name: buffer.cpu().numpy().copy() for name, buffer in module.named_buffers() if adapts}


def _load(module: nn.Module, buffers: _Buffers) -> None:
    for name, values in buffers.items():
        module.get_buffer(name).copy_(torch.tensor(values))
