"""Tiny random models of several architectures, against one plain forward pass for each text."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from playout import InputError, Sample, check_policy, rollout
from playout.algorithms.grpo import GRPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.core.backend import seeded_globals
from playout.core.collectors import Rollouts
from playout.domains.text import head, packing
from playout.domains.text.adapters import Adapters, Unadapted
from playout.domains.text.policy import LanguagePolicy
from playout.domains.text.queries import Query
from playout.domains.text.task import TextTask
from tests.toys import learn

QUERIES = [Query(tokens) for tokens in ([5], [0, 3, 0, 7, 9, 2, 1], [4, 4, 8])]
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "gpt2": {},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED | {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "gpt_neox": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.3},
    "bloom": {},
    "mamba": {},
    "openai-gpt": {},
}


@pytest.fixture(autouse=True)
def _every_matrix_takes_the_fast_path(monkeypatch):
    monkeypatch.setattr(packing, "_SMALL", 0)
    monkeypatch.setattr(packing, "_TILE", 40)


def tiny(family):
    sizes = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    with seeded_globals(0):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **sizes, **tokens, **FAMILIES.get(family, {}))
        )


def assert_plain(model, episodes):
    for row, length in enumerate(episodes.lengths):
        query, response = QUERIES[episodes.problem[row]].tokens, episodes.actions[row, :length]
        logits = model(torch.tensor([query + response.tolist()])).logits[0, len(query) - 1 : -1]
        plain = (logits / episodes.temperature).log_softmax(-1).gather(1, response[:, None])[:, 0]
        assert torch.allclose(episodes.logprobs[row, :length], plain, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_forked_and_ragged_decoding_equals_a_plain_pass(family, rng):
    policy, task = LanguagePolicy(tiny(family)), TextTask(8, stop_tokens=[0, 1])
    assert policy.cached == (family not in ("mamba", "openai-gpt"))  # these keep no keys and values
    episodes = rollout(task, policy, QUERIES, samples=4, choose=Sample(1.7), rng=rng)
    assert episodes.lengths.unique().numel() > 2
    assert not episodes.truncated.any()
    assert_plain(policy.model, episodes)
    check_policy(policy, task, QUERIES)


def test_a_model_that_ignores_positions_is_noticed_and_run_without_padding(rng, caplog):
    model = tiny("gpt2")
    model.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"position_ids": None}), with_kwargs=True
    )
    episodes = rollout(TextTask(4), LanguagePolicy(model), QUERIES, rng=rng)
    assert "will be slow" in caplog.text
    assert_plain(model, episodes)


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(InputError, match="not a causal model"):
        LanguagePolicy(tiny("bert"))


@pytest.mark.parametrize("trainable", [True, False])
def test_packed_weights_follow_the_real_ones_and_leave_the_model_as_it_was(rng, trainable):
    policy = LanguagePolicy(tiny("gpt2").requires_grad_(trainable))
    rollout(TextTask(2), policy, QUERIES, rng=rng)
    assert not any("forward" in vars(layer) for layer in policy.modules())
    twin = copy.deepcopy(policy)
    with torch.no_grad():
        for parameter in policy.parameters():
            (parameter.data if trainable else parameter).mul_(1.3)
    for each in (policy, twin):
        assert_plain(each.model, rollout(TextTask(4), each, QUERIES, rng=rng))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "bloom", "openai-gpt"])
@pytest.mark.parametrize("tuned", ["all weights", "all with an entropy bonus", "adapters"])
def test_scoring_has_the_gradient_of_a_plain_pass(monkeypatch, rng, family, tuned):
    monkeypatch.setitem(head._LOGITS_AT_ONCE, "cpu", 7 * 12)
    model, bonus = tiny(family), 0.3 * ("entropy" in tuned)
    if tuned == "adapters":
        Adapters(model, rank=2)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng)
    policy = LanguagePolicy(model, entropy_gradient=bool(bonus))
    assert policy.linear_head == (family != "gemma2")
    episodes = rollout(TextTask(5, [1]), policy, QUERIES, samples=3, choose=Sample(0.7), rng=rng)
    episodes = episodes.select(torch.tensor([7, 0, 4, 3, 8]))

    plain = 0
    for row, length in enumerate(episodes.lengths):
        query, response = QUERIES[episodes.problem[row]].tokens, episodes.actions[row, :length]
        logits = model(torch.tensor([query + response.tolist()])).logits[0, len(query) - 1 : -1]
        chances = torch.distributions.Categorical(logits=logits / 0.7)
        plain += (row + 1) * (chances.log_prob(response) + bonus * chances.entropy()).sum()
    scores = policy.score(episodes)
    fast = (torch.arange(1, 6)[:, None] * (scores.logprobs + bonus * scores.entropy)).sum()
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=1e-4)
    found, expected = (torch.autograd.grad(total, weights) for total in (fast, plain))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_batchs_logits_never_exist_together(monkeypatch, rng, rank):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (12,) and result.is_floating_point():
                self.rows = max(self.rows, result.numel() // 12)
            return result

    monkeypatch.setitem(head._LOGITS_AT_ONCE, "cpu", 20 * 12)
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
    assert largest.rows == 20  # of the 240 steps
    assert kept
    assert (20, 12) not in kept


def test_the_initial_policy_is_the_adapted_one_with_its_adapters_off(rng):
    model = tiny("gpt2")
    original, adapters = copy.deepcopy(model).eval(), Adapters(model, rank=2)
    policy = LanguagePolicy(model)
    initial, weights = Unadapted(policy, adapters), [w for w in model.parameters() if w.requires_grad]
    for _ in range(2):
        for weight in weights:
            weight.data += torch.randn(weight.shape, generator=rng)
        assert_plain(original, rollout(TextTask(4), initial, QUERIES, samples=2, rng=rng))
        episodes = rollout(TextTask(4), policy, QUERIES, rng=rng)
        assert_plain(model, episodes)
        with torch.no_grad():
            assert (initial.score(episodes).logprobs - episodes.logprobs).abs().max() > 0.1
    assert [w for w in model.parameters() if w.requires_grad] == weights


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
