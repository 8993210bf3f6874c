"""Finding out, before any work is done, whether servers sample from the model that is meant."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from playout.core.choose import Choose, Greedy, Sample
from playout.core.collectors import Sampler
from playout.domains.text.data.queries import Query
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.servers.client import Server
from playout.domains.text.servers.sampler import ServerSampler
from playout.domains.text.task import TextTask
from playout.domains.text.tuned import TunedModel
from playout.errors import InputError, UnavailableError
from playout.trainer.play import Player

_TOKENS, _LENGTH = 64, 8
_PROBE = Sample(1.5)
"""Not 1, to tell whether the log-probabilities that come back have the temperature in them."""
_NOISE = 0.1
"""In the adapters: it changes the model beyond doubt, and does not wreck it."""
_LARGEST_GAP = 0.15
"""Of the mean |Δ log p|. Half precision on both sides stays well under it."""


def check_player(sampler: ServerSampler, initial: LanguagePolicy, player: Player) -> None:
    check_servers(sampler, initial, cast(TextTask, player.setup.task), player.setup.test, player.choose)


def check_servers(
    sampler: ServerSampler,
    initial: LanguagePolicy,
    task: TextTask,
    queries: Sequence[Query],
    choose: Choose,
) -> None:
    """Compare each server with `initial` on a few tokens, and then with the tuned model, if any."""
    if not isinstance(choose, Greedy) and choose.temperature and not 0.01 <= choose.temperature <= 2:
        raise InputError(f"vLLM samples at temperatures from 0.01 to 2, found {choose.temperature}")
    tuned = sampler.tuned
    model = tuned.config.model if tuned else str(initial.model.name_or_path)
    rank = f" --lora-rank {tuned.config.lora_rank}" if tuned else ""
    advice = f"Start it with: playout text serve {model}{rank}"
    needed = max(len(query.tokens) for query in queries) + task.horizon
    probe = TextTask(min(task.horizon, _LENGTH))

    def inspect(server: Server) -> None:
        if server.card.max_model_len < needed:
            raise InputError(
                f"{server.url} has room for {server.card.max_model_len} tokens, but a prompt and its "
                f"response may take {needed}; raise its --max-model-len, or lower --query-length"
            )
        if tuned and not tuned.adapters:  # a run that was killed may have left its weights there
            server.reloaded = True

    def compare(policy: LanguagePolicy, weights: Sampler, name: str) -> None:
        gaps = sampler.on_leader(_gaps(sampler, weights, policy, probe, queries[0]).tolist)
        roots = sampler.on_leader(lambda: [server.card.root for server in sampler.servers])
        for server, root, (gap, raw) in zip(sampler.servers, roots, gaps, strict=True):
            if policy is initial and raw < min(gap, _LARGEST_GAP):
                raise UnavailableError(f"{server.url} was started without --logprobs-mode processed_logprobs")
            if not gap < _LARGEST_GAP:
                raise UnavailableError(
                    f"{server.url} serves {root}, and does not sample as {name} does: "
                    f"their log-probabilities differ by {gap:.2f} a token"
                )

    with closing(sampler):
        with _refusing(advice):
            sampler.on_leader(lambda: [*map(inspect, sampler.servers)])
            compare(initial, sampler.untuned, model)
        if tuned:
            advice = f"It must be able to read {tempfile.gettempdir()} (TMPDIR). {advice}"
            with _refusing(advice), _altered(tuned):
                try:
                    compare(tuned.policy, sampler, "the tuned model")
                except UnavailableError:
                    if tuned.adapters or not initial.model.all_tied_weights_keys:
                        raise
                    sampler.untie(initial.model)
                    compare(tuned.policy, sampler, "the tuned model")
    sampler.room = sampler.on_leader(lambda: min(server.card.max_model_len for server in sampler.servers))
    sampler.checked = True


@contextmanager
def _altered(tuned: TunedModel) -> Iterator[None]:
    """An untrained policy is the server's own model, so it would pass even if its weights had no effect."""
    model, rng = tuned.policy.model, tuned.backend.rng(0)
    adapters = [x for name, x in model.named_parameters() if ".lora_B." in name]
    kept = {x: x.data for x in adapters or [model.get_output_embeddings().weight]}
    for weight, own in kept.items():
        weight.data = torch.empty_like(own).normal_(0, _NOISE, generator=rng) if adapters else own / 2
    try:
        yield
    finally:
        for weight, own in kept.items():
            weight.data = own


def _gaps(
    sampler: ServerSampler, weights: Sampler, policy: LanguagePolicy, task: TextTask, query: Query
) -> Tensor:
    """[servers, 2]: the mean |Δ log p| from `policy` at the probe's temperature, and at 1."""
    count, rng = len(sampler.servers), sampler.backend.rng(0)
    drawn = weights()(task, policy, [query] * count, rng=rng, choose=_PROBE, samples=_TOKENS // task.horizon)
    vocabulary = policy.model.config.get_text_config().vocab_size  # another model's may be larger
    known = replace(drawn, actions=drawn.actions.clamp(max=vocabulary - 1))
    own = torch.stack([policy.logprobs(known), policy.logprobs(replace(known, temperature=1.0))])
    return (own - drawn.logprobs).abs().view(2, count, -1).mean(2).T


@contextmanager
def _refusing(advice: str) -> Iterator[None]:
    """At the start, a server that cannot be used is bad input."""
    try:
        yield
    except UnavailableError as error:
        raise InputError(f"{error}. {advice}") from error.__cause__
