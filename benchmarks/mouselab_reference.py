"""Mouselab in plain Python, straight from the definitions: the yardstick for the kernels' speed and truth.

A belief is a tuple with each node's value, or None if it is hidden. Nothing is merged or reordered.
"""

import math
import random
from collections import defaultdict
from functools import cache

from playout.domains.mouselab.env import Env
from playout.domains.mouselab.policies import Policy


class Reference:
    def __init__(self, env: Env, policy: Policy):
        self.env, self.tree, self.policy, self.stop = env, env.tree, policy, env.stop
        self.start = (0.0,) + (None,) * (env.stop - 1)
        self.value, self.choices = cache(self._value), cache(self._choices)

    def legal(self, belief):
        hidden = [node for node, value in enumerate(belief) if value is None]
        if self.env.forward_only:
            hidden = [node for node in hidden if belief[self.tree.parents[node]] is not None]
        return [*hidden, self.stop]

    def cost(self, belief, last, node):
        env, tree = self.env, self.tree
        cost = env.costs[node] + env.parent_surcharge * (belief[tree.parents[node]] is not None)
        cost += env.child_surcharge * any(belief[child] is not None for child in tree.children[node])
        return cost + (
            env.distance_cost and env.distance_cost * math.dist(tree.layout[last], tree.layout[node])
        )

    def outcomes(self, node):
        return zip(self.env.priors[node].values, self.env.priors[node].probs, strict=True)

    def expected(self, belief, path):
        return sum(self.env.priors[node].mean if belief[node] is None else belief[node] for node in path)

    def stop_value(self, belief):
        return max(self.expected(belief, path) for path in self.tree.paths)

    def informed(self, belief, shown, node=0):
        """The distribution of a subtree's value once the nodes `shown` are."""
        best = {0.0: 1.0} if not self.tree.children[node] else {-math.inf: 1.0}
        for child in self.tree.children[node]:
            best = _combine(max, best, self.informed(belief, shown, child))
        drawn = belief[node] is None and node in shown
        own = dict(self.outcomes(node)) if drawn else {self.expected(belief, [node]): 1.0}
        return _combine(lambda a, b: round(a + b, 11), best, own)

    def gain(self, belief, shown):
        return sum(v * p for v, p in self.informed(belief, shown).items()) - self.stop_value(belief)

    def features(self, belief, last):
        """For each legal action, those of its features that are not zero by definition."""
        tree, everything = self.tree, self.gain(belief, range(self.stop))
        features = {self.stop: {"is_term": 1, "term_reward": self.stop_value(belief)}}
        for node in self.legal(belief)[:-1]:
            paths = [path for path in tree.paths if node in path]
            best = max(paths, key=lambda path: round(self.expected(belief, path), 9))
            features[node] = {
                "voi_myopic": self.gain(belief, {node}),
                "vpi_action": self.gain(belief, {other for path in paths for other in path}),
                "vpi_full": everything,
                "quality_ev": self.expected(belief, best),
                "quality_std": math.sqrt(sum(self.env.priors[n].variance for n in best if belief[n] is None)),
                "depth": tree.depths[node],
                "cost": self.cost(belief, last, node),
            }
        return features

    def _choices(self, belief, last=0):
        if self.policy.weights is None:
            scores = {action: self.q(belief, last, action) for action in self.legal(belief)}
        else:
            features, weights = self.features(belief, last), self.policy.named
            scores = {
                action: sum(weights.get(name, 0) * value for name, value in features[action].items())
                for action in (self._frontier(belief, features) if self.policy.searches else features)
            }
        return sorted(action for action, score in scores.items() if score >= max(scores.values()) - 1e-9)

    def _frontier(self, belief, features):
        policy = self.policy
        best, second, *_ = [
            *sorted((self.expected(belief, path) for path in self.tree.paths), reverse=True),
            -1e99,
        ]
        if best >= policy.aspiration - 1e-9 or best - second >= policy.gap - 1e-9:
            return [self.stop]
        return [
            node
            for node in self.legal(belief)[:-1]
            if all(belief[above] is not None for above in self.tree.lineages[node][:-1])
            and features[node]["quality_ev"] > policy.pruning + 1e-9
            and self.tree.depths[node] <= policy.depth_limit
        ] or [self.stop]

    def q(self, belief, last, action):
        if action == self.stop:
            return self.stop_value(belief)
        after = action if self.env.distance_cost else 0
        onward = sum(p * self.value(_showing(belief, action, v), after) for v, p in self.outcomes(action))
        return onward - self.cost(belief, last, action)

    def _value(self, belief, last=0):
        if self.policy.weights is None:
            return max(self.q(belief, last, action) for action in self.legal(belief))
        choices = self.choices(belief, last)
        return sum(self.q(belief, last, action) for action in choices) / len(choices)

    def rollout(self, rng: random.Random):
        belief, last, spent = self.start, 0, 0.0
        while (action := rng.choice(self.choices(belief, last))) != self.stop:
            prior = self.env.priors[action]
            spent += self.cost(belief, last, action)
            belief = _showing(belief, action, rng.choices(prior.values, prior.probs)[0])
            last = action if self.env.distance_cost else 0
        return self.stop_value(belief) - spent


def _showing(belief, node, value):
    return (*belief[:node], value, *belief[node + 1 :])


def _combine(function, first, second):
    combined = defaultdict(float)
    for a, p in first.items():
        for b, q in second.items():
            combined[function(a, b)] += p * q
    return combined
