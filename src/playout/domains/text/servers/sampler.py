"""Sampling on vLLM servers: `rollout` for a language model, on weights that are sent there as files.

Under torchrun every rank makes the same calls and gets all the episodes. Only the leader talks to
the servers, and each rank rewards a share. Each prompt is one request with a seed of its own, so
the episodes depend neither on the number of servers nor on the number of ranks.
"""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from multiprocessing.pool import AsyncResult
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from playout.core.backend import Backend, whole
from playout.core.choose import Choose, Greedy
from playout.core.collectors import Rollout
from playout.core.types import Episodes, Reward
from playout.domains.text.data.queries import Query
from playout.domains.text.models import quiet
from playout.domains.text.servers.client import Response, Server, address
from playout.domains.text.task import TextRollout, TextTask, episodes_of, notes
from playout.domains.text.tuned import TunedModel
from playout.errors import InputError, UnavailableError
from playout.io.files import system_errors
from playout.parallel.ranks import derive_seed
from playout.parallel.threads import at_once
from playout.trainer.play import Player

Drawn = list[Tensor]
"""Tokens and their log-probabilities, each [B, horizon]."""


def weights_to_send(tuned: TunedModel) -> dict[str, Tensor]:
    """The adapters, or else the whole model. Every rank calls this, to gather shards for the leader."""
    model, weights = tuned.adapters.wrapper if tuned.adapters else tuned.policy.model, {}
    own = {name for name, _ in chain(model.named_parameters(), model.named_buffers())}  # a tied weight once
    for name, part in model.state_dict().items():
        if name in own and (".lora_" in name or not tuned.adapters):
            weight = whole(part.to(tuned.backend.dtype) if part.ndim > 1 else part)
            if tuned.backend.ranks.leads:
                weights[name] = weight.cpu()
    return weights


class ServerSampler:
    """Each call sends the weights of `tuned` to the servers, and gives a `rollout` that plays them there."""

    def __init__(self, urls: Sequence[str], backend: Backend, tuned: TunedModel | None) -> None:
        self.servers = [Server(url) for url in dict.fromkeys(map(address, urls))]
        self.backend, self.tuned, self.on_leader = backend, tuned, backend.ranks.on_leader
        self.folder: Path | None = None
        self.requests: AsyncResult[list[Any]] | None = None
        self.checked = False
        self.room: float = math.inf
        """The most tokens that every server takes, once they are checked."""
        self.tied: dict[str, str] = {}
        """The tied weights that are sent too, and what each is tied to."""

    def __call__(self) -> Rollout:
        if self.tuned:
            self.on_leader(partial(self._send, self.tuned, weights_to_send(self.tuned)))
        return TextRollout(self._draw, self.shared)

    def untuned(self) -> Rollout:
        """The sampler of the initial model."""
        self.on_leader(lambda: at_once([server.restore for server in self.servers]).get())
        return TextRollout(self._draw, self.shared)

    def untie(self, untuned: PreTrainedModel) -> None:
        """From now on send a tied output layer too. On a CPU, vLLM has a copy that only this renews.

        It cannot be done for all, since some of vLLM's models refuse a weight of that name.
        """
        self.tied, self.untuned_tied = untuned.all_tied_weights_keys, tempfile.TemporaryDirectory()
        self._write_tied(Path(self.untuned_tied.name), untuned.state_dict())
        for server in self.servers:
            server.untuned_parts = [self.untuned_tied.name]

    def serving(self, player: Player, untuned: bool = False) -> Player:
        """`player` samples here, and the servers are left as they were found once it is dropped."""
        if player.config.workers > 1 or player.config.scheduler or player.backend.ranks.count > 1:
            raise InputError(
                "--server takes the place of --workers, --scheduler and torchrun; leave them out"
            )
        player.sampler = self.untuned if untuned else self
        weakref.finalize(player, self.close)
        return player

    def close(self) -> None:
        """Leave the servers that still answer as they were found."""
        for server in self.servers:
            with suppress(UnavailableError):
                server.restore()
        self._remove_folder()

    def begin(
        self, task: TextTask, queries: list[Query], counts: list[int], choose: Choose, seed: int
    ) -> Callable[[], Drawn]:
        """Set the servers to work, in turn a prompt each. The result waits for them."""
        temperature, servers = 0.0 if isinstance(choose, Greedy) else choose.temperature, self.servers
        calls = [
            partial(
                servers[n % len(servers)].complete, task, x.tokens, count, temperature, derive_seed(seed, n)
            )
            for n, (x, count) in enumerate(zip(queries, counts, strict=True))
        ]
        self.requests = requests = at_once(calls if self.backend.ranks.leads else [])
        return partial(self.on_leader, lambda: _padded([*chain(*requests.get())], task.horizon, temperature))

    def episodes(
        self, task: TextTask, queries: list[Query], counts: list[int], drawn: Drawn, choose: Choose
    ) -> Episodes:
        device = self.backend.device
        problem = torch.repeat_interleave(torch.tensor(counts, device=device))
        tokens, logprobs = (x.to(device) for x in drawn)
        return episodes_of(task, queries, problem, tokens, logprobs, choose.temperature)

    @torch.no_grad()
    def shared(self, reward: Reward, episodes: Episodes) -> Tensor:
        """Each rank rewards some of the episodes that all have, and tells the others what it noted."""
        own = self.backend.own_rows(torch.arange(len(episodes.problems), device=self.backend.device))
        mine = episodes.select(torch.isin(episodes.problem, own).nonzero()[:, 0])
        found = self.backend.from_all((reward(mine) if len(mine) else torch.empty(0), notes(mine)))
        notes(episodes)[:] = [note for _, noted in found for note in noted]
        return torch.cat([rewards for rewards, _ in found])

    def _draw(
        self, task: TextTask, queries: list[Query], counts: list[int], choose: Choose, rng: torch.Generator
    ) -> Episodes:
        seed = int(torch.randint(2**62, (), generator=rng, device=rng.device))
        return self.episodes(task, queries, counts, self.begin(task, queries, counts, choose, seed)(), choose)

    def _send(self, tuned: TunedModel, weights: dict[str, Tensor]) -> None:
        if self.requests:
            self.requests.wait()  # no response may be half of one policy and half of another
        if tuned.adapters:
            at_once([server.restore for server in self.servers]).get()
        self._remove_folder()
        self.folder = folder = Path(tempfile.mkdtemp(prefix="playout-"))
        with quiet(), system_errors(folder):
            self._write_tied(folder, weights)
            tuned.write(folder, weights)
        load = Server.load_adapter if tuned.adapters else Server.load_weights
        at_once([partial(load, server, folder) for server in self.servers]).get()

    def _write_tied(self, folder: Path, weights: dict[str, Tensor]) -> None:
        if self.tied:
            save_file({name: weights[to] for name, to in self.tied.items()}, folder / "tied.safetensors")

    def _remove_folder(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def _padded(responses: list[Response], horizon: int, temperature: float) -> Drawn:
    tokens = torch.tensor([x.tokens + [0] * (horizon - len(x.tokens)) for x in responses])
    logprobs = torch.tensor([x.logprobs + [0.0] * (horizon - len(x.logprobs)) for x in responses])
    return [tokens, logprobs if temperature else torch.zeros_like(logprobs)]  # a greedy choice is certain
