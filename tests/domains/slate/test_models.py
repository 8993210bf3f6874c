import numpy as np
import polars as pl
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from playout import Forced, Greedy, check_policy, check_task, rollout
from playout.core.backend import seeded_globals
from playout.core.batch import fingerprint, take
from playout.domains.slate.learners import future_advantages, taken
from playout.domains.slate.models.clicks import ClickModel, FrozenModel
from playout.domains.slate.models.encoder import VariationalTable, _Curves, repeats
from playout.domains.slate.models.generator import Shape, _gru_cell, make_networks
from playout.domains.slate.task import Attempts, SlateTask, as_recorded, logged_episodes

ARCHITECTURES = ["pointwise", "gru", "bigru", "transformer", "lstm", "bilstm"]


@pytest.fixture(autouse=True)
def _seeded():
    with seeded_globals(0):
        yield


def policy_for(dataset, learner="ppo", kind="pointer"):
    return make_networks(dataset.schema, Shape(learner, kind, 8)).policy.eval()


def test_repeats_look_only_at_earlier_picks():
    picked, candidates = torch.tensor([[[1], [2], [1]]]), torch.tensor([[[1], [3]]])
    found = repeats(picked, candidates)[0]
    assert torch.allclose(found[:, 0], torch.tensor([[0, 0, 0], [1, 0, 1 / 2], [0, 1, 1 / 2], [1, 0, 2 / 3]]))
    assert not found[:, 1].any()


def test_the_divergence_is_the_kl_from_the_best_prior_of_each_group():
    table = VariationalTable([3, 0, 2], 4, [0.5, 1, 0.1], pace=2).eval()
    expected = 0
    for mean, spread in zip(table().split([3, 2]), (table.log_spread * 4).exp().split([3, 2]), strict=True):
        priors = (Normal(0, scale) for scale in torch.linspace(0.02, 1.5, 600))
        expected += min(kl_divergence(Normal(mean, spread), prior).sum().item() for prior in priors)
    assert table.divergence().item() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_list_is_scored_alike_alone_padded_and_from_cached_codes_and_never_from_its_clicks(kind, dataset):
    model, requests = ClickModel(dataset.schema, kind, 8, 2).eval(), take(dataset.requests, torch.arange(6))
    lists = requests.logged()
    together = FrozenModel(model).expected(lists)
    lists.pool.clicks = 1 - lists.pool.clicks
    for row, length in enumerate(requests.length):
        alone = model(take(requests, torch.tensor([row])).logged()).exp()[:, 0, :, 1]
        assert torch.allclose(together[:, row, :length], alone, atol=1e-6)
    assert not together[:, ~lists.valid].any()


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_sees_what_it_should_of_a_list(kind, dataset):
    model = ClickModel(dataset.schema, kind, 16).eval()
    actions = torch.tensor([[0, 1, 2], [3, 1, 2], [0, 1, 3]])
    lists = take(dataset.requests, torch.zeros(3, dtype=torch.int64)).pick(actions, actions >= 0)
    middle, *changed = model(lists)[0, :, 1, 1].tolist()
    sees = [abs(other - middle) > 1e-6 for other in changed]
    assert sees == [kind != "pointwise", kind in ("bigru", "bilstm", "transformer")]


def test_a_simulator_sees_earlier_responses_only(dataset):
    model, lists = ClickModel(dataset.schema, "gru", 16, feedback=True).eval(), dataset.requests.logged()
    changed = model(lists, torch.tensor([0.0, 1, 0, 0]).expand(120, 4)) != model(lists, torch.zeros(120, 4))
    assert changed.any(dim=(0, 1, 3)).tolist() == [False, False, True, True]


@pytest.mark.parametrize("learner", ["ppo", "supervised", "mbcal"])
@pytest.mark.parametrize("kind", ["pointer", "gru", "mlp"])
def test_a_generator_steps_as_it_scores(learner, kind, dataset):
    task = SlateTask(4, as_recorded)
    check_task(task, dataset.requests)
    check_policy(policy_for(dataset, learner, kind), task, dataset.requests)


def test_the_broadcasting_gru_cell_is_torchs():
    cell, inputs, state = torch.nn.GRUCell(8, 8), torch.randn(5, 8), torch.randn(1, 8)
    found = _gru_cell(inputs, state, [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh])
    assert torch.allclose(found, cell(inputs, state.expand(5, 8)), atol=1e-6)


def test_a_curve_joins_the_quantiles_by_straight_lines_and_averages_zero(read, shop, monkeypatch):
    monkeypatch.setattr("playout.domains.slate.models.encoder._CACHED", 100)
    data = read(shop.with_columns(rating=pl.col("rating").clip(lower_bound=2.5)), learner="rloo")
    numbers, train = data.schema.items.numbers, data.part("train").candidates()
    assert [len(number.ramps) for number in numbers] == [4, 3]
    curves, items = _Curves(numbers).eval(), train.pool.items
    torch.nn.init.normal_(curves.rises.mean)
    values, expected = items.numbers[items.entry[train.rows[train.valid]]].float(), 0
    for number, column, rises in zip(numbers, values.T, curves.rises().detach().view(4, 2).T, strict=True):
        knots = [number.ramps[0][0], *(high for _, high, _ in number.ramps)]
        expected += np.interp(column.numpy(), knots, [0, *rises.cumsum(0).tolist()][: len(knots)])
    assert curves(values).tolist() == pytest.approx(expected - expected.mean(), abs=2e-3)


def test_calibration_meets_a_total_between_no_doubt_and_all_of_it(dataset):
    model, lists = ClickModel(dataset.schema, "gru", 8).eval(), dataset.requests.logged()

    def after(total):
        model.calibrate(lists, total)
        return FrozenModel(model).expected(lists).sum().item()

    low, high = after(1e-9), after(1e9)
    assert high > 1.1 * low
    assert after(0.3 * low + 0.7 * high) == pytest.approx(0.3 * low + 0.7 * high, rel=0.01)


def test_early_in_training_the_networks_learn_nothing_from_the_appeals(dataset):
    model, lists = ClickModel(dataset.schema, "bigru", 8).eval(), dataset.requests.logged()
    for progress, learns in ((0.0, False), (0.5, True)):
        model.cross_entropy(lists, progress).sum().backward()
        assert model.networks[0].token.weight.grad[:, 0].any() == learns


def test_logged_episodes_are_what_a_forced_rollout_records(dataset, rng):
    direct = logged_episodes(dataset.requests, feedback=True)
    played = rollout(
        SlateTask(4, as_recorded),
        policy_for(dataset),
        dataset.requests,
        choose=Forced(direct.actions),
        rng=rng,
    )
    for name in ("obs", "legal", "actions", "rewards", "valid", "truncated"):
        assert fingerprint(getattr(direct, name)) == fingerprint(getattr(played, name)), name


def test_attempts_start_with_the_greedy_list_vary_and_do_not_depend_on_the_batch(dataset, rng):
    def play(requests, choose, samples):
        return rollout(SlateTask(4), policy, requests, choose=choose, samples=samples, rng=rng).actions

    policy, last = policy_for(dataset), take(dataset.requests, torch.tensor([119]))
    tries = play(dataset.requests, Attempts(20), 20).view(120, 20, 4)
    assert torch.equal(tries[:, 0], play(dataset.requests, Greedy(), 1))
    assert torch.equal(tries[119, :, : int(last.length)], play(last, Attempts(20), 20))
    assert (tries != tries[:, :1]).any(dim=(1, 2)).float().mean() > 0.8


def test_a_future_advantage_is_the_discounted_loss_from_hiding_a_pick(dataset):
    response, episodes = policy_for(dataset, "supervised"), logged_episodes(dataset.requests, feedback=True)
    hidden = torch.tensor([False, True, False, False]).expand(120, 4)
    change = (
        taken(response, episodes).sigmoid() - taken(response, episodes, hidden).sigmoid()
    ) * episodes.valid
    assert change.any(0).tolist() == [False, False, True, True]
    found = future_advantages(response, episodes, gamma=0.5)
    assert torch.allclose(found[:, 1], change[:, 2] / 2 + change[:, 3] / 4, atol=1e-7)
    assert not found[:, 3].any()
