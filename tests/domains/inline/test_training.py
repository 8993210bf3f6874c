import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import playout
from examples import inline as example
from playout.core.backend import CPU
from playout.core.vectors import get_vector, set_vector
from playout.domains import inline
from playout.domains.inline.compiler.clang import BLOCKS, DEFAULT, echo
from playout.domains.inline.environment import InliningEnv
from playout.domains.inline.modules import Corpus, bitcode_path
from playout.domains.inline.network import EXPORT, Network, encode
from playout.domains.inline.policy import DESIGNS, AggregatedExamples, Imitation, InlinePolicy, SizeObjective
from playout.domains.inline.units import Advised, CompilePool, Unit
from tests.domains.inline.helpers import STORED, call, text_of
from tests.toys import learn

pytestmark = pytest.mark.slow

BRIEF = {"search_steps": 2, "steps": 2, "directions": 2, "hidden": (8,), "quantiles": 16}


@pytest.fixture(autouse=True)
def _short_updates(monkeypatch):
    monkeypatch.setattr("playout.domains.inline.policy.MODULES_PER_UPDATE", 2)


@pytest.fixture
def env(corpus):
    opened = Corpus.open(corpus)
    policy = InlinePolicy(DESIGNS["compact"])
    modules = [each for each in opened.modules if each.decisions]
    env = InliningEnv(CompilePool(opened, 60, 1, None), modules, policy.network(), 1.0, seed=0)
    policy.calibrate(env.heuristic.values)
    return policy, env


@given(
    st.lists(st.integers(-9, 9), min_size=1, max_size=9), st.integers(-(2**40), 2**40) | st.integers(-9, 9)
)
def test_a_feature_becomes_its_rank_and_the_square(stored, value):
    quantiles = np.array([sorted(stored), [0] * len(stored)], np.int32)
    q = sum(each <= value for each in stored) / len(stored)
    assert encode(np.array([[value, -1]]), quantiles).tolist() == [[q, q * q, 0, 0, 0]]


def test_the_reference_network_has_mlgos_shape_and_keeps_its_vector():
    policy = InlinePolicy(DESIGNS["reference"])
    assert [weight.shape for weight, _ in policy.network().layers] == [(71, 64), *[(64, 64)] * 3, (64, 2)]
    set_vector(policy, torch.arange(17218))
    copy = InlinePolicy(DESIGNS["reference"])
    copy.load_state_dict(policy.state_dict())
    assert get_vector(copy).tolist() == list(range(17218))


@pytest.mark.parametrize("name", DESIGNS)
def test_the_launchers_network_is_the_trained_one(name, rng):
    policy = InlinePolicy(DESIGNS[name])
    values = np.random.default_rng(0).integers(0, 50, (200, len(policy.design.features)))
    policy.calibrate(values)
    set_vector(policy, 0.2 * torch.randn(len(get_vector(policy)), generator=rng))
    Path("saved").write_bytes(policy.network().to_bytes())
    network, expected = Network.load(Path("saved")), policy(*policy.prepare(values)).detach().numpy()
    names = network.features[::-1]
    np.testing.assert_allclose(network.logits(names, values[:, ::-1]), expected, atol=1e-3)
    assert list(map(network(names), map(tuple, values[:, ::-1]))) == list(expected > 0)


def test_the_untrained_policy_is_clang_and_a_repeated_compile_is_not_run(env, monkeypatch):
    policy, env = env
    trials = [(module, policy.network()) for module in env.train]
    assert env.outcomes(trials) == list(map(env.defaults.get, env.train))
    assert env.costs[env.train[0]].sharers["_Z6banneri"] == 4
    monkeypatch.setattr(Unit, "trace", None)
    assert env.outcomes(trials) == list(map(env.defaults.get, env.train))


def test_search_teaches_a_policy_that_saves_on_modules_it_never_saw(env):
    policy, env = env
    search = AggregatedExamples(policy, env, seed=0)
    learn(search, Imitation(search, 2, CPU), 2)
    [module] = env.dev
    [outcome] = env.outcomes([(module, policy.network())])
    assert outcome.size.text < 0.95 * env.defaults[module].size.text


def test_a_module_that_fails_gives_nan_to_the_rows_that_draw_it(env, corpus, caplog):
    policy, env = env
    shutil.copytree(corpus, "copy")
    bitcode_path(Path("copy"), env.train[0].digest).write_bytes(b"spoiled")
    env.compiler.corpus = Corpus.open(Path("copy"))
    returns = SizeObjective(policy, env, 1)(get_vector(policy).expand(8, -1), [0, 1, 2, 3] * 2).view(2, 4)
    assert returns[0].isnan().tolist() == returns[1].isnan().tolist()
    assert 0 < returns.isnan().sum() < 8
    assert caplog.text.count("has changed") == 1


def test_a_run_is_the_same_on_two_workers_and_after_a_stop(corpus, monkeypatch):
    playout.train(inline.InlineConfig(corpus=corpus, workers=2, **BRIEF), "whole")
    collect = AggregatedExamples.collect

    def stop_at_the_second(search, step, rng):
        if step == 1:
            raise KeyboardInterrupt
        return collect(search, step, rng)

    shutil.copytree(corpus, "copy")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(AggregatedExamples, "collect", stop_at_the_second)
        playout.train(inline.InlineConfig(corpus=Path("copy"), **BRIEF), "broken")
    shutil.rmtree("copy")
    playout.resume("broken")
    for name in (EXPORT, "phases/search/policy/weights.safetensors"):
        assert Path("whole", name).read_bytes() == Path("broken", name).read_bytes()


def test_the_reference_network_clones_clang_19_with_its_true_block_counts(sources):
    inline.corpus(*sources[:2], out="corpus", clang="clang-19")
    config = inline.InlineConfig(
        corpus=Path("corpus"), network="reference", search_steps=0, steps=1, directions=1
    )
    network = Network.load(playout.train(config, "run").path)
    assert DEFAULT not in network.features
    assert network.quantiles[network.features.index(BLOCKS)].max() > 1
    corpus = Corpus.open(Path("corpus"))
    unit = Unit(corpus.bitcode(corpus.modules[0]), ["-Oz"], "19", 60)
    assert unit.compile(Advised(network, with_default=False))[0] == unit.compile(Advised(echo))[0]


def test_eval_names_each_metric_and_agrees_with_a_real_build(cli, corpus, sources, launcher, monkeypatch):
    run = STORED / "0.1-inline"
    result = json.loads(cli("eval", run, "--problems", corpus, "--json").out)
    monkeypatch.setenv("PLAYOUT_POLICY", str(run))
    for prefix, key in (([], "default_text"), ([launcher], "text")):
        call(*prefix, "clang++-22", "-Oz", "-c", *sources)
        sizes = [text_of(f"{source.stem}.o") for source in sources]
        assert [row[key] for row in result["modules"]] == sizes
        assert result[key] == sum(sizes)
        call("clang++-22", *Path().glob("*.o"), "-o", key)
    saved = text_of("default_text") - text_of("text")
    assert result["default_linked_text"] - result["linked_text"] == pytest.approx(saved, abs=16)
    assert saved > 100
    printed = cli("eval", run).out
    assert printed.startswith("linked text -")
    assert all(
        words in printed for words in ("linked machine code", "against -Oz", "all objects", "shop/part")
    )
    assert "temperature means nothing" in cli("eval", run, "--temperature", 1, status=2).err


def test_another_target_is_linked_by_lld(sources):
    inline.corpus(*sources[:2], out="arm", flags="--target=aarch64-linux-gnu", clang="clang-22")
    [row] = inline.tune("arm", out="tuned", rounds=0).to_dicts()
    assert 0 < row["linked_text"] < row["default_linked_text"]


def test_the_example(tmp_path, capsys):
    example.main(tmp_path)
    assert "linked text, held out: -" in capsys.readouterr().out


def test_evolution_alone_trains(corpus):
    config = inline.InlineConfig(corpus=corpus, search_steps=0, steps=1, directions=1, hidden=(4,))
    playout.train(config, "run")
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["train/failed"] == 0
