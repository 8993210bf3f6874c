"""Network R: attention by relative position, and a table from tokens to moves."""

import torch
from torch import Tensor, nn

from playout.core.types import Episodes, Output, Scores
from playout.domains.maze.maze import MOVES
from playout.domains.maze.task import Mazes


class RelativePolicy(nn.Module):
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
        """The logits of every step, [P, T, 4]. The policy is blind, so they depend on nothing else."""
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

    def begin(self, mazes: Mazes) -> Tensor:
        return self.plan(mazes.instruction, int(mazes.limit.max()))

    def step(self, plan: Tensor, obs: None) -> tuple[Output, Tensor]:
        return Output(plan[:, 0]), plan[:, 1:]

    def score(self, episodes: Episodes) -> Scores:
        plan = self.plan(episodes.problems.instruction, episodes.valid.shape[1])
        return Scores.from_logits(plan.index_select(0, episodes.problem), episodes)
