"""A rollout task as the objective of evolution strategies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from playout.algorithms.base import next_rows
from playout.algorithms.es import Evolution
from playout.core.batch import count_rows, take
from playout.core.choose import Greedy
from playout.core.context import generator, limited_threads
from playout.core.population import play_population
from playout.core.rollout import rollout
from playout.core.types import Episodes, Policy
from playout.core.vectors import get_vector
from playout.errors import InputError
from playout.parallel.pool import Pool
from playout.trainer.es_config import ESConfig
from playout.trainer.play import Stage

_MOST_WEIGHTS = 1_000_000

_Buffers = dict[str, NDArray[np.generic]]
"""What a policy has noted of its inputs. Arrays, as torch would send tensors through shared memory."""


class _Members(NamedTuple):
    vectors: NDArray[np.float32]
    seed: int
    buffers: _Buffers


_Outcome = tuple[NDArray[np.float64], _Buffers]


def evolution(
    config: ESConfig, stage: Stage, keep: Callable[[Pool[_Members, _Outcome]], object]
) -> Evolution:
    """The learner for the training problems of `stage`. `keep` is handed its pool, to close in the end."""
    module = cast(nn.Module, stage.setup._policy)
    if (size := len(get_vector(module))) > _MOST_WEIGHTS:
        raise InputError(
            f"es suits a policy of up to {_MOST_WEIGHTS:,} trainable weights, and this one has {size:,}; "
            "freeze some, or try ppo or rloo"
        )
    keep(pool := Pool(_Trial(stage, config.batch_size), **config._where()))

    def objective(vectors: Tensor, seeds: list[int]) -> Tensor:
        buffers = _buffers(module)
        batches = vectors.split(config.population_batch or len(vectors))
        returns, noted = zip(
            *pool.map((_Members(x.numpy(), seeds[0], buffers) for x in batches), seed=0), strict=True
        )
        _load(module, noted[0])
        return torch.from_numpy(np.concatenate(returns))

    return Evolution(module, objective, config._strategy())


@dataclass(frozen=True)
class _Trial:
    """Members act greedily, as they would be judged, so their weights are all the exploration there is."""

    stage: Stage
    batch_size: int

    def __call__(self, members: _Members, shard_seed: int) -> _Outcome:
        setup, module = self.stage.setup, cast(nn.Module, self.stage.setup._policy)
        problems = take(setup.train, next_rows(count_rows(setup.train), self.batch_size, members.seed, 0))
        _load(module, members.buffers)
        with limited_threads(self.stage.threads):
            play = partial(self._play, members.seed)
            episodes = play_population(play, setup._policy, torch.tensor(members.vectors), problems)
            if observe := getattr(module, "observe", None):
                observe(episodes)
        return episodes.returns.double().view(-1, self.batch_size).mean(1).cpu().numpy(), _buffers(module)

    def _play(self, seed: int, policy: Policy, problems: object) -> Episodes:
        setup, rng = self.stage.setup, generator(self.stage.device, seed, "luck")
        return rollout(setup.task, policy, problems, rng=rng, choose=Greedy(), reward=setup.reward)


def _buffers(module: nn.Module) -> _Buffers:
    adapts = hasattr(module, "observe")
    return {name: buffer.cpu().numpy().copy() for name, buffer in module.named_buffers() if adapts}


def _load(module: nn.Module, buffers: _Buffers) -> None:
    for name, values in buffers.items():
        module.get_buffer(name).copy_(torch.tensor(values))
