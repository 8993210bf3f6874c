"""Networks that follow an instruction. None knows what a token means or from which end to read."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from playout.core.choose import log_probabilities
from playout.core.types import Episodes, Output, Scores
from playout.domains.maze.maze import MOVES
from playout.domains.maze.task import Mazes
from playout.nn.seq2seq import GRU, Seq2Seq


class BlindPolicy(nn.Module, ABC):
    """It sees neither the maze nor its own moves, so one pass scores any number of a maze's episodes."""

    @abstractmethod
    def plan(self, instruction: Tensor, steps: int) -> Tensor:
        """The logits of every step, [P, T, 4], from instructions [P, L]."""

    def begin(self, mazes: Mazes) -> Tensor:
        return self.plan(mazes.instruction, int(mazes.limit.max()))

    def step(self, plan: Tensor, obs: None) -> tuple[Output, Tensor]:
        return Output(plan[:, 0]), plan[:, 1:]

    def score(self, episodes: Episodes) -> Scores:
        """What `Scores.from_logits` gives, with a softmax for each maze and not for each episode."""
        valid, steps = episodes.valid, episodes.valid.shape[1]
        plan = self.plan(episodes.problems.instruction, steps)
        logp = log_probabilities(plan.flatten(0, 1), None, episodes.temperature)
        entropy = -(logp.exp() * logp).sum(1).view(-1, steps).index_select(0, episodes.problem)
        turn = episodes.problem[:, None] * steps + torch.arange(steps, device=valid.device)
        chosen = logp.flatten().index_select(0, (turn * len(MOVES) + episodes.actions).flatten())
        return Scores(chosen.view_as(valid) * valid, entropy * valid)


class RelativePolicy(BlindPolicy):
    """At step t, token i of an instruction of n gets the attention logit u[i − t] + v[(n − 1 − i) − t].

    The action's logits are the attended tokens' rows of a table. So the network assumes that
    the instruction is read at one token a step, which is a strong prior; it has to learn from
    which end, and what each token means. Offsets beyond `reach` share the outermost weight.
    """

    def __init__(self, tokens: int, reach: int = 16) -> None:
        super().__init__()
        self.reach = reach
        self.from_start = nn.Parameter(torch.zeros(2 * reach + 1))
        self.from_end = nn.Parameter(torch.zeros(2 * reach + 1))
        self.meaning = nn.Parameter(0.1 * torch.randn(tokens + 1, len(MOVES)))

    def plan(self, instruction: Tensor, steps: int) -> Tensor:
        # Attention depends on an instruction only through its length, so it is computed once for each.
        lengths, kind = (instruction > 0).sum(1).unique(return_inverse=True)
        n = lengths[:, None, None]
        t = torch.arange(steps, device=instruction.device)[:, None]
        i = torch.arange(instruction.shape[1], device=instruction.device)
        logits = self._at(self.from_start, i - t) + self._at(self.from_end, n - 1 - i - t)
        attention = logits.masked_fill(i >= n, -torch.inf).softmax(-1)
        return attention.index_select(0, kind) @ nn.functional.embedding(instruction, self.meaning)

    def _at(self, weights: Tensor, offset: Tensor) -> Tensor:
        return weights[offset.clamp(-self.reach, self.reach) + self.reach]


class PositionPolicy(BlindPolicy):
    """One attention layer, with a learned query for each step. Its values are the tokens' embeddings.

    A key adds to that the embeddings of the token's place, counted from either end. Places and
    steps from `reach` on share the last embedding.
    """

    def __init__(self, tokens: int, width: int = 32, reach: int = 16) -> None:
        super().__init__()
        self.token = nn.Parameter(0.1 * torch.randn(tokens + 1, width))
        self.from_start, self.from_end, self.query = (
            nn.Parameter(0.1 * torch.randn(reach, width)) for _ in range(3)
        )
        self.head = nn.Linear(width, len(MOVES))

    def plan(self, instruction: Tensor, steps: int) -> Tensor:
        def affinity(table: Tensor, index: Tensor) -> Tensor:
            return nn.functional.embedding(index.clamp(0, len(table) - 1), table @ query.T)

        query = self.query[torch.arange(steps, device=instruction.device).clamp(max=len(self.query) - 1)]
        i = torch.arange(instruction.shape[1], device=instruction.device)
        left = (instruction > 0).sum(1, keepdim=True) - 1 - i
        logits = (
            affinity(self.token, instruction) + affinity(self.from_start, i) + affinity(self.from_end, left)
        )
        attention = logits.masked_fill(left[..., None] < 0, -torch.inf).softmax(1)
        return attention.mT @ nn.functional.embedding(instruction, self.head(self.token))


class GRUPolicy(BlindPolicy):
    """An encoder-decoder with attention. It has no notion of position but what it learns."""

    def __init__(self, tokens: int, width: int = 24) -> None:
        super().__init__()
        self.network = Seq2Seq(tokens, len(MOVES), width, autoregressive=False)

    def plan(self, instruction: Tensor, steps: int) -> Tensor:
        distinct, row = instruction.unique(dim=0, return_inverse=True)
        logits, _ = self.network.decode(
            self.network.encode(distinct), distinct.new_empty(len(distinct), steps)
        )
        return logits.index_select(0, row)


class OriginalPolicy(BlindPolicy):
    """The network of Agarwal et al. 2019: a one-way encoder, and additive attention.

    At each step the attended vector goes through a GRU from a zero state, whose output gives the
    logits and the next query. The original attends to its batch's padding too; this does not.
    """

    def __init__(self, tokens: int, embedding: int = 4, width: int = 16) -> None:
        super().__init__()
        self.embed, self.encoder = nn.Embedding(tokens + 1, embedding), GRU(embedding, width)
        self.key, self.query = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.attend = nn.Linear(width, 1, bias=False)
        self.decoder, self.head = nn.GRUCell(width, width), nn.Linear(width, len(MOVES))
        self._start_as_keras(embedding, width)

    @torch.no_grad()
    def _start_as_keras(self, embedding: int, width: int) -> None:
        """Small embeddings, Glorot's weights and zero biases. From torch's start it does not generalise."""
        for parameter in self.parameters():
            parameter.zero_()
        self.embed.weight.uniform_(-0.05, 0.05)
        for layer in (self.key, self.query, self.attend, self.head):
            nn.init.xavier_uniform_(layer.weight)
        nn.init.xavier_uniform_(self.decoder.weight_ih)
        given, kept = (nn.init.xavier_uniform_(torch.empty(3 * width, size)) for size in (embedding, width))
        self.encoder.gates[0, :, :-1] = torch.cat([kept, given], 1)[: 2 * width]
        self.encoder.recall[0, :, :-1], self.encoder.drive[0, :, :-1] = kept[2 * width :], given[2 * width :]

    def plan(self, instruction: Tensor, steps: int) -> Tensor:
        distinct, row = instruction.unique(dim=0, return_inverse=True)
        valid, embedded = distinct > 0, self.embed(distinct)
        encoded, _ = self.encoder(embedded, embedded.new_zeros(1, len(valid), self.key.in_features), valid)
        keys, states = self.key(encoded), [encoded[:, -1]]
        for _ in range(steps):
            logits = self.attend((keys + self.query(states[-1])[:, None]).tanh())
            attention = logits.masked_fill(~valid[..., None], -torch.inf).softmax(1)
            states.append(self.decoder((attention * encoded).sum(1)))
        return self.head(torch.stack(states[1:], 1)).index_select(0, row)


NETWORKS = {
    "relative": RelativePolicy,
    "position": PositionPolicy,
    "gru": GRUPolicy,
    "original": OriginalPolicy,
}
