"""Two ranks that each hold the whole policy."""

import json
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
import pytest
import torch

from playout.algorithms.grpo import GRPO
from playout.algorithms.mapo import MAPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.algorithms.q import QLearning
from playout.algorithms.supervised import Supervised
from playout.cli.parsing import Options
from playout.core.backend import CPU, Backend, join_ranks
from playout.core.buffers import BufferedRollouts, SuccessBuffers
from playout.core.choose import EpsilonGreedy
from playout.core.collectors import Replay, Rollouts, Rows
from playout.core.vectors import get_vector
from playout.parallel.pool import Pool
from tests import kinds
from tests.forked import at_change
from tests.scale.ranks import launched, run
from tests.toys import ClimbByTwos, Recurrent, Slippery, learn, rollouts

pytestmark = pytest.mark.slow


class Recorded(Rollouts):
    """Keeps what the ranks play together, and gives it again to a process that is alone."""

    def play(self, rows, rng):
        if self.backend.ranks.count > 1:
            BATCHES.append((super().play(rows, rng), rng.get_state()))
            return BATCHES[-1][0]
        episodes, state = BATCHES.pop(0)
        rng.set_state(state)
        return episodes


BATCHES = []


def learner_of(name, backend):
    heights, policy = torch.tensor([2, 3, 4, 5, 6, 6, 6]), Recurrent()
    work = Recorded(task=Slippery(), policy=policy, problems=heights, batch_size=5, backend=backend)
    # A large epsilon, so that the gradient's size counts.
    adam = Optimizer(policy, 0.01, backend=backend, epsilon=0.1, micro_batch=4)
    kl = KLPenalty(Recurrent(seed=1).score, 0.2, target=0.1, horizon=10)
    match name:
        case "ppo":  # some of its minibatches have one episode, which leaves a rank none
            scaled = {"whiten_rewards": True, "scale_rewards": True}
            return work, PPO(optimizer=adam, kl=kl, epochs=2, minibatches=3, **scaled)
        case "rloo" | "grpo":
            return replace(work, samples=3), GRPO(
                optimizer=adam, kl=kl, method=name, group_size=3, entropy=0.1
            )
        case "q":
            return Replay(replace(work, choose=EpsilonGreedy(0.5)), minibatches=2), QLearning(optimizer=adam)
        case "mapo":
            work = replace(work, task=ClimbByTwos(), samples=8)
            return BufferedRollouts(work, SuccessBuffers.of(heights, None)), MAPO(optimizer=adam)

    def loss(rows, step):
        return {"loss": policy.head(policy.begin(heights[rows])).square().mean()}

    return Rows(7, 5, seed=0), Supervised(adam, loss, micro_batch=2)


def trained(name, backend):
    collector, algorithm = learner_of(name, backend)
    metrics = learn(collector, algorithm, 3)
    return get_vector(algorithm.optimizer.module), metrics


def compare_with_one_process():
    backend = Backend(ranks=join_ranks(""))
    for name in ("ppo", "rloo", "grpo", "q", "mapo", "supervised"):
        weights, metrics = trained(name, backend)
        assert all(theirs.equal(weights) for theirs in backend.ranks.gather(weights))
        assert all(len(episodes.lengths.unique()) > 1 for episodes, _ in BATCHES)
        alone, its_metrics = trained(name, CPU)
        assert (weights - get_vector(Recurrent())).abs().max() > 1e-3
        torch.testing.assert_close(weights, alone, rtol=0, atol=1e-6)
        torch.testing.assert_close(metrics, its_metrics, rtol=1e-3, atol=1e-5)
        print(name)
    first, second = rollouts([6, 6], Slippery(), backend=backend).collect(0, torch.Generator()).rewards[:, 0]
    assert first != second, "the ranks drew the same numbers"


def test_an_update_equals_one_process_on_the_joint_batch():
    for ending in run(function=compare_with_one_process):
        assert ending.out.split()[-6:] == ["ppo", "rloo", "grpo", "q", "mapo", "supervised"]


def _forbid_a_follower_to_write():
    if os.environ["RANK"] == "1":
        at_change(1, "kill", "run/")


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_kind_trains_with_one_writer_and_one_voice(kind):
    leader, follower = run(*kinds.command(kind), "--out", "run", "--json", before=_forbid_a_follower_to_write)
    assert json.loads(leader.out)["steps"] == 5
    assert follower.out == follower.err == ""
    assert json.loads(Path("run/run.json").read_text())["ranks"] == 2


def test_the_ranks_stop_when_one_is_killed_and_resume_to_the_same_result():
    train = kinds.command("custom")
    run(*train, "--out", "whole")
    with launched(*train, "--out", "run", before=partial(at_change, 5, "kill", "run/checkpoints")) as both:
        both[0].wait(-signal.SIGKILL)
        assert "lost the other ranks" in both[1].wait(1).err
    run("resume", "run", "--trust-code")
    assert kinds.outcome("run") == kinds.outcome("whole")


def test_the_ranks_divide_the_samples_and_one_gives_them_in_order(cli):
    cli(*kinds.command("custom"), "--out", "run")
    sample = ["sample", "run", "--trust-code", "--nsamples", 23, "--batch-size", 5]
    assert [ending.out for ending in run(*sample)] == [cli(*sample).out, ""]
    run(*sample, "--out", "both.parquet")
    cli(*sample, "--out", "one.parquet")
    assert pl.read_parquet("both.parquet").equals(pl.read_parquet("one.parquet"))


def _who_computes():
    print(*Pool(lambda shard, seed: os.environ["RANK"], ranks=join_ranks("")).once(range(5), seed=0))


def test_each_rank_computes_only_its_own_shards():
    assert [ending.out for ending in run(function=_who_computes)] == ["0 1 0 1 0\n"] * 2


def test_what_ranks_compare_holds_no_address_in_memory():
    """These tests fork their ranks, which share addresses. torchrun's do not."""
    assert " at 0x" not in repr(Options())


def test_bad_input_stops_every_rank():
    Path("run").write_text("in the way")
    leader, follower = run(*kinds.command("gym"), "--out", "run", status=2)
    assert "run exists and is not an empty folder" in leader.err
    assert not follower.err


def test_ranks_that_are_asked_different_things_each_work_alone():
    run(*kinds.command("gym"), "--out", "first", second=("--out", "second"))
    assert kinds.outcome("first") == kinds.outcome("second")
