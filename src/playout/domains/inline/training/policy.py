"""The networks that are trained. `network.Network` is their twin without torch."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from playout.domains.inline.compiler.channel import DEFAULT
from playout.domains.inline.compiler.clang import BLOCKS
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


class Design(NamedTuple):
    features: tuple[str, ...]
    hidden: tuple[int, ...]
    quantiles: int
    prior: bool
    """Whether the network is a correction to the close-call prior, and so starts as clang's heuristic."""


DESIGNS = {
    "compact": Design(_COMPACT, (64, 32), 256, prior=True),
    "reference": Design(_MLGO, (64, 64, 64, 64), 1000, prior=False),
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
