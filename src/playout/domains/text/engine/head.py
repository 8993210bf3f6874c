"""From hidden states to logits, and to the log-probabilities of chosen tokens a few rows at a time.

The logits of a whole batch would be the largest tensor in training. Here they never exist together.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from playout.core.choose import MIN_TEMPERATURE, log_probabilities
from playout.domains.text.engine.layers import ROW_STEP, product

# On the CPU, 32 MB: the allocator reuses blocks of that size, but asks the system anew for larger ones.
_LOGITS_AT_ONCE = {"cpu": 8_000_000, "other": 2**26}
_STRIP = 8


@dataclass(frozen=True)
class Head:
    """logits = cap·tanh(scale·layer(h) / cap)"""

    layer: nn.Linear | None
    """None for a model that does something else. Its states then end with its own logits."""
    width: int
    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, states: Tensor) -> Tensor:
        """[N, H] to float32 [N, V]."""
        if self.layer is None:
            return states[:, self.width :].float()
        return self.finish(self.layer(states).float())

    def finish(self, logits: Tensor) -> Tensor:
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def score(
        self, states: Tensor, tokens: Tensor, temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each of `tokens` [N], and the entropy of the distribution it came from.

        Each chunk's logits are computed again in the backward pass, unless the layer is frozen
        and the entropy needs no gradient.
        """
        size = max(_LOGITS_AT_ONCE["cpu" if states.is_cpu else "other"] // self.vocabulary, 1)
        size -= size % ROW_STEP if size > ROW_STEP else 0
        frozen = self.layer is not None and not self.layer.weight.requires_grad
        parts = []
        for chunk in zip(states.split(size), tokens.split(size), strict=True):
            if not torch.is_grad_enabled():
                parts.append(self._score_in_strips(self(chunk[0]), chunk[1], temperature))
            elif frozen and not entropy_gradient:
                parts.append(self._score_with_slope(*chunk, temperature))
            else:
                parts.append(checkpoint(self._score, *chunk, temperature, use_reentrant=False))
        return _joined(parts)

    def _score(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        return _figures(self(states), tokens, temperature)[:2]

    def _score_with_slope(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """∂ log p(a) / ∂h = Σ_v (1[v = a] − p_v)·∂logit_v/∂h / temperature, which is small enough to keep."""
        assert self.layer is not None
        with torch.no_grad():
            logprobs, entropy = self._score_in_strips(
                logits := self(states), tokens, temperature, overwrite=True
            )
            slope = product(logits, self.layer.weight.T).float() * (
                -self.scale / max(temperature, MIN_TEMPERATURE)
            )
        return logprobs + ((states - states.detach()) * slope).sum(1), entropy

    def _score_in_strips(
        self, logits: Tensor, tokens: Tensor, temperature: float, overwrite: bool = False
    ) -> tuple[Tensor, Tensor]:
        """A strip stays in a CPU's cache. `overwrite` turns the logits into (p_v − 1[v = a])·∂cap."""
        size, parts = _STRIP if logits.is_cpu else len(logits), []
        for strip, chosen in zip(logits.split(size), tokens.split(size), strict=True):
            logprobs, entropy, p = _figures(strip, chosen, temperature)
            parts.append((logprobs, entropy))
            if overwrite:
                p[torch.arange(len(p), device=p.device), chosen] -= 1
                strip.copy_(p * (1 - (strip / self.cap).square()) if self.cap else p)
        return _joined(parts)


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    logprobs, entropies = zip(*parts, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _figures(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(logits.device.type, enabled=False):
        logp = log_probabilities(logits, None, temperature)
        p = logp.exp()
        return logp.gather(1, tokens[:, None])[:, 0], -(p * logp).sum(1), p
