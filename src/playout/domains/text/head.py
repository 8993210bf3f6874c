"""From hidden states to the log-probabilities of chosen tokens, a few rows at a time.

The logits of a whole batch would be the largest tensor in training. Here they never exist together.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from playout.core.choose import MIN_TEMPERATURE, log_probabilities
from playout.domains.text.packing import ROW_STEP, matmul

Head = Callable[[Tensor], Tensor]
"""Hidden states [N, H] to logits [N, V]."""

# On the CPU, 16 MB: the allocator reuses blocks of that size, but asks the system anew for larger ones.
_LOGITS_AT_ONCE = {"cpu": 2**22, "other": 2**26}


def score_tokens(
    head: Head, hidden: Tensor, tokens: Tensor, temperature: float, vocabulary: int, frozen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The log-probability of each of `tokens` [N], and the entropy of the distribution it came from.

    Each chunk's logits are computed again in the backward pass. That is saved if the head is
    linear and its matrix [V, H] is given as `frozen`, but then the entropy has no gradient.
    """
    size = max(_LOGITS_AT_ONCE["cpu" if hidden.is_cpu else "other"] // vocabulary, 1)
    size -= size % ROW_STEP if size > 2 * ROW_STEP else 0
    parts = []
    for states, chosen in zip(hidden.split(size), tokens.split(size), strict=True):
        if not torch.is_grad_enabled():
            parts.append(_score(head, states, chosen, temperature)[:2])
        elif frozen is None:
            parts.append(
                checkpoint(lambda *a: _score(*a)[:2], head, states, chosen, temperature, use_reentrant=False)
            )
        else:
            parts.append(_score_with_slope(head, states, chosen, temperature, frozen))
    logprobs, entropies = zip(*parts, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _score(head: Head, hidden: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    logp = log_probabilities(head(hidden), None, temperature)
    p = logp.exp()
    return logp.gather(1, tokens[:, None])[:, 0], -torch.einsum("nv,nv->n", p, logp), p


def _score_with_slope(
    head: Head, hidden: Tensor, tokens: Tensor, temperature: float, matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """∂ log p(a) / ∂h = (W_a − Σ_v p_v·W_v) / temperature, which is small enough to keep."""
    with torch.no_grad():
        logprobs, entropy, p = _score(head, hidden, tokens, temperature)
        slope = (matrix[tokens] - matmul(p, matrix)) / max(temperature, MIN_TEMPERATURE)
    return logprobs + ((hidden - hidden.detach()) * slope).sum(1), entropy
