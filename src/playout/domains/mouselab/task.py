"""The task on tensors: a twin of the kernels, which any learner can play."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from playout.core.choose import draw
from playout.core.types import Episodes, Step
from playout.domains.mouselab.env import HIDDEN, NEARLY_BEST, Env


class Seen(NamedTuple):
    belief: Tensor
    """[B, n + 1]"""
    hints: Tensor
    """[B, H], for a network: which nodes are hidden, T(b), and how far each node's best path trails it."""


class _State(NamedTuple):
    belief: Tensor
    truth: Tensor


class _Tables(NamedTuple):
    values: Tensor
    """[n, K + 1], so that the outcome HIDDEN finds the mean."""
    costs: Tensor
    travel: Tensor
    parents: Tensor
    children: Tensor
    """Bool [n, n]"""
    paths: Tensor
    """[paths, n], 1 where a path visits a node."""
    actions: Tensor
    """[n + 1], what each of the user's numbers stands for."""


class MouselabTask:
    """A problem is a ground truth: [n] outcomes. Actions are the user's numbers for nodes, and n stops."""

    def __init__(self, env: Env) -> None:
        self.env, self.horizon, tree = env, env.stop, env.tree
        nodes, parents = np.arange(env.stop), np.array(tree.parents)
        self._arrays = (
            np.column_stack([env.values, [prior.mean for prior in env.priors]]).astype(np.float32),
            np.array(env.costs, np.float32),
            env.travel.astype(np.float32),
            parents.clip(0),
            parents == nodes[:, None],
            np.array([np.isin(nodes, path) for path in tree.paths], np.float32),
            np.argsort(tree.numbers),
        )
        self._copies: dict[torch.device, _Tables] = {}

    def reset(self, truths: Tensor, rng: torch.Generator) -> Step:
        belief = torch.from_numpy(self.env.blank(len(truths))).to(truths.device, torch.int64)
        return self._show(_State(belief, truths.long()))

    def step(self, state: _State, action: Tensor, rng: torch.Generator) -> Step:
        env, tables, (belief, truth) = self.env, self._on(action.device), state
        rows, stops = torch.arange(len(action), device=action.device), action == env.stop
        node = tables.actions[action].masked_fill(stops, 0)  # showing the root again changes nothing
        shown = belief[:, :-1] != HIDDEN
        cost = (
            tables.costs[node]
            + tables.travel[belief[:, -1], node]
            + env.parent_surcharge * shown[rows, tables.parents[node]]
            + env.child_surcharge * (shown & tables.children[node]).any(1)
        )
        reward = torch.where(stops, self._payment(state, rng), -cost)
        belief = belief.clone()
        belief[rows, node], belief[:, -1] = truth[rows, node], node
        return self._show(_State(belief, truth))._replace(reward=reward, terminated=stops)

    def _on(self, device: torch.device) -> _Tables:
        if device not in self._copies:
            self._copies[device] = _Tables(*(torch.from_numpy(array).to(device) for array in self._arrays))
        return self._copies[device]

    def _sums(self, outcomes: Tensor) -> Tensor:
        """[B, paths], for outcomes [B, n]."""
        tables = self._on(outcomes.device)
        return tables.values[torch.arange(self.env.stop, device=outcomes.device), outcomes] @ tables.paths.T

    def _through(self, sums: Tensor) -> Tensor:
        """[B, n], the best of the paths through each node."""
        return (sums[:, :, None] + self._on(sums.device).paths.log()).amax(1)

    def _payment(self, state: _State, rng: torch.Generator) -> Tensor:
        sums, tables = self._sums(state.belief[:, :-1]), self._on(state.belief.device)
        if self.env.term_belief:
            return sums.amax(1)
        through = self._through(sums)
        passed_over = through < through[:, tables.parents] - NEARLY_BEST
        taken, true_sums = (passed_over.float() @ tables.paths.T == 0).float(), self._sums(state.truth)
        if self.env.one_path:
            return true_sums.gather(1, draw(taken, rng)[:, None])[:, 0]
        return (taken * true_sums).sum(1) / taken.sum(1)

    def _show(self, state: _State) -> Step:
        env, tables, outcomes = self.env, self._on(state.belief.device), state.belief[:, :-1]
        hidden, through = outcomes == HIDDEN, self._through(self._sums(outcomes))
        clickable = hidden & ~hidden[:, tables.parents] if env.forward_only else hidden
        legal = torch.cat([clickable, hidden.new_ones(len(hidden), 1)], 1)[:, tables.actions]
        hints = [hidden.float(), through[:, :1], through[:, :1] - through]
        if env.distance_cost:
            hints.append(tables.travel[state.belief[:, -1]])
        return Step(state, Seen(state.belief, torch.cat(hints, 1)), legal)


def click_counts(episodes: Episodes) -> dict[str, Tensor]:
    return {"observations": episodes.lengths - 1}


def show_episode(env: Env, episodes: Episodes, row: int) -> str:
    values = env.rewards(episodes.problems[int(episodes.problem[row])].cpu().numpy())
    nodes = [
        env.tree.listed[action] for action in episodes.actions[row, : int(episodes.lengths[row]) - 1].tolist()
    ]
    clicks = "".join(f"{env.tree.names[node]} shows {values[node]:g}, " for node in nodes)
    return f"{clicks}stop: return {episodes.returns[row]:g}"
