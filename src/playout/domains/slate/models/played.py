"""Serving a generator, which takes torch: rollouts for a batch, and the NumPy twin for a lone request."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from playout.algorithms.q import at, q_values
from playout.core.backend import limited_threads, pick_device, seeded_globals
from playout.core.batch import take, to_device
from playout.core.choose import Greedy
from playout.core.episodes import best_attempts
from playout.core.rollout import rollout
from playout.core.types import Episodes
from playout.domains.slate.data.requests import Pool, Requests, Side
from playout.domains.slate.data.rules import Limits, allowed
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.models.generator import Generator, Networks, Shape, make_networks
from playout.domains.slate.models.numpy_twin import NumpyReranker
from playout.domains.slate.models.served import Batch, Picked, picked
from playout.domains.slate.task import Attempts, Seen, SlateTask, as_recorded, lists_of
from playout.errors import InputError
from playout.trainer.storage import load_state, load_weights

_ROWS = 10_000  # candidates ranked at once


@dataclass
class Played:
    networks: Networks
    device: torch.device
    twin: NumpyReranker | None

    @property
    def reads(self) -> str | None:
        return None if self.networks.evaluator else "click"

    def __call__(self, batch: Batch, k: int, best_of: int, backfill: bool) -> Iterator[Picked]:
        if best_of > 1 and self.networks.evaluator is None:
            raise InputError("best_of needs a click model to pick a list, and a slate online run has none")
        count, entry = torch.from_numpy(batch.count), torch.arange(len(batch.items[0]))
        clicks = (
            torch.zeros(len(entry)) if batch.extra is None else torch.tensor(batch.extra).nan_to_num().float()
        )
        items, users = (Side(entry, *map(torch.from_numpy, side)) for side in (batch.items, batch.users))
        limits = batch.limits and Limits(*map(torch.from_numpy, batch.limits))
        pool = Pool(items, users, clicks, entry, limits=limits)
        requests = Requests(pool, count.cumsum(0) - count, count, count.clamp(max=k), count * 0, count * 0)
        with limited_threads(1), torch.inference_mode():
            if self.twin is not None and len(requests) == 1 and not (limits or backfill):
                picks, scores = self.twin(pool, int(requests.length), best_of)
                return iter([Picked(picks, np.arange(len(picks)), scores, picks[:0], picks[:0])])
            return iter(
                [self._picked(part, k, best_of, backfill) for part in _parts(requests, _ROWS // best_of)]
            )

    def _picked(self, requests: Requests, k: int, best_of: int, backfill: bool) -> Picked:
        """A request with nothing allowed is not played. The backfill goes by the first step's scores."""
        limits, spare = requests.limits(k), None
        playable = allowed(torch, limits, 1).any(1)
        picks = torch.zeros(len(requests), int(requests.length.max()), dtype=torch.int64)
        valid, scores = picks > 0, picks.float()
        if playable.any():
            episodes = self._play(take(requests, playable.nonzero()[:, 0]), k, best_of)
            for ours, theirs in (
                (picks, episodes.actions),
                (valid, episodes.valid),
                (scores, self._scores(episodes)),
            ):
                ours[playable, : theirs.shape[1]] = theirs.cpu()
        if backfill:
            policy, there = self.networks.policy, to_device(requests, self.device)
            first = policy.step(policy.begin(there), Seen(there.start * 0, there.start * 0.0))[0]  # type: ignore[arg-type]
            spare = np.where(limits.barred.numpy(), -np.inf, first.logits.cpu().numpy())
        return picked(requests.start.numpy(), picks.numpy(), valid.numpy(), scores.numpy(), spare)

    def _play(self, requests: Requests, k: int, best_of: int) -> Episodes:
        policy, evaluator = self.networks
        rng = torch.Generator(self.device)
        if evaluator is None:
            return rollout(SlateTask(k, as_recorded), policy, requests, rng=rng, choose=Greedy())
        episodes = rollout(
            SlateTask(k),
            policy,
            requests,
            rng=rng,
            choose=Attempts(best_of) if best_of > 1 else Greedy(),
            samples=best_of,
            reward=lambda played: evaluator.expected(lists_of(played)).mean(0),
        )
        return best_attempts(episodes, best_of) if best_of > 1 else episodes

    def _scores(self, episodes: Episodes) -> torch.Tensor:
        """The evaluator's expected response to each pick or, with no evaluator, the policy's own score."""
        if self.networks.evaluator is not None:
            return episodes.rewards
        scores = self.networks.policy.score(episodes)
        return at(q_values(scores, episodes), episodes.flatten(episodes.actions), episodes)


def _parts(requests: Requests, rows: int) -> list[Requests]:
    """Batches of about `rows` candidates with their padding. Requests of a like size go together."""
    if len(requests) * int(requests.count.max()) <= rows:
        return [requests]
    sizes, order = requests.count.sort(stable=True)
    _, counts = (sizes.cumsum(0) // max(rows, 1)).unique(return_counts=True)
    return [take(requests, part) for part in order.split(counts.tolist())]


def _modules(networks: Networks) -> nn.Module:
    policy, evaluator = networks
    return nn.ModuleDict({"policy": policy} | ({"evaluator": evaluator.model} if evaluator else {}))


def generator_state(shape: Shape, networks: Networks, best_of: int) -> dict[str, object]:
    return {"shape": asdict(shape), "best_of": best_of, "weights": _modules(networks).state_dict()}


def load_generator(path: Path, schema: Schema, device: str) -> Played:
    state, place = load_state(path, "reranker"), pick_device(device)
    shape = Shape(**state["shape"])
    with seeded_globals(0):  # so that the caller's own random numbers are not disturbed
        networks = make_networks(schema, shape)
    load_weights(_modules(networks).eval(), state["weights"], path)
    (policy, evaluator), twin = networks, None
    if isinstance(policy, Generator) and evaluator is not None and shape.evaluator != "transformer":
        twin = NumpyReranker(policy, evaluator.model, schema.comparable)
    _modules(networks).to(place)
    return Played(networks, place, twin)
