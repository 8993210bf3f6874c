"""Scoring, and playing a step at a time, against one plain forward pass for each text."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from playout import InputError, Sample, check_policy, rollout
from playout.algorithms.grpo import GRPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.core.collectors import Rollouts
from playout.domains.text.engine import head, network
from playout.domains.text.engine.adapters import Adapters, unadapted
from playout.domains.text.engine.network import Network
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.task import TextTask
from tests.domains.text.families import (
    BACKEND,
    FAMILIES,
    PACKED,
    QUERIES,
    assert_plain,
    distributions,
    nudge,
    pair,
    tiny,
)
from tests.toys import learn

pytestmark = pytest.mark.usefixtures("every_matrix_takes_the_fast_path")


def play(policy, task, **options):
    return rollout(task, policy, QUERIES, rng=BACKEND.rng(0), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_stepping_and_scoring_equal_a_plain_pass(family, caplog):
    (policy, plain), task = pair(family), TextTask(8, stop_tokens=[0, 1])
    assert ("does not suit packed tokens" in caplog.text) == (family not in PACKED)
    assert (policy.network.packs_up_to > 100) == (family in PACKED)
    episodes = play(policy, task, samples=3, choose=Sample(1.7))
    assert episodes.lengths.unique().numel() > 2
    assert_plain(plain, episodes)
    torch.testing.assert_close(policy.logprobs(episodes), episodes.logprobs, atol=1e-4, rtol=0)


def test_it_keeps_the_contract_of_a_policy():
    check_policy(LanguagePolicy(tiny("llama"), value_head=True), TextTask(8, stop_tokens=[0, 1]), QUERIES)


def test_a_model_that_ignores_positions_is_noticed_and_run_without_padding(caplog):
    model = tiny("gpt2")
    model.transformer.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"position_ids": None}), with_kwargs=True
    )
    episodes = play(LanguagePolicy(model, BACKEND), TextTask(4))
    assert "the whole text for each token" in caplog.text
    assert_plain(model, episodes)


def test_a_window_that_only_the_mask_knows_of_limits_packing():
    policy = LanguagePolicy(model := tiny("phimoe", sliding_window=6), BACKEND)
    assert policy.network.packs_up_to == 6
    episodes = play(policy, TextTask(6), samples=2)
    assert_plain(model, episodes, policy.logprobs(episodes))


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(InputError, match="not a causal model"):
        LanguagePolicy(tiny("bert"))


@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere"])
def test_a_capped_or_scaled_output_takes_one_pass_for_each_token(family):
    (policy, _), passes = pair(family), []
    policy.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    policy.score(play(policy, TextTask(5)))
    assert len(passes) == 5 + 1


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "phi3", "mixtral", "llama4_text", "bloom"])
@pytest.mark.parametrize(
    ("rank", "bonus", "budget"), [(0, 0, 99), (0, 0.3, 4), (2, 0, 99), (2, 0, 4)], ids=str
)
def test_scoring_has_the_gradient_of_a_plain_pass(monkeypatch, family, rank, bonus, budget):
    """With a `bonus` for entropy or none, and beyond the `budget` with activation checkpointing."""
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", dict.fromkeys(head._LOGITS_AT_ONCE, 7 * 12))
    policy, model = pair(family, rank, entropy_gradient=bool(bonus), max_tokens=budget)
    episodes = play(policy, TextTask(5, [1]), samples=3, choose=Sample(0.7))
    episodes = episodes.select(episodes.problem.new_tensor([7, 0, 4, 3, 8]))

    plain = sum(
        weight * (chances.log_prob(tokens) + bonus * chances.entropy()).sum()
        for weight, (tokens, chances) in enumerate(distributions(model, episodes), 1)
    )
    scores, weights = policy.score(episodes), torch.arange(1, 6, device=BACKEND.device)[:, None]
    fast = (weights * (scores.logprobs + bonus * scores.entropy)).sum()
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=1e-4)
    found, expected = (
        torch.autograd.grad(total, [x for x in module.parameters() if x.requires_grad])
        for total, module in ((fast, policy), (plain, model))
    )
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


def test_beyond_the_budget_a_pass_keeps_few_activations():
    def kept(budget):
        policy, sizes = pair("llama", 2, entropy_gradient=False, max_tokens=budget)[0], []
        episodes = play(policy, TextTask(20))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            policy.score(episodes)
        return sum(sizes)

    assert kept(67) < kept(68) / 4  # 11 tokens of prompts, and 3 × 19


def test_a_pass_has_no_padding_and_each_prompt_once_within_the_budget(monkeypatch):
    policy, sizes, packed = pair("llama", max_tokens=15)[0], [], Network.packed
    episodes = play(policy, TextTask(6), samples=5)
    monkeypatch.setattr(network, "ROW_STEP", 1)
    monkeypatch.setattr(Network, "packed", lambda self, x, *a: sizes.append(len(x)) or packed(self, x, *a))
    torch.testing.assert_close(policy.logprobs(episodes), episodes.logprobs, atol=1e-4, rtol=0)
    assert sizes == [1 + 5 * 5, 7 + 4 * 5, 7 + 1 * 5, 3 + 5 * 5]  # twice the budget, having no gradient
    rows = torch.arange(len(episodes), device=BACKEND.device)
    assert [*map(len, policy.micro_batches(episodes, rows))] == [2, 2, 1, 1, 1, 1, 1, 1, 2, 2, 1]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_batchs_logits_never_exist_together(monkeypatch, rng, rank):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (12,) and result.is_floating_point():
                self.rows = max(self.rows, result.numel() // 12)
            return result

    monkeypatch.setitem(head._LOGITS_AT_ONCE, "cpu", 16 * 12)
    model = tiny("gpt2")
    if rank:
        Adapters(model, rank)
    policy = LanguagePolicy(model, entropy_gradient=False)
    episodes = rollout(TextTask(8), policy, QUERIES, samples=10, rng=rng)
    kept = []
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
            total = policy.score(episodes).logprobs.sum()
        total.backward()
    assert largest.rows == 16  # of the 240 steps
    assert kept
    assert (16, 12) not in kept


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_the_reference_model_is_the_adapted_one_without_its_adapters_and_shares_its_weights(family):
    policy, original = pair(family, rank=2)[0], tiny(family).to(BACKEND.device)
    reference = unadapted(policy)
    assert {*reference.parameters()} == {x for x in policy.parameters() if not x.requires_grad}
    episodes = play(nudge(policy, 1), TextTask(4))
    assert_plain(original, episodes, reference.logprobs(episodes))
    assert (reference.logprobs(episodes) - episodes.logprobs).abs().max() > 0.1


@pytest.mark.parametrize("name", ["ppo", "rloo", "grpo"])
def test_the_engines_learners_tune_a_language_model(name):
    policy = LanguagePolicy(tiny("gpt2"), value_head=name == "ppo")
    kl = KLPenalty(reference=copy.deepcopy(policy).score, beta=0.05, target=1)

    def sevens(episodes):
        return (episodes.actions == 7).sum(1) / 4

    options = {"batch_size": 12, "samples": 4, "choose": Sample(0.8), "reward": sevens}
    work = Rollouts(task=TextTask(4), policy=policy, problems=QUERIES, **options)
    adam = Optimizer(policy, 0.01, epsilon=1e-5, tensorflow_epsilon=True)
    if name == "ppo":
        algorithm = PPO(optimizer=adam, kl=kl, epochs=1, value_weight=0.1, whiten_rewards=True)
    else:
        algorithm = GRPO(optimizer=adam, kl=kl, method=name)
    first, *_, last = updates = learn(work, algorithm, 40)
    assert (first["kl"], first["approx_kl"]) == pytest.approx((0, 0), abs=1e-5)
    assert first["return"] < 0.3 < 0.7 < sum(each["return"] for each in updates[-10:]) / 10
    assert last["kl"] > 1
    assert last["kl_coef"] > 0.05
