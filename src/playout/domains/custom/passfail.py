"""What a user says about a task that is judged by a verifier."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

P = TypeVar("P")
Tokens = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class PassFail(Generic[P]):
    """Problems, a vocabulary and a verifier: `playout task train` makes the task and the policy.

    A problem is any object. Every function must give the same answer each time it is asked.
    """

    train: Sequence[P]
    """The problems to learn from."""
    dev: Sequence[P]
    """The problems that select the policy to keep."""
    test: Sequence[P]
    """The problems that results are reported on."""
    context: Callable[[P], str | Sequence[str]] | None = None
    """What the policy reads of a problem: its words, or a text that is split at white space."""
    numbers: Callable[[P], Iterable[float]] | None = None
    """Numbers that the policy is told, as many for each problem, with the words or in their place."""
    vocabulary: Sequence[str]
    """The tokens that the policy may write. Action i is token i."""
    max_length: int
    """The most tokens in a sequence."""
    verify: Callable[[P, Tokens], bool]
    """Whether a finished sequence solves a problem. Its verdicts are cached."""
    check: Callable[[P, Tokens], bool | None] | None = None
    """A held-out check, which tells a right sequence from a lucky one. It is only ever used to report."""
    stop: str | Collection[str] = ()
    """The token, or tokens, that finish a sequence. If there are any, each sequence ends in one."""
    legal: Callable[[P, Tokens], Iterable[str]] | None = None
    """The tokens that may follow those written so far. If there are none, the sequence is over."""
    solutions: Callable[[P], Iterable[Sequence[str]]] | None = None
    """Sequences already known to solve a training or dev problem."""
    features: Callable[[P, Tokens], Sequence[float]] | None = None
    """What an auxiliary reward may know of a sequence. By default, its n-grams beside the context's."""
    gold: Callable[[P], Sequence[str] | None] | None = None
    """The sequence that a problem really means, if that is known. It is only ever used to report."""
    network: Callable[[int], Any] | None = None
    """Given how many word numbers there are, makes a `torch.nn.Module` to use in place of the default.

    Its `encode(words, numbers)` returns any batch, and its `decode(encoded, written)` logits [B, T, A].
    """
    read: Callable[[Path], Sequence[P]] | None = None
    """Reads the file given as --problems. By default, a table with a column for each key of a problem."""
