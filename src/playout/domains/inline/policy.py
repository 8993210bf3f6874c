"""The network that is trained, and how it learns: by cloning clang, from search, and by evolution.

`network.Network` is its twin without torch.
"""

import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from playout.algorithms.optimizer import Optimizer
from playout.algorithms.supervised import Supervised
from playout.core.backend import Backend
from playout.core.collectors import Rows, next_rows
from playout.core.types import Collector, Metrics, State
from playout.core.vectors import set_vector
from playout.domains.inline.compiler.clang import BLOCKS, DEFAULT
from playout.domains.inline.config import SIZES
from playout.domains.inline.environment import Examples, InliningEnv, join
from playout.domains.inline.modules import Module
from playout.domains.inline.network import Network, close_call_prior, encode

_MLGO = tuple(
    """sroa_savings sroa_losses load_elimination call_penalty call_argument_setup load_relative_intrinsic
    lowered_call_arg_setup indirect_call_penalty jump_table_penalty case_cluster_penalty switch_penalty
    unsimplified_common_instructions num_loops dead_blocks simplified_instructions constant_args
    constant_offset_ptr_args callsite_cost cold_cc_penalty last_call_to_static_bonus is_multiple_blocks
    nested_inlines nested_inline_cost_estimate threshold callee_basic_block_count callsite_height node_count
    nr_ctant_params cost_estimate edge_count caller_users caller_conditionally_executed_blocks
    caller_basic_block_count callee_conditionally_executed_blocks callee_users""".split()  # noqa: SIM905
)
# The size of the module would tell training modules apart, and clang 19 cannot send both the callee's
# block count and its own decision.
_COMPACT = (
    *(name for name in _MLGO if name not in ("node_count", "edge_count", BLOCKS)),
    "is_callee_avail_external",
    "is_caller_avail_external",
    DEFAULT,
)
_LEAST_SPREAD = 0.05

MODULES_PER_UPDATE = 12
_ROWS, _BATCHES = 256, 200
_ANCHORS = 4000
_DECAY = 200.0  # decoupled weight decay, over the root of the number of examples
_KEPT = 100_000  # examples; the older ones measured a worse policy


class Design(NamedTuple):
    features: tuple[str, ...]
    hidden: tuple[int, ...]
    quantiles: int
    prior: bool
    """Whether the network is a correction to the close-call prior, and so starts as clang's heuristic."""


DESIGNS = {
    "compact": Design(_COMPACT, **SIZES["compact"], prior=True),
    "reference": Design(_MLGO, **SIZES["reference"], prior=False),
}


class InlinePolicy(nn.Module):
    quantiles: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        widths = (2 * len(design.features) + 1, *design.hidden, 2)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.register_buffer(
            "quantiles", torch.zeros(len(design.features), design.quantiles, dtype=torch.int32)
        )
        self.register_buffer("centre", torch.zeros(widths[0]))
        self.register_buffer("spread", torch.ones(widths[0]))
        if design.prior:
            for parameter in self.layers[-1].parameters():
                nn.init.zeros_(parameter)

    def calibrate(self, values: NDArray[np.int64]) -> None:
        """Take the quantiles, and the scale of the inputs, from the features [N, F] of some decisions."""
        levels = (np.arange(self.design.quantiles) + 0.5) / self.design.quantiles
        found = np.quantile(values, levels, axis=0, method="lower").T
        self.quantiles.copy_(torch.from_numpy(found.clip(-(2**31) + 1, 2**31 - 1)))
        inputs, _ = self.prepare(values)
        self.centre.copy_(inputs.mean(0))
        self.spread.copy_(inputs.std(0, correction=0).clamp(min=_LEAST_SPREAD))

    def prepare(self, values: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """What `forward` takes, for the features [N, F] of some decisions."""
        prior = close_call_prior(values, self.design.features) if self.design.prior else np.zeros(len(values))
        inputs = encode(values, self.quantiles.cpu().numpy())
        return torch.from_numpy(inputs).to(self.centre), torch.from_numpy(prior).to(self.centre)

    def forward(self, inputs: Tensor, prior: Tensor) -> Tensor:
        """[N]: the log-odds of inlining."""
        x = (inputs - self.centre) / self.spread
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        keep, inline = self.layers[-1](x).unbind(-1)
        return inline - keep + prior

    @torch.no_grad()
    def network(self) -> Network:
        """A copy for the compiler, with the scaling of the inputs folded into the first layer."""
        pairs: list[tuple[Tensor, Tensor]]
        pairs = [(weight.T, bias) for weight, bias in (layer.parameters() for layer in self.layers)]
        weight, bias = pairs[0]
        pairs[0] = weight / self.spread[:, None], bias - (self.centre / self.spread) @ weight
        layers = tuple((weight.cpu().numpy().copy(), bias.cpu().numpy().copy()) for weight, bias in pairs)
        return Network(self.design.features, self.quantiles.cpu().numpy().copy(), layers, self.design.prior)


class FixedExamples(Collector[list[Tensor]]):
    """Minibatches of rows of some `examples`, which it holds ready for the policy."""

    def __init__(self, policy: InlinePolicy, examples: Examples, seed: int) -> None:
        self.policy, self.seed = policy, seed
        self.hold(examples)

    def hold(self, examples: Examples) -> None:
        self.examples, self.count = examples, len(examples.advantages)
        self.inputs, self.prior = self.policy.prepare(examples.values)
        advantages = torch.from_numpy(examples.advantages).to(self.prior)
        self.advantages = advantages / advantages.abs().mean()

    def collect(self, step: int, rng: torch.Generator) -> list[Tensor]:
        return Rows(self.count, _ROWS, self.seed, _BATCHES).collect(step, rng)


class AggregatedExamples(FixedExamples):
    """Each update measures departures from the policy in some modules, and adds them to the examples.

    This is policy iteration over an aggregated data set, after Ross and Bagnell 2014 (arXiv 1406.5979).
    """

    def __init__(self, policy: InlinePolicy, env: InliningEnv, seed: int) -> None:
        # With no prior, only these keep the policy sound on the calls that are too plain to be tried.
        super().__init__(policy, env.heuristic.last(0 if policy.design.prior else _ANCHORS), seed)
        self.env = env

    def collect(self, step: int, rng: torch.Generator) -> list[Tensor]:
        train = self.env.train
        rows = next_rows(len(train), MODULES_PER_UPDATE, self.seed, step).tolist()
        found = self.env.examples([train[row] for row in rows], self.policy.network(), rng.initial_seed())
        self.hold(join([self.examples, *found]).last(_KEPT))
        return super().collect(step, rng)

    def close(self) -> None:
        self.env.compiler.pool.close()

    def state_dict(self) -> State:
        values, advantages = map(torch.from_numpy, self.examples)
        return {"values": values.clamp(1 - 2**31, 2**31 - 1).int(), "advantages": advantages}

    def load_state_dict(self, state: State) -> None:
        self.hold(Examples(state["values"].long().numpy(), state["advantages"].numpy()))


class Imitation(Supervised):
    """Logistic regression on whether inlining paid, each decision weighted by how much was at stake."""

    def __init__(self, data: FixedExamples, updates: int, backend: Backend) -> None:
        super().__init__(Optimizer(data.policy, 3e-3, backend=backend, decay_over=updates + 1), self._loss)
        self.data = data

    def _step(self, rows: Tensor, step: int) -> Metrics:
        metrics = super()._step(rows, step)
        with torch.no_grad():
            for parameter in self.data.policy.parameters():
                parameter.mul_(1 - metrics["learning_rate"] * _DECAY / max(self.data.count, 1000) ** 0.5)
        return metrics | {"examples": self.data.count}

    def _loss(self, rows: Tensor, step: int) -> dict[str, Tensor]:
        data, advantages = self.data, self.data.advantages[rows]
        margins = advantages.sign() * data.policy(data.inputs[rows], data.prior[rows])
        stakes = advantages.abs()
        loss = (stakes * torch.nn.functional.softplus(-margins)).mean()
        return {"loss": loss, "agreement": (stakes * (margins > 0)).sum() / stakes.sum()}


class SizeObjective:
    """The `Objective` of evolution strategies: the share of a module's cost that some weights save."""

    def __init__(self, policy: InlinePolicy, env: InliningEnv, batch_size: int) -> None:
        self.policy, self.env, self.batch_size = policy, env, batch_size

    def __call__(self, vectors: Tensor, seeds: list[int]) -> Tensor:
        scratch, train = copy.deepcopy(self.policy), self.env.train
        trials: list[tuple[Module, Network]] = []
        for vector, seed in zip(vectors, seeds, strict=True):
            set_vector(scratch, vector)
            network = scratch.network()
            rows = np.random.default_rng(seed).integers(len(train), size=self.batch_size)
            trials += [(train[row], network) for row in rows]
        returns = [
            1 - (outcome.cost + 0.01) / (self.env.defaults[module].cost + 0.01) if outcome else torch.nan
            for (module, _), outcome in zip(trials, self.env.outcomes(trials), strict=True)
        ]
        return torch.tensor(returns).view(len(seeds), -1).mean(1)
