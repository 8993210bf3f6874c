"""A task of your own: pay an amount exactly, in at most eight coins.

Run `playout task train examples/coins.py:setup`, or `python examples/coins.py [STEPS]`.
"""

import sys

import torch

import playout
from playout import Episodes, Setup, Step
from playout.domains.custom import TaskConfig

COINS = torch.tensor([1, 4, 7, 13, 28, 52])


class PayExactly:
    """A problem is an amount. The state is what is still owed, and how many coins are allowed yet."""

    horizon = 8

    def reset(self, amounts: torch.Tensor, rng: torch.Generator) -> Step:
        return self.view(amounts, self.horizon)

    def step(self, state: tuple[torch.Tensor, int], coin: torch.Tensor, rng: torch.Generator) -> Step:
        owed, left = state[0] - COINS.to(rng.device)[coin], state[1] - 1
        return self.view(owed, left)._replace(reward=owed == 0, terminated=(owed == 0) | (left == 0))

    def view(self, owed: torch.Tensor, left: int) -> Step:
        after = owed[:, None] - COINS.to(owed.device)  # what each coin would leave to pay
        return Step(state=(owed, left), obs=after.clamp(min=-1), legal=after >= 0)


def show(episodes: Episodes, row: int) -> str:
    coins = COINS[episodes.actions[row][episodes.valid[row]].cpu()].tolist()
    amount = int(episodes.problems[episodes.problem[row]])
    return f"{amount} {'=' if sum(coins) == amount else '≠'} {' + '.join(map(str, coins))}"


def setup() -> Setup:
    amounts = 1 + torch.randperm(200, generator=torch.Generator().manual_seed(0))
    train, dev, test = amounts.split([120, 30, 50])
    return Setup(task=PayExactly(), train=train, dev=dev, test=test, show=show)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else None
    print(playout.train(TaskConfig(task=f"{__file__}:setup", steps=steps), progress=True).evaluate())
