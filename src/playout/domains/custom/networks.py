"""The policies that write a `PassFail`'s sequences: the default one, and one around a user's network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from playout.core.batch import Batch, count_rows, take
from playout.core.types import Episodes, Output, Scores
from playout.domains.custom.cases import Cases
from playout.errors import FAILURES, InputError, brief, describe
from playout.nn.seq2seq import Memory, Seq2Seq

_ROUNDING = 1e-4


class _Writer(nn.Module):
    """`lexicon` is a hash of the words and tokens that the policy's numbers stand for.

    It is stored with the weights, which would be nonsense under any other.
    """

    def __init__(self, lexicon: str) -> None:
        super().__init__()
        self.lexicon = bytes.fromhex(lexicon)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([*self.lexicon], dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if state.tolist() != [*self.lexicon]:
            raise RuntimeError("the vocabulary, or the words of the training problems, have changed")


class Seq2SeqPolicy(_Writer):
    """An autoregressive encoder-decoder. A problem's numbers add to the decoder's first state.

    `numbers` [P, D] are those of the training problems, whose mean and deviation standardise all.
    """

    def __init__(self, words: int, actions: int, width: int, lexicon: str, numbers: Tensor) -> None:
        super().__init__(lexicon)
        self.network = Seq2Seq(words, actions, width, autoregressive=True)
        self.numbers = _NumberEncoder(numbers, width) if numbers.shape[1] else None

    def begin(self, problems: Cases) -> Memory:
        memory = self.network.encode(problems.words())
        if self.numbers is None:
            return memory
        return memory._replace(state=memory.state + self.numbers(problems.numbers()))

    def step(self, memory: Memory, last: Tensor) -> tuple[Output, Memory]:
        logits, memory = self.network.decode(memory, last[:, None])
        return Output(logits[:, 0]), memory

    def score(self, episodes: Episodes) -> Scores:
        memory = take(self.begin(episodes.problems), episodes.problem)
        return Scores.from_logits(self.network.decode(memory, episodes.obs)[0], episodes)


class _NumberEncoder(nn.Module):
    def __init__(self, numbers: Tensor, width: int) -> None:
        super().__init__()
        deviation, mean = torch.std_mean(numbers, 0, correction=0)
        self.mean, self.deviation = nn.Buffer(mean), nn.Buffer(deviation.where(deviation > 0, 1))
        self.layers = nn.Sequential(nn.Linear(len(mean), width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, numbers: Tensor) -> Tensor:
        return self.layers((numbers - self.mean) / self.deviation)


class OwnPolicy(_Writer):
    """A user's `network`. It needs no state of its own, since each step shows it all that is written."""

    def __init__(self, network: Any, lexicon: str) -> None:
        super().__init__(lexicon)
        self.network = network

    def begin(self, problems: Cases) -> tuple[Batch, Tensor]:
        return self.network.encode(problems.words(), problems.numbers()), problems.context[:, :0]

    def step(self, memory: tuple[Batch, Tensor], last: Tensor) -> tuple[Output, tuple[Batch, Tensor]]:
        encoded, written = memory[0], torch.cat([memory[1], last[:, None] + 1], 1)
        return Output(self.network.decode(encoded, written)[:, -1]), (encoded, written)

    def score(self, episodes: Episodes) -> Scores:
        encoded = take(self.begin(episodes.problems)[0], episodes.problem)
        return Scores.from_logits(self.network.decode(encoded, episodes.obs + 1), episodes)


@torch.no_grad()
def checked_network(make: Callable[[int], Any], words: int, problems: Cases) -> nn.Module:
    """What `make` gives for `words` word numbers, once it has kept its contract on a few `problems`."""
    if isinstance(make, nn.Module):
        raise InputError("network should be a class or a function that makes the module, not the module")
    network = _call("network(words)", make, words)
    if not (isinstance(network, nn.Module) and hasattr(network, "encode") and hasattr(network, "decode")):
        raise InputError(
            "network should give a torch.nn.Module with the methods encode(words, numbers) and "
            f"decode(encoded, written), found {type(network).__name__}"
        )
    _check_passes(network.eval(), problems)
    return network


def _check_passes(network: Any, problems: Cases) -> None:
    rules, count = problems.cases[0].rules, len(problems.cases)
    actions, steps = len(rules.vocabulary), rules.given.max_length
    encoded = _call("network.encode", network.encode, problems.words(), problems.numbers())
    if (rows := count_rows(encoded, "what network.encode returns")) != count:
        raise InputError(f"network.encode should return a row for each of {count} problems, found {rows}")

    def logits(written: Tensor) -> Tensor:
        found, shape = _call("network.decode", network.decode, encoded, written), [*written.shape, actions]
        if not isinstance(found, Tensor) or [*found.shape] != shape:
            kind = [*found.shape] if isinstance(found, Tensor) else brief(found)
            raise InputError(f"network.decode should return logits [B, T, A], here {shape}; found {kind}")
        return found

    written = problems.context.new_full((count, steps), actions)
    written[:, 0] = 0
    if not torch.allclose(logits(written)[:, :1], logits(written[:, :1]), _ROUNDING, _ROUNDING):
        raise InputError(
            "network.decode looks ahead: its logits at step t may depend on written[:, : t + 1] alone"
        )


def _call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except FAILURES as error:
        raise InputError(f"{name} raised {describe(error)}") from error
