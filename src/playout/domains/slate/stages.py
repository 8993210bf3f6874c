"""The stages that come before a policy's own training: each fits a model to some of the log."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from playout.algorithms.optimizer import Optimizer
from playout.algorithms.supervised import Supervised
from playout.core.backend import Backend, generator
from playout.core.batch import take, to_device
from playout.core.collectors import Rows
from playout.domains.slate.config import LogConfig, SlateConfig
from playout.domains.slate.data.requests import Lists, Requests
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.metrics import ENOUGH, click_metrics, mostly_between
from playout.domains.slate.models.clicks import ClickModel, ResponseModel
from playout.domains.slate.models.generator import Generator
from playout.domains.slate.task import logged_episodes
from playout.parallel.ranks import derive_seed
from playout.trainer.config import RunConfig
from playout.trainer.recipe import Learner, Stage
from playout.trainer.results import Evaluation

_Loss = Callable[[Tensor, float], dict[str, Tensor]]
"""Takes rows, and the share of the stage that is over."""

_UPDATES = 20
_RATE = 1e-2
_ROWS = 2560  # shown items in a batch
_PASSES, _STEPS = 12, (200, 4000)
_CHECKED = 5000  # the most lists that are looked at after each update
_CALIBRATED_ROWS = 15_000
_DRAWS = 4  # random lists of a request
_CURVES = {"auc": "auc", "seq_rmse": "list_rmse", "seq_correlation": "list_correlation"}


def fit_clicks(
    name: str,
    config: LogConfig,
    backend: Backend,
    schema: Schema,
    model: ResponseModel,
    train: Requests,
    dev: Requests,
    test: Requests,
) -> Stage:
    """`dev` selects the weights, each calibrated on `train`. `test` is only for the curves."""

    loss = _negative_elbo(model, train, torch.ones(1, len(train)))
    return _stage(name, config, backend, model, loss, train, lambda: checked(model, schema, train, dev, test))


def checked(
    model: ResponseModel, schema: Schema, train: Requests, dev: Requests, test: Requests
) -> Evaluation:
    """Calibrate the model, and give the log-likelihood of a dev list."""
    usual = _on(model, some(train, math.ceil(_CALIBRATED_ROWS / train.shown.double().mean()))).logged()
    model.calibrate(usual, float(_rates(schema, usual).sum()))
    found = prediction_metrics(model, schema, some(test))
    curves = {f"/test/{theirs}": found[ours] for theirs, ours in _CURVES.items()}
    return _likelihood(model, dev, lambda batch: -model.cross_entropy(batch.logged()).mean(0), curves)


def fit_neighbours(config: SlateConfig, backend: Backend, model: ResponseModel, train: Requests) -> Stage:
    """An update is a few optimiser steps: more for a larger log, or its share of `fit_steps`."""
    assert config.steps is not None, "the config is resolved"
    size, updates = _batch_size(train), config.steps
    each = math.ceil(
        config.fit_steps / updates if config.fit_steps else min(int(train.shown.sum()) / 5000, 256) ** 0.5
    )
    loss = _negative_elbo(model, train, torch.ones(1, len(train)))

    def start() -> Learner:
        optimizer = Optimizer(model, config.learning_rate or 2 * _RATE, backend=backend, decay_over=updates)
        fit = Supervised(optimizer, lambda rows, step: loss(rows, step / updates), dropout=True)
        return Rows(len(train), size, config.seed, each), fit

    return Stage("training", model, config, start)


def fit_judge(config: LogConfig, backend: Backend, judge: ClickModel, held_out: Requests) -> Stage:
    """Each member weighs the queries by its own Bayesian bootstrap (Rubin 1981).

    The last weights are kept. Stopping early would pull every verdict toward the average list.
    """
    queries, query = held_out.query.unique(return_inverse=True)
    drawn = torch.empty(len(judge.networks), len(queries))
    weights = drawn.exponential_(generator=generator("cpu", config.seed, "resample"))[:, query]
    loss = _negative_elbo(judge, held_out, weights / weights.mean(1, keepdim=True))
    return _stage("judge", config, backend, judge, loss, held_out, None)


def _negative_elbo(model: ResponseModel, train: Requests, weights: Tensor) -> _Loss:
    """Minus the evidence lower bound, for each list. `weights` is [1 or M, P]."""

    def loss(rows: Tensor, progress: float) -> dict[str, Tensor]:
        cross_entropy = model.cross_entropy(_on(model, take(train, rows)).logged(), progress)
        prior = model.prior_loss(progress) / (len(cross_entropy) * len(train))
        return {"loss": (cross_entropy * weights[:, rows].to(cross_entropy)).mean(), "loss/prior": prior}

    return loss


def fit_logging_policy(
    config: LogConfig, backend: Backend, policy: Generator, train: Requests, dev: Requests
) -> Stage:
    """Imitate whatever ordered the logged lists."""

    def logprobs(requests: Requests) -> Tensor:
        return policy.score(logged_episodes(requests, feedback=False)).logprobs.sum(1)

    def loss(rows: Tensor, progress: float) -> dict[str, Tensor]:
        return {"loss": -logprobs(_on(policy, take(train, rows))).mean()}

    return _stage(
        "logger", config, backend, policy, loss, train, lambda: _likelihood(policy, dev, logprobs, {})
    )


@torch.no_grad()
def prediction_metrics(model: ResponseModel, schema: Schema, requests: Requests) -> dict[str, float]:
    """The model's `click_metrics` on the logged lists, and as `position_...` those of position alone."""
    columns = []
    for batch in map(partial(_on, model), batches(requests)):
        lists: Lists = batch.logged()
        expected = model.means(lists, lists.clicks).mean(0)
        columns.append(
            torch.stack([expected[lists.valid].cpu(), _rates(schema, lists), lists.clicks[lists.valid].cpu()])
        )
    predicted, baseline, clicks = torch.cat(columns, 1).double().numpy()
    owner = np.repeat(np.arange(len(requests)), requests.shown.numpy())
    plain = click_metrics(baseline, clicks, owner, schema.top)
    found = click_metrics(predicted, clicks, owner, schema.top)
    return found | {f"position_{name}": figure for name, figure in plain.items()}


@torch.no_grad()
def mistakes_requests_for_lists(model: ResponseModel, requests: Requests) -> bool:
    """Whether what the model sees in a list is mostly a sign of its request, which no choice would change.

    Only a choice of items can gain from that mistake. Every order of the same items shows the same signs.
    """
    choosing = (requests.count > requests.length).nonzero()[:, 0]
    if len(choosing) < ENOUGH:
        return False

    def claim(lists: Lists) -> Tensor:
        """A model that follows the responses is told of none."""
        return model.means(lists, lists.clicks * 0).mean(0).sum(1)

    rng, columns = generator("cpu", 0, "lists"), []
    for batch in map(partial(_on, model), batches(some(take(requests, choosing)))):
        logged, present = batch.logged(batch.length), batch.candidates().valid
        keys = torch.rand(_DRAWS, *present.shape, generator=rng).to(present.device).where(present, 1)
        picks = keys.argsort(2)[..., : logged.valid.shape[1]] * logged.valid
        usual = torch.stack([claim(batch.pick(x, logged.valid)) for x in picks]).mean(0)
        columns.append(torch.stack([logged.clicks.sum(1), claim(logged), usual]).cpu())
    return mostly_between(*torch.cat(columns, 1).double().numpy())


def _batch_size(train: Requests) -> int:
    return math.ceil(_ROWS / train.shown.float().mean())


def _rates(schema: Schema, lists: Lists) -> Tensor:
    """What position alone expects of each shown item."""
    return torch.tensor(schema.rates)[lists.valid.nonzero()[:, 1].clamp(max=len(schema.rates) - 1).cpu()]


def _stage(
    name: str,
    config: LogConfig,
    backend: Backend,
    module: nn.Module,
    loss: _Loss,
    train: Requests,
    dev: Callable[[], Evaluation] | None,
) -> Stage:
    size = _batch_size(train)
    steps = config.fit_steps or int(np.clip(_PASSES * len(train) / size, *_STEPS))
    updates, seed = min(_UPDATES, steps), derive_seed(config.seed, name)

    def start() -> Learner:
        optimizer = Optimizer(module, _RATE, backend=backend, decay_over=updates)
        fit = Supervised(
            optimizer,
            lambda rows, step: loss(rows, step / updates),
            dropout=isinstance(module, ResponseModel),
        )
        return Rows(len(train), size, seed, steps // updates), fit

    schedule = RunConfig(seed=seed, steps=updates, eval_every=2, checkpoint_every=2)
    return Stage(name, module, schedule, start, dev)


@torch.no_grad()
def _likelihood(
    module: nn.Module, dev: Requests, logprob: Callable[[Requests], Tensor], curves: dict[str, float]
) -> Evaluation:
    """The return is the log-likelihood of a dev list."""
    values = torch.cat([logprob(_on(module, batch)) for batch in batches(some(dev))])
    return Evaluation(len(values), values.mean().item(), None, dev.shown.float().mean().item(), curves)


def some(requests: Requests, most: int = _CHECKED) -> Requests:
    return take(requests, torch.arange(0, len(requests), math.ceil(len(requests) / most)))


def batches(requests: Requests) -> Iterator[Requests]:
    for rows in torch.arange(len(requests)).split(math.ceil(4 * _ROWS / requests.shown.float().mean())):
        yield take(requests, rows)


def _on(module: nn.Module, requests: Requests) -> Requests:
    return to_device(requests, next(module.parameters()).device)
