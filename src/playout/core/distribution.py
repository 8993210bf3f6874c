"""The one definition of how logits become probabilities, shared by acting and by scoring."""

import torch
from torch import Tensor

MIN_TEMPERATURE = 1e-10


def legal_logits(logits: Tensor, legal: Tensor | None) -> Tensor:
    """`logits` in at least single precision, and minus infinity where an action is not legal."""
    if logits.dtype not in (torch.float32, torch.float64):
        logits = logits.float()
    return logits if legal is None else logits.masked_fill(~legal, -torch.inf)


def log_probabilities(logits: Tensor, legal: Tensor | None, temperature: float) -> Tensor:
    """log softmax(logits / temperature) over the legal actions, [N, A]."""
    logits = legal_logits(logits, legal)
    if temperature != 1:
        # Subtracting first keeps a tiny temperature from overflowing.
        logits = (logits - logits.detach().amax(-1, keepdim=True)) / max(temperature, MIN_TEMPERATURE)
    if logits.shape[-1] < 16 and len(logits) > 256:
        # The CPU kernel vectorises along the last axis, so a short one is several times slower.
        return logits.T.log_softmax(0).T
    return logits.log_softmax(-1)
