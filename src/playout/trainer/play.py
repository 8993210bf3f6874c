"""Playing a fixed policy on many problems, a shard at a time: to show, tabulate or evaluate the episodes."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import polars as pl
import torch

from playout.core.backend import Backend, limited_threads
from playout.core.batch import count_rows, take
from playout.core.choose import Choose, Greedy, Sample
from playout.core.collectors import Rollout, Sampler
from playout.core.episodes import best_attempts
from playout.core.intervals import student_interval
from playout.core.rollout import rollout
from playout.core.types import Episodes, Setup
from playout.errors import InputError
from playout.io.terminal import Advance, counted, progress
from playout.parallel.pool import Pool
from playout.parallel.ranks import derive_seed
from playout.parallel.shards import write_shards
from playout.trainer.config import PlayConfig
from playout.trainer.results import Evaluation, Figures, summarize, together

_PRECISION = 0.05

Result = TypeVar("Result")
View = Callable[["Player", Episodes, torch.Tensor], Result]
"""What to make of some episodes, given each one's index among all the problems."""


class Shard(NamedTuple):
    first: int
    """How many turns problems have had before this shard. Turn n falls to problem n mod P."""
    episodes: int


@dataclass
class Player:
    """Plays the episodes that `config` asks for, of the `test` problems of `setup`."""

    setup: Setup
    config: PlayConfig
    backend: Backend
    choose: Choose = Greedy()
    """Unless `config` names another way."""
    _: KW_ONLY
    sampler: Sampler | None = None
    rewarded: bool = True
    """Whether the rewards mean anything."""
    rebuild: Callable[[], "Player"] | None = None
    """A picklable way for a worker process to get its own copy, since a task or a model may not pickle."""
    identity: Callable[[], dict[str, Any]] = dict
    """What tells this policy and these problems from others, for resuming."""
    show_progress: bool = False

    def __post_init__(self) -> None:
        config = self.config
        if config.greedy and config.temperature is not None:
            raise InputError("greedy and temperature contradict each other; give one of them")
        if config.greedy or config.temperature is not None:
            self.choose = Greedy() if config.temperature is None else Sample(config.temperature)
        self.best_of: int = getattr(config, "best_of", 1)
        one_pass = count_rows(self.setup.test) * config.samples_per_problem
        self.total = one_pass if config.nsamples is None else config.nsamples
        self.per_shard = config.batch_size * config.samples_per_problem

    def __reduce__(self) -> tuple[Any, ...]:
        return self.rebuild, ()

    def drawings(self) -> Iterator[str]:
        """Each episode as text. With `nsamples` 0 there is no end to them."""
        return itertools.chain.from_iterable(self._map(_draw))

    def table(self) -> pl.DataFrame:
        return pl.concat(self._gather(_tabulate), how="vertical_relaxed")

    def evaluate(self) -> Evaluation:
        return summarize(self._gather(_measure))

    def validate(self, most: Callable[[Figures], int]) -> Evaluation:
        """`evaluate`, with more episodes if it takes them to bring the standard error to 5% of the mean.

        `most` says how many are affordable, given the first. The interval, for `stop_at`, is Student's.
        """
        found = self.figures()
        returns, problems = found["return"], count_rows(self.setup.test)
        wanted = returns.var() / max((_PRECISION * returns.mean()) ** 2, 1e-30)
        if wanted > len(returns) and (count := int(min(wanted, most(found)))) > len(returns):
            count -= count % problems if count > problems else 0  # so that each problem counts alike
            kept = [found] if len(returns) % problems == 0 else []  # whole passes need not be played again
            seed = derive_seed(self.config.seed, "more") if kept else self.config.seed
            if more := count - len(returns) * len(kept):
                found = together(
                    [*kept, replace(self, config=replace(self.config, nsamples=more, seed=seed)).figures()]
                )
        return replace(summarize([found]), ci95=student_interval(found["return"], found["problem"]))

    def figures(self) -> Figures:
        return together(self._gather(_measure))

    def write(self, out: Path) -> None:
        """Write `table()` without holding it in memory. If this is cut short, calling it again goes on."""
        config = self.config
        job = self.identity() | {"way of choosing": repr(self.choose), "nsamples": self.total}
        job |= {"batch_size": config.batch_size, "samples_per_problem": config.samples_per_problem}
        job |= {"best_of": self.best_of} if self.best_of > 1 else {}
        with self._progress() as advance:
            write_shards(
                self._pool(_tabulate),
                self._shards(),
                out,
                job=job,
                seed=config.seed,
                on_done=lambda count: advance(min(count * self.per_shard, self.total), ""),
            )

    def _shards(self) -> Iterator[Shard]:
        for index in itertools.count():
            left = self.total - index * self.per_shard if self.total else self.per_shard
            if left <= 0:
                return
            yield Shard(index * self.config.batch_size, min(left, self.per_shard))

    def _pool(self, view: View[Result]) -> Pool[Shard, Result]:
        work, config = partial(self._play, view), self.config
        return Pool(work, workers=config.workers, scheduler=config.scheduler, ranks=self.backend.ranks)

    def _map(self, view: View[Result]) -> Iterator[Result]:
        return self._pool(view).once(self._shards(), seed=self.config.seed)

    def _gather(self, view: View[Result]) -> list[Result]:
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
        shown = self.show_progress and self.backend.ranks.leads and self.total > self.per_shard
        return progress("episodes", self.total, shown=shown)

    @cached_property
    def _rollout(self) -> Rollout:
        return self.sampler() if self.sampler else rollout

    def _play(self, view: View[Result], shard: Shard, seed: int) -> Result:
        setup, device, samples = self.setup, self.backend.device, self.config.samples_per_problem
        turn = torch.arange(shard.episodes, device=device) // samples
        counts = turn.bincount()  # the last problem may get fewer than its share
        rows = (shard.first + torch.arange(len(counts), device=device)) % count_rows(setup.test)
        with limited_threads(self.backend.threads or max(torch.get_num_threads() // self.config.workers, 1)):
            episodes = self._rollout(
                setup.task,
                setup._policy,
                take(setup.test, rows),
                rng=torch.Generator(device).manual_seed(seed),
                choose=self.choose,
                samples=self.best_of if samples == 1 else counts * self.best_of,
                reward=setup.reward,
            )
            if self.best_of > 1:
                episodes = best_attempts(episodes, self.best_of)
            return view(self, episodes, rows[turn])


def _tabulate(player: Player, episodes: Episodes, problem: torch.Tensor) -> pl.DataFrame:
    lengths = pl.lit(pl.Series(episodes.lengths.cpu().numpy()))

    def ragged(steps: torch.Tensor) -> pl.Series:
        rows = pl.Series(steps.cpu().numpy()).arr.to_list().list.head(lengths)
        return rows.cast(pl.List(pl.Float64)) if steps.is_floating_point() else rows

    columns: dict[str, Any] = {"problem": problem.cpu().numpy()}
    columns |= {"actions": ragged(episodes.actions), "logprobs": ragged(episodes.logprobs)}
    if player.rewarded:
        columns |= {"rewards": ragged(episodes.rewards), "reward": _returns(episodes)}
    if player.setup.columns:
        columns |= player.setup.columns(episodes)
    return pl.DataFrame(columns)


def _measure(player: Player, episodes: Episodes, problem: torch.Tensor) -> Figures:
    own = player.setup.metrics(episodes) if player.setup.metrics else {}
    figures = {name: x.double().cpu().numpy() for name, x in {**own, "length": episodes.lengths}.items()}
    return figures | {"return": _returns(episodes), "problem": problem.cpu().numpy()}


def _returns(episodes: Episodes) -> Any:
    return episodes.rewards.cpu().double().sum(1).numpy()


def _draw(player: Player, episodes: Episodes, problem: torch.Tensor) -> list[str]:
    if player.setup.show:
        return [player.setup.show(episodes, row) for row in range(len(episodes))]
    rows = zip(
        *(x.tolist() for x in (problem, episodes.returns, episodes.actions, episodes.lengths)), strict=True
    )
    return [f"problem {n}: {summary(total, actions[:length])}" for n, total, actions, length in rows]


def summary(total: float, actions: list[Any]) -> str:
    taken = " ".join(map(str, actions[:20])) + " ..." * (len(actions) > 20)
    return f"return {total:g} in {counted(len(actions), 'step')}: {taken}"
