"""Playing a fixed policy on many problems, a shard at a time: to show, tabulate or evaluate the episodes."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import polars as pl
import torch

from playout.core.batch import count_rows, take
from playout.core.choose import Choose, Greedy, Sample
from playout.core.context import limited_threads
from playout.core.episodes import best_attempts
from playout.core.rollout import rollout
from playout.core.types import Episodes
from playout.errors import InputError
from playout.io.terminal import Advance, counted, progress
from playout.parallel.ranks import ranks
from playout.parallel.shards import map_shards, write_shards
from playout.trainer.config import PlayConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation, Figures, summarize, together
from playout.trainer.setup import Setup

Result = TypeVar("Result")


@dataclass(frozen=True)
class Stage:
    """A setup whose policy is ready to play its `test` problems."""

    setup: Setup
    device: torch.device
    threads: int = 0
    rewarded: bool = True
    """Whether the rewards mean anything."""
    rebuild: Callable[[], "Stage"] | None = None
    """A picklable way for a worker process to get its own copy, since a task or a model may not pickle."""
    identity: Callable[[], dict[str, Any]] = field(default=dict)
    """What tells this policy and these problems from others, for resuming."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.rebuild, ()


class Shard(NamedTuple):
    first: int
    """How many turns problems have had before this shard. Turn n falls to problem n mod P."""
    episodes: int


class Played(NamedTuple):
    stage: Stage
    episodes: Episodes
    problem: torch.Tensor
    """[B], each episode's index among all the problems."""


class Player:
    """Plays the episodes that a `PlayConfig` asks for. If it names no way to choose, `default` applies."""

    def __init__(
        self, stage: Stage, config: PlayConfig, default: Choose, *, show_progress: bool = False
    ) -> None:
        if config.greedy and config.temperature is not None:
            raise InputError("greedy and temperature contradict each other; give one of them")
        self.stage, self.config, self.show_progress = stage, config, show_progress
        self.choose = default if config.temperature is None else Sample(config.temperature)
        if config.greedy:
            self.choose = Greedy()
        self.best_of = config.best_of if isinstance(config, RunPlayConfig) else 1
        one_pass = count_rows(stage.setup.test) * config.samples_per_problem
        self.total = one_pass if config.nsamples is None else config.nsamples
        self.per_shard = config.batch_size * config.samples_per_problem

    def drawings(self) -> Iterator[str]:
        """Each episode as text. With `nsamples` 0 there is no end to them."""
        return itertools.chain.from_iterable(self._map(_draw))

    def table(self) -> pl.DataFrame:
        return pl.concat(self._gather(_tabulate), how="vertical_relaxed")

    def evaluate(self) -> Evaluation:
        return summarize(self._gather(_measure))

    def figures(self) -> Figures:
        return together(self._gather(_measure))

    def write(self, out: Path) -> None:
        """Write `table()` without holding it in memory. If this is cut short, calling it again goes on."""
        config = self.config
        job = self.stage.identity() | {"way of choosing": repr(self.choose), "nsamples": self.total}
        job |= {"batch_size": config.batch_size, "samples_per_problem": config.samples_per_problem}
        job |= {"best_of": self.best_of} if self.best_of > 1 else {}
        with self._progress() as advance:
            write_shards(
                self._work(_tabulate),
                self._shards(),
                out,
                job=job,
                seed=config.seed,
                on_done=lambda count: advance(min(count * self.per_shard, self.total), ""),
                **config._where(),
            )

    def _shards(self) -> Iterator[Shard]:
        for index in itertools.count():
            left = self.total - index * self.per_shard if self.total else self.per_shard
            if left <= 0:
                return
            yield Shard(index * self.config.batch_size, min(left, self.per_shard))

    def _work(self, view: Callable[[Played], Result]) -> "_Work[Result]":
        threads = self.stage.threads or max(torch.get_num_threads() // self.config.workers, 1)
        return _Work(self.stage, self.choose, self.config.samples_per_problem, self.best_of, threads, view)

    def _map(self, view: Callable[[Played], Result]) -> Iterator[Result]:
        return map_shards(self._work(view), self._shards(), seed=self.config.seed, **self.config._where())

    def _gather(self, view: Callable[[Played], Result]) -> list[Result]:
        results = []
        with self._progress() as advance:
            for result in self._map(view):
                results.append(result)
                advance(min(len(results) * self.per_shard, self.total), "")
        return results

    def _progress(self) -> AbstractContextManager[Advance]:
        if not self.total:
            raise InputError(
                "nsamples 0 means no end, which suits only samples that are printed; give a count"
            )
        return progress(
            "episodes", self.total, shown=self.show_progress and ranks().leads and self.total > self.per_shard
        )


@dataclass(frozen=True)
class _Work(Generic[Result]):
    stage: Stage
    choose: Choose
    samples: int
    best_of: int
    threads: int
    view: Callable[[Played], Result]

    def __call__(self, shard: Shard, seed: int) -> Result:
        setup, device = self.stage.setup, self.stage.device
        turn = torch.arange(shard.episodes, device=device) // self.samples
        counts = turn.bincount()  # the last problem may get fewer than its share
        rows = (shard.first + torch.arange(len(counts), device=device)) % count_rows(setup.test)
        with limited_threads(self.threads):
            episodes = rollout(
                setup.task,
                setup._policy,
                take(setup.test, rows),
                rng=torch.Generator(device).manual_seed(seed),
                choose=self.choose,
                samples=self.best_of if self.samples == 1 else counts * self.best_of,
                reward=setup.reward,
            )
            if self.best_of > 1:
                episodes = best_attempts(episodes, self.best_of)
            return self.view(Played(self.stage, episodes, rows[turn]))


def _tabulate(played: Played) -> pl.DataFrame:
    stage, episodes, problem = played
    lengths = pl.lit(pl.Series(episodes.lengths.cpu().numpy()))

    def ragged(steps: torch.Tensor) -> pl.Series:
        rows = pl.Series(steps.cpu().numpy()).arr.to_list().list.head(lengths)
        return rows.cast(pl.List(pl.Float64)) if steps.is_floating_point() else rows

    columns: dict[str, Any] = {"problem": problem.cpu().numpy()}
    columns |= {"actions": ragged(episodes.actions), "logprobs": ragged(episodes.logprobs)}
    if stage.rewarded:
        columns |= {"rewards": ragged(episodes.rewards), "reward": _returns(episodes)}
    if stage.setup.columns:
        columns |= stage.setup.columns(episodes)
    return pl.DataFrame(columns)


def _measure(played: Played) -> Figures:
    stage, episodes, problem = played
    own = stage.setup.metrics(episodes) if stage.setup.metrics else {}
    figures = {name: x.double().cpu().numpy() for name, x in {**own, "length": episodes.lengths}.items()}
    return figures | {"return": _returns(episodes), "problem": problem.cpu().numpy()}


def _returns(episodes: Episodes) -> Any:
    return episodes.rewards.cpu().double().sum(1).numpy()


def _draw(played: Played) -> list[str]:
    stage, episodes, problem = played
    if stage.setup.show:
        return [stage.setup.show(episodes, row) for row in range(len(episodes))]
    drawings = []
    for index, actions, length, total in zip(
        *(x.tolist() for x in (problem, episodes.actions, episodes.lengths, episodes.returns)), strict=True
    ):
        taken = " ".join(map(str, actions[: min(length, 20)])) + " ..." * (length > 20)
        drawings.append(f"problem {index}: return {total:g} in {counted(length, 'step')}: {taken}")
    return drawings
