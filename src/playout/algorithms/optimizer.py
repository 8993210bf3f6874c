"""Adam on a module, with what every gradient algorithm needs around it.

That is a linear schedule, clipping, micro-batches, the mean over ranks, and a refusal to apply
anything that is not finite.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from playout.core.backend import CPU, Backend, placed_like, whole, without_dropout
from playout.core.types import Episodes, Metrics, Scores, State, Stateful
from playout.errors import InputError, NonFiniteError

Terms = Callable[[Scores, Tensor], dict[str, Tensor]]
"""Given the scores of some rows of a batch, the [rows, T] terms of a loss and of its diagnostics."""
Splitter = Callable[[Episodes, Tensor], Sequence[Tensor]]
"""Cuts some rows of a batch into micro-batches."""


@dataclass
class Optimizer(Stateful):
    module: Any
    """A `torch.nn.Module`, which `descend` needs to be a policy too."""
    learning_rate: float
    _: KW_ONLY
    backend: Backend = CPU
    decay_over: int | None = None
    """The number of updates over which the rate falls linearly to zero. None keeps it constant."""
    max_grad_norm: float | None = 1.0
    epsilon: float = 1e-8
    tensorflow_epsilon: bool = False
    """Add ε before the bias correction, as TensorFlow 1 did. It damps the first few hundred steps."""
    micro_batch: int | Splitter | None = None
    """The most rows to score at once. Their gradients add up to the whole batch's."""
    together: int = 1
    """Ranks take whole runs of this many rows, as a loss over pairs needs. So must `micro_batch`."""

    def __post_init__(self) -> None:
        self.parameters = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise InputError("the policy has no parameter to train")
        without_dropout(self.module)
        fused = all(p.is_contiguous() for p in self.parameters.values())
        self.adam = torch.optim.Adam(self.parameters.values(), fused=fused)
        self.steps = 0

    def rate(self, update: int) -> float:
        return self.learning_rate * (max(1 - update / self.decay_over, 0) if self.decay_over else 1)

    @torch.no_grad()
    def step(self, update: int) -> Metrics:
        """Apply the ranks' mean gradients so far, at the rate for `update`, and clear them."""
        self.backend.average_gradients([*self.parameters.values()])
        grads = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        norm = whole(nn.utils.get_total_norm(grads.values()))
        if not norm.isfinite():
            worst = max(grads, key=lambda name: whole(grads[name]).abs().nan_to_num(torch.inf).max().item())
            raise NonFiniteError(f"the gradient of {worst} is not finite, though the loss is")
        if self.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self.max_grad_norm, norm)

        self.steps += 1
        [group] = self.adam.param_groups
        correction = (1 - group["betas"][1] ** self.steps) ** 0.5 if self.tensorflow_epsilon else 1
        group.update(lr=self.rate(update), eps=self.epsilon / correction)
        self.adam.step()
        for parameter in self.parameters.values():
            parameter.grad = None
        return {"grad_norm": norm.item(), "learning_rate": group["lr"]}

    def descend(
        self,
        episodes: Episodes,
        terms: Terms,
        update: int,
        divisor: float | None = None,
        only: Tensor | None = None,
    ) -> Metrics:
        """Take one step down the `total_loss` of `terms`, and return each term's mean over the valid steps.

        The loss is summed over the valid steps and divided by `divisor`, by default their number.
        If `only` some rows have a gradient, the others are not scored, and are left out of the means.
        """
        divisor, ranks = divisor or float(episodes.valid.sum()), self.backend.ranks
        scored = episodes if only is None else episodes.select(only)
        steps, means = float(scored.valid.sum()), defaultdict[str, float](float)
        for rows, part, counts in self._micro_batches(scored):
            by_step = terms(self.module.score(part), rows if only is None else only[rows])
            sums = {name: term.where(part.valid & counts, 0).sum() for name, term in by_step.items()}
            (total_loss(sums) / (divisor / ranks.count)).backward()
            for name, total in sums.items():
                means[name] += total.item() / steps
        return ranks.summed(means) | self.step(update)

    @torch.no_grad()
    def scores(self, episodes: Episodes, score: Callable[[Episodes], Scores] | None = None) -> Scores:
        """What the policy, or else `score`, makes of `episodes`, found a micro-batch at a time."""
        score = score or self.module.score
        passes = [((rows, *score(part)), counts) for rows, part, counts in self._micro_batches(episodes)]
        own = tuple(found for found, counts in passes if counts)
        rows, *columns = zip(*(part for each in self.backend.from_all(own) for part in each), strict=True)
        order = torch.cat(rows).argsort()
        return Scores(*(torch.cat(parts)[order] for parts in columns if parts[0] is not None))

    def _micro_batches(self, episodes: Episodes) -> Iterator[tuple[Tensor, Episodes, bool]]:
        """This rank's share. A problem's episodes stay together, so that a policy can share work on them.

        Ranks that shard a model must pass through it equally often. One that is short of
        micro-batches therefore repeats an episode, and marks it as one that does not count.
        """
        backend, size = self.backend, self.micro_batch or len(episodes)
        if isinstance(size, int) and size >= len(episodes) and backend.ranks.count == 1:
            yield torch.arange(len(episodes), device=episodes.valid.device), episodes, True
            return
        order, parts = episodes.problem.argsort(stable=True), list[Tensor]()
        if len(own := backend.own_rows(order.view(-1, self.together)).flatten()):
            parts += own.split(size) if isinstance(size, int) else size(episodes, own)
        passes = max(backend.ranks.gather(len(parts))) if backend.shard else len(parts)
        for index, rows in enumerate(parts + [order[: self.together]] * (passes - len(parts))):
            yield rows, episodes.select(rows), index < len(parts)

    def state_dict(self) -> State:
        moments = {name: self.adam.state[p] for name, p in self.parameters.items() if p in self.adam.state}
        return {"weights": self.module.state_dict(), "moments": moments, "steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        self.module.load_state_dict(state["weights"])
        places = {name: place for place, name in enumerate(self.parameters)}
        moments = {
            places[name]: {key: placed_like(x, self.parameters[name]) for key, x in found.items()}
            for name, found in state["moments"].items()
        }
        self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})
        self.steps = state["steps"]


def total_loss(terms: dict[str, Tensor]) -> Tensor:
    """The sum of the scalars named `loss` or `loss/...`, which must be finite."""
    losses = {name: term for name, term in terms.items() if name.partition("/")[0] == "loss"}
    total = torch.stack([*losses.values()]).sum()
    if not total.isfinite():
        causes = ", ".join(f"{name} is {term.item():g}" for name, term in losses.items())
        raise NonFiniteError(f"the loss is not finite: {causes}")
    return total


def evenly(episodes: Episodes) -> Tensor:
    """[B, 1]: weights that make a mean over the valid steps count each episode alike."""
    lengths = episodes.lengths[:, None]
    return lengths.sum() / (len(lengths) * lengths)


def observe(policy: object, played: Episodes | None) -> Metrics:
    """End an update in which `played` were sampled, and return their statistics.

    Only now may a policy with an `observe` method adapt to them (as by rescaling its
    inputs): any earlier, it would score them otherwise than it played them.
    """
    if played is None:
        return {}
    if hasattr(policy, "observe"):
        policy.observe(played)
    return statistics([played])


def statistics(batches: Sequence[Episodes]) -> Metrics:
    returns, lengths = (torch.cat(x) for x in zip(*((b.returns, b.lengths) for b in batches), strict=True))
    return {"return": returns.mean().item(), "length": lengths.float().mean().item()}


def average(metrics: Sequence[Metrics]) -> Metrics:
    return {name: fmean(each[name] for each in metrics) for name in (metrics[0] if metrics else ())}
