"""A feed-forward actor and critic, for tasks whose observation says all there is to know."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from playout.core.batch import Batch, leaves
from playout.core.estimators import RunningMoments
from playout.core.types import Episodes, Output, Scores


def flat_features(obs: Batch) -> Tensor:
    """Every number in an observation, as floats [N, D]."""
    parts = [leaf.reshape(len(leaf), -1).float() for leaf in leaves(obs) if leaf is not None]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class MLPPolicy(nn.Module):
    """Two separate SiLU networks of two hidden layers, one for the logits and one for the value.

    The observation is `inputs` numbers, which are standardised by their running moments,
    or, if `categorical`, one index below `inputs`, which is embedded.
    """

    def __init__(self, inputs: int, actions: int, width: int, *, categorical: bool = False) -> None:
        super().__init__()
        self.moments = None if categorical else RunningMoments(inputs)
        self.actor = _Network(inputs, width, actions, categorical, output_gain=0.01)  # starts near uniform
        # Starts at zero: until a reward is seen, its noise would be all that the actor learned from.
        self.critic = _Network(inputs, width, 1, categorical, output_gain=0.0)

    def begin(self, problems: Batch) -> None:
        return None

    def step(self, memory: None, obs: Batch) -> tuple[Output, None]:
        if self.moments is not None:
            # The floor keeps a feature that has hardly varied yet from swamping the others when it does.
            scale = (self.moments.variance + 1e-4).rsqrt()
            obs = ((flat_features(obs) - self.moments.mean) * scale).clamp(-10, 10)
        return Output(self.actor(obs), self.critic(obs)[:, 0]), None

    def score(self, episodes: Episodes) -> Scores:
        output, _ = self.step(None, episodes.flatten(episodes.obs))
        return Scores.from_logits(output.logits, episodes, output.value)

    def observe(self, episodes: Episodes) -> None:
        if self.moments is not None:
            self.moments.update(flat_features(episodes.flatten(episodes.obs)))


class _Network(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, categorical: bool, output_gain: float) -> None:
        super().__init__()
        self.input = nn.Embedding(inputs, width) if categorical else _linear(inputs, width, 2**0.5)
        self.hidden = _linear(width, width, 2**0.5)
        self.output = _linear(width, outputs, output_gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(silu(self.hidden(silu(self.input(x)))))


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
