"""Two-stage models in plain Python, by listing every ground truth and every set of nodes that may be kept."""

import math
from itertools import product

import numpy as np

from benchmarks.mouselab_reference import Reference
from playout.domains.mouselab.policies import NAMED


def logistic(x):
    return 0.5 + math.tanh(x / 2) / 2


class TwoStageTwin(Reference):
    """`x` has the parameters under their columns' names. `valued` is optimal or myopic."""

    def __init__(self, env, x, valued=None):
        super().__init__(env, NAMED["optimal"])
        self.x, self.valued = x, valued

    def worlds(self, belief):
        """Each ground truth's sums of the paths, with its chance."""
        nodes = [self.outcomes(node) if x is None else [(x, 1.0)] for node, x in enumerate(belief)]
        for world in product(*nodes):
            sums = [round(sum(world[node][0] for node in path), 9) for path in self.tree.paths]
            yield sums, math.prod(p for _, p in world)

    def leaders(self, belief):
        best = self.stop_value(belief)
        return [k for k, path in enumerate(self.tree.paths) if self.expected(belief, path) > best - 1e-9]

    def gap(self, belief):
        paths = [
            (round(self.expected(belief, x), 9), None in [belief[n] for n in x]) for x in self.tree.paths
        ]
        (best, hidden), *others = sorted(paths, reverse=True)
        return best - max((value for value, unsettled in others if hidden or unsettled), default=best)

    def prob_best(self, belief):
        worlds = list(self.worlds(belief))
        return max(sum(p for sums, p in worlds if sums[k] == max(sums)) for k in self.leaders(belief))

    def prob_better(self, belief):
        worlds, points = list(self.worlds(belief)), sorted({x for s, _ in self.worlds(self.start) for x in s})
        chances = [max(sum(p for s, p in worlds if s[k] >= x) for k in self.leaders(belief)) for x in points]
        return np.interp(self.x["theta_prob_better"], points, chances)

    def advantage(self, belief, last, node):
        if self.valued == "myopic":
            return self.gain(belief, [node]) - self.cost(belief, last, node)
        return self.q(belief, last, node) - self.stop_value(belief)

    def stopping(self, belief, advantages):
        x = self.x
        terms = {"satisfice": self.stop_value, "gap": self.gap, "prob_best": self.prob_best}
        terms["prob_better"] = self.prob_better
        logit = sum(x[f"beta_{name}"] * term(belief) for name, term in terms.items() if f"beta_{name}" in x)
        if not self.valued:
            return logistic(x["theta_stop"] + logit)
        return math.exp(logit) / (math.exp(logit) + sum(math.exp(x["beta_q_stop"] * q) for q in advantages))

    def probabilities(self, belief, last=0):
        *clicks, stop = self.legal(belief)
        if not clicks:
            return {stop: 1.0}
        x, weights, keep = self.x, {}, {}
        advantages = {node: self.advantage(belief, last, node) if self.valued else 0 for node in clicks}
        for node in clicks:
            value = max(self.expected(belief, path) for path in self.tree.paths if node in path)
            depth, open_ = self.tree.depths[node], belief[self.tree.parents[node]] is not None
            terms = {"best": value, "depth": depth, "breadth": -depth, "expand": open_, "q": advantages[node]}
            weights[node] = math.exp(sum(x.get(f"beta_{name}", 0) * term for name, term in terms.items()))
            keep[node] = logistic(x["beta_prune"] * (value - x["theta_prune"])) if "beta_prune" in x else 1
            keep[node] *= logistic(x["beta_limit"] * (x["theta_limit"] - depth)) if "beta_limit" in x else 1
        s = self.stopping(belief, advantages.values())
        meant = dict.fromkeys(clicks, 0.0) | {stop: s}
        for fates in product(*([True, False][: 1 + (keep[node] < 1)] for node in clicks)):
            kept = [node for node, stays in zip(clicks, fates, strict=True) if stays]
            chance = (1 - s) * math.prod(keep[node] if node in kept else 1 - keep[node] for node in clicks)
            meant[stop] += chance * (not kept)
            for node in kept:
                meant[node] += chance * weights[node] / sum(weights[other] for other in kept)
        return {action: x["lapse"] / len(meant) + (1 - x["lapse"]) * p for action, p in meant.items()}

    def loglik(self, trials):
        """Of a table with `clicks` and `state_rewards`."""
        total = 0.0
        for clicks, rewards in trials.select("clicks", "state_rewards").rows():
            belief = list(self.start)
            for action in [*clicks, self.stop]:
                total += math.log(self.probabilities(tuple(belief))[action])
                belief[action % self.stop] = rewards[action % self.stop]
        return total
