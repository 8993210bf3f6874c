"""The built-in sampler, against `rollout` and a plain forward pass."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from playout import Greedy, Sample, rollout
from playout.domains.text.data.queries import Query
from playout.domains.text.engine import decoder, sampler
from playout.domains.text.engine.adapters import unadapted
from playout.domains.text.engine.kv_cache import KVCache
from playout.domains.text.engine.network import Network
from playout.domains.text.engine.sampler import BuiltInSampler
from playout.domains.text.task import TextTask
from playout.errors import NonFiniteError
from tests.domains.text.families import BACKEND, FAMILIES, QUERIES, assert_plain, nudge, pair

pytestmark = pytest.mark.usefixtures("every_matrix_takes_the_fast_path")
RAGGED = TextTask(12, stop_tokens=[0, 1])


def draw(policy, task=RAGGED, play=None, seed=0, **options):
    options = {"samples": 4, "choose": Sample(1.7)} | options
    return (play or BuiltInSampler(policy)())(task, policy, QUERIES, rng=BACKEND.rng(seed), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_adapters_and_waiting_rows_it_equals_a_plain_pass(family):
    policy, plain = pair(family, rank=2 * (family != "mamba"), max_rows=5, max_tokens=8)
    episodes = draw(policy)
    assert episodes.lengths.unique().numel() > 2
    assert_plain(plain, episodes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_start_that_prompts_share_is_computed_once_and_changes_nothing(family):
    (policy, plain), sizes = pair(family), []
    queries = [Query([3, 4, 5, 2, *rest]) for rest in ([6], [7, 3, 3], [], [6])]
    episodes = BuiltInSampler(policy)()(RAGGED, policy, queries, rng=BACKEND.rng(0), samples=2)
    assert_plain(plain, episodes)
    assert_plain(plain, episodes, policy.logprobs(episodes))
    if family == "llama":
        policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
        BuiltInSampler(policy)()(TextTask(1), policy, queries, rng=BACKEND.rng(0))
        assert sizes == [3 + 2 + 4 + 1 + 2, 4]


@pytest.mark.parametrize("choose", [Sample(0.7), Greedy()])
def test_it_gives_the_episodes_of_rollout(choose):
    options = {"choose": choose, "samples": torch.tensor([2, 1, 3]), "reward": lambda x: x.actions.sum(1) / 2}
    policy = pair("llama", backend=replace(BACKEND, device=torch.device("cpu")))[0]
    ours, theirs = (
        vars(play(TextTask(7), policy, QUERIES, rng=torch.Generator().manual_seed(0), **options))
        for play in (BuiltInSampler(policy)(), rollout)
    )
    assert ours.pop("problems") == theirs.pop("problems")
    torch.testing.assert_close(ours | {"_notes": None}, theirs)


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 7])
def test_neither_the_rows_at_once_nor_fixed_shapes_change_what_is_drawn(monkeypatch, rows, graphed):
    expected = draw(pair("mistral")[0])
    monkeypatch.setattr(decoder, "_GRAPHED", {BACKEND.device.type} if graphed else set())
    for name in ("_STEPS_AT_ONCE", "_FEWEST_ROWS", "_SHORTEST"):
        monkeypatch.setattr(decoder, name, 3)
    found = draw(pair("mistral", max_rows=rows)[0])
    assert found.actions.equal(expected.actions)
    torch.testing.assert_close(found.logprobs, expected.logprobs, atol=1e-4, rtol=0)


def test_one_cache_holds_each_prompt_once_and_stays_full_while_rows_wait(monkeypatch):
    policy, caches, sizes = pair("llama", max_rows=6)[0], [], []
    monkeypatch.setattr(decoder, "_GRAPHED", set())
    monkeypatch.setattr(decoder, "KVCache", lambda *a: caches.append(KVCache(*a)) or caches[-1])
    packed = Network.packed
    monkeypatch.setattr(Network, "packed", lambda self, x, *a: sizes.append(len(x)) or packed(self, x, *a))
    episodes = draw(policy, samples=6)
    assert len(caches) == 1
    assert sum(sizes) == sum(len(query.tokens) for query in QUERIES) + episodes.lengths.sum()
    assert len(sizes) <= len(QUERIES) + episodes.lengths.sum() // 6 + RAGGED.horizon


@pytest.mark.parametrize("rank", [0, 2])
def test_a_snapshot_keeps_its_weights_and_the_next_has_the_new_ones(monkeypatch, rank):
    """The next is refilled in place, as on a GPU, where nothing is packed."""
    monkeypatch.setattr(sampler, "pack", lambda layer: None)
    policy, plain = pair("gpt2", rank)
    snapshots = BuiltInSampler(policy)
    old = snapshots()
    nudge(policy)
    assert_plain(plain, draw(policy, play=old))
    snapshots.spare.append(old.draw.__self__)
    assert_plain(nudge(plain), draw(policy, play=snapshots()))


def test_with_no_room_for_a_copy_the_policy_itself_decodes(monkeypatch):
    monkeypatch.setattr(sampler, "free_bytes", lambda device: 0)
    policy, plain = pair("llama", rank=2)
    play = BuiltInSampler(policy)()
    assert play.draw.__self__.policy is policy
    assert_plain(plain, draw(policy, play=play))


def test_logits_that_are_not_finite_are_reported():
    policy = pair("llama")[0]
    policy.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="episode 0, step 0"):
        draw(policy)


@pytest.mark.parametrize("family", ["gemma2", "phi3", "mixtral"])
def test_two_threads_share_a_model(family):
    """One samples and learns, while the other uses the reference model and then the policy too."""
    policy = pair(family, rank=2, max_tokens=16)[0]
    weights = [weight for weight in policy.parameters() if weight.requires_grad]

    def work(seed):
        first = (policy, unadapted(policy))[seed % 2]
        episodes = draw(first, TextTask(3 + seed), seed=seed, samples=2)
        logprobs = first.logprobs(episodes), policy.score(episodes).logprobs
        return episodes.logprobs, logprobs, torch.autograd.grad(logprobs[1].sum(), weights)

    expected, interval = [*map(work, range(4))], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            torch.testing.assert_close([*threads.map(work, range(4))], expected, atol=1e-3, rtol=1e-4)
    finally:
        sys.setswitchinterval(interval)
