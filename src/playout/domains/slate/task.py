"""The slate task: an episode builds one list, and an action picks a candidate that is still free."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot, pad

from playout.core.batch import take
from playout.core.choose import Turn, draw, legal_logits, log_probabilities
from playout.core.types import Episodes, Step
from playout.domains.slate.data.requests import Lists, Requests
from playout.domains.slate.data.rules import Limits, after, allowed
from playout.errors import FAILURES, InputError, PlayoutError, RewardError, brief, describe
from playout.io.objects import import_object
from playout.io.watchdog import watched

Respond = Callable[[Lists, Tensor, torch.Generator], tuple[Tensor, Tensor]]
"""Given lists so far, [B, t + 1], and the earlier responses, [B, t]: the next response, and its reward."""

SPREAD_TEMPERATURE = 0.1

Chances = Callable[[Lists, Tensor], Tensor]
"""Given lists so far, [B, t + 1], and the earlier responses, [B, t]: the chance of each response, [B, L]."""


class Seen(NamedTuple):
    """The last pick and the response to it. Both are 0 at the first step."""

    pick: Tensor
    response: Tensor


class _Partial(NamedTuple):
    requests: Requests
    limits: Limits
    picks: Tensor
    responses: Tensor


@dataclass(frozen=True)
class SlateTask:
    """With no `respond`, nobody reacts until the list is finished, and the task itself pays nothing.

    The pool's limits hold, and a list ends early if they allow nothing more.
    """

    horizon: int
    respond: Respond | None = None

    def reset(self, requests: Requests, rng: torch.Generator) -> Step:
        limits, none = requests.limits(self.horizon), torch.zeros_like(requests.start)
        state = _Partial(requests, limits, none[:, None][:, :0], none[:, None][:, :0].float())
        free = ~limits.barred if requests.pool.limits is None else allowed(torch, limits, 1)
        return Step(state, Seen(none, none.float()), free)

    def step(self, state: _Partial, action: Tensor, rng: torch.Generator) -> Step:
        requests, limits, picks = state.requests, state.limits, torch.cat([state.picks, action[:, None]], 1)
        picked = torch.zeros_like(limits.barred).scatter(1, action[:, None], True)
        if requests.pool.limits is None:
            limits = limits._replace(barred=limits.barred | picked)
            free = ~limits.barred
        else:
            free = allowed(torch, limits := after(limits, picked), picks.shape[1] + 1)
        response, reward = torch.zeros_like(action, dtype=torch.float32), None
        if self.respond is not None:
            lists = requests.pick(picks, torch.ones_like(picks, dtype=torch.bool))
            response, reward = self.respond(lists, state.responses, rng)
        state = _Partial(requests, limits, picks, torch.cat([state.responses, response[:, None]], 1))
        return Step(
            state, Seen(action, response), free, reward, (requests.length == picks.shape[1]) | ~free.any(1)
        )


def simulated(chances: Chances, *, expected: bool = False) -> Respond:
    """Draw the response 0, 1, ... from `chances` [B, L]. With `expected`, its mean is paid in its place."""

    def respond(lists: Lists, earlier: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        weights = chances(lists, earlier)
        response = draw(weights, rng).float()
        return response, weights @ torch.arange(weights.shape[1]).to(weights) if expected else response

    return respond


def as_recorded(lists: Lists, earlier: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """`Respond` with the clicks that the pool holds."""
    return lists.clicks[:, -1], lists.clicks[:, -1]


def lists_of(episodes: Episodes) -> Lists:
    requests: Requests = episodes.problems
    return Lists(requests.pool, requests.start[episodes.problem, None] + episodes.actions, episodes.valid)


def requests_of(episodes: Episodes) -> Requests:
    """Each episode's own."""
    return take(episodes.problems, episodes.problem)


def logged_episodes(requests: Requests, *, feedback: bool) -> Episodes:
    """What a rollout would record if it took the logged order and was paid the real responses."""
    actions, valid = requests.logged_actions(requests.length)
    clicks, present = requests.pick(actions, valid).clicks, requests.candidates().valid
    taken = one_hot(actions, present.shape[1])
    legal = (present[:, None] & (taken.cumsum(1) == taken)) | ~valid[..., None]
    seen = Seen(*(pad(steps[:, :-1], (1, 0)) * valid for steps in (actions, clicks * feedback)))
    return Episodes(
        problems=requests,
        problem=torch.arange(len(requests), device=actions.device),
        obs=seen,
        legal=legal,
        actions=actions,
        logprobs=torch.zeros_like(clicks),
        rewards=clicks,
        values=None,
        valid=valid,
        truncated=torch.zeros_like(valid[:, 0]),
        bootstrap=torch.zeros_like(clicks[:, 0]),
        temperature=1.0,
    )


@dataclass(frozen=True)
class Attempts:
    """`count` different tries at each request, for the evaluator to pick from. The first is greedy.

    The others centre the free candidates' scores, divide them by their norm, and sample at a
    temperature of 0.1. Their noise is fixed, so a request gets the same list in any batch.
    """

    count: int
    temperature = 1.0

    def __call__(self, turn: Turn, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        assert turn.legal is not None
        scores = turn.logits * turn.legal
        centred = (scores - scores.sum(1, keepdim=True) / turn.legal.sum(1, keepdim=True)) * turn.legal
        spread = torch.nn.functional.normalize(centred) / SPREAD_TEMPERATURE
        attempt = turn.rows % self.count
        noise = torch.from_numpy(gumbel(turn.t, scores.shape[1], self.count)).to(scores)[attempt]
        action = legal_logits(spread + noise, turn.legal).argmax(1)
        logprob = log_probabilities(spread, turn.legal, 1).gather(1, action[:, None])[:, 0]
        return action, logprob * (attempt > 0)


@lru_cache(maxsize=256)
def gumbel(step: int, candidates: int, attempts: int) -> NDArray[np.float64]:
    """The noise of each attempt at each candidate, [attempts, candidates]."""
    noise = np.random.default_rng(step).gumbel(size=(candidates, attempts))
    noise[:, 0] = 0
    return noise.T


def users_simulator(name: str, timeout: float | None = None) -> Chances:
    function = watched(import_object(name), f"the simulator {name}", timeout)

    def chances(lists: Lists, earlier: Tensor) -> Tensor:
        names, rows = lists.pool.names, lists.rows.cpu().numpy()
        assert names is not None
        items = names["item"].gather(rows.ravel()).to_numpy().reshape(rows.shape)
        try:
            result = function(
                names["list"].gather(rows[:, 0]).to_numpy(), items, earlier.long().cpu().numpy()
            )
            found = np.asarray(result, dtype=np.float64)
        except PlayoutError:
            raise
        except FAILURES as error:
            first = brief(names["list"][int(rows[0, 0])])
            raise RewardError(
                f"{name} raised {describe(error)} for a batch that starts with list {first}"
            ) from error
        table = np.stack([1 - found, found], 1) if found.ndim == 1 else found
        shaped = table.ndim == 2 and len(table) == len(rows)
        if not (shaped and (table >= 0).all() and np.allclose(table.sum(1), 1, atol=1e-3)):
            raise InputError(
                f"{name} should return the chance of a click, [{len(rows)}], or of each response from 0 up, "
                f"[{len(rows)}, levels] with rows that add up to 1; found {brief(found.tolist())}"
            )
        return torch.from_numpy(table).float().to(lists.rows.device)

    return chances
