"""Bayesian model selection for groups, in which each person may follow a different model.

The frequencies of the models get a Dirichlet posterior by variational Bayes, from a flat prior
(Stephan et al. 2009). Exceedance is protected by the chance that all are equally frequent
(Rigoux et al. 2014).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, gammainc, gammaincinv, gammaln, logsumexp, roots_legendre, softmax

from playout.domains.mouselab.env import Array


class RandomEffects(NamedTuple):
    frequency: Array
    """[M], the expected share of the population that follows each model."""
    exceedance: Array
    """[M], the chance that it is the most frequent, if frequencies differ at all."""
    omnibus_risk: float
    """The chance that they do not."""

    @property
    def protected(self) -> Array:
        return (1 - self.omnibus_risk) * self.exceedance + self.omnibus_risk / len(self.exceedance)


def random_effects(evidence: Array) -> RandomEffects:
    """From the log evidence [people, M] of each model."""
    models = evidence.shape[1]
    counts = np.ones(models)
    for _ in range(10_000):
        before, counts = counts, 1 + softmax(evidence + digamma(counts), axis=1).sum(0)
        if np.abs(counts - before).max() < 1e-9:
            break
    logs = digamma(counts) - digamma(counts.sum())
    divergence = gammaln(counts.sum()) - gammaln(counts).sum() - gammaln(models) + (counts - 1) @ logs
    differing = logsumexp(evidence + logs, axis=1).sum() - divergence
    equal = logsumexp(evidence - np.log(models), axis=1).sum()
    return RandomEffects(counts / counts.sum(), _exceedance(counts), float(softmax([equal, differing])[0]))


def _exceedance(counts: Array) -> Array:
    """A Dirichlet is independent gammas over their sum. This integrates over the quantiles of each."""
    points, weights = roots_legendre(400)
    below = gammainc(counts[:, None, None], gammaincinv(counts[:, None], (points + 1) / 2))
    below[np.diag_indices(len(counts))] = 1
    chances = below.prod(0) @ weights
    return chances / chances.sum()
