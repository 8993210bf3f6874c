import pytest
import torch
from torch import nn

from playout.algorithms.optimizer import Optimizer
from playout.algorithms.supervised import Supervised
from playout.core.backend import seeded_globals
from playout.core.collectors import Rows
from tests.toys import learn

with seeded_globals(0):
    X, Y = torch.randn(30, 3), torch.randn(30, 1)


def fit(updates, micro_batch=None, drop=0.0, dropout=False, batch_size=100, minibatches=1):
    with seeded_globals(0):
        network = nn.Sequential(nn.Dropout(drop), nn.Linear(3, 1, bias=False))

    def loss(rows, step):
        return {"loss": (network(X[rows]) - Y[rows]).square().mean(), "ignored": network(X[rows]).mean()}

    algorithm = Supervised(Optimizer(network, 0.05, decay_over=updates), loss, dropout, micro_batch)
    learn(Rows(30, batch_size, 0, minibatches), algorithm, updates)
    assert not network.training
    return network[1].weight.detach()[0].tolist()


def test_it_finds_the_least_squares_fit():
    assert fit(40, minibatches=5) == pytest.approx(torch.linalg.lstsq(X, Y).solution[:, 0].tolist(), abs=1e-3)


def test_uneven_micro_batches_change_nothing():
    assert fit(5, micro_batch=4, batch_size=7) == pytest.approx(fit(5, batch_size=7), abs=1e-6)


def test_dropout_is_on_only_on_request_and_follows_the_updates_seed():
    assert fit(5, drop=0.5) == fit(5) != fit(5, drop=0.5, dropout=True) == fit(5, drop=0.5, dropout=True)
