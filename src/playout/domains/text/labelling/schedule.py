"""When labels are needed, and when the reward model is fitted (Ziegler et al. 2019, arXiv 1909.08593, 2.3).

Before episode n of N there are l(n) = L₀ + (L − L₀)(1 − (1 − n/N)²) labels, and the fits are evenly
spaced in l(n). The paper's last fit would come after the last episode; here it comes before the last update.
"""

import math
from dataclasses import dataclass
from functools import cached_property

REFITS = 19


@dataclass(frozen=True)
class Schedule:
    first: int
    """L₀, the labels before any training."""
    total: int
    steps: int

    @cached_property
    def fits(self) -> dict[int, int]:
        """The labels of each fit, by the update that it comes before. Fits that fall together are one."""
        shares = [k / REFITS for k in range(REFITS + 1)]
        steps = [min(math.ceil(self.steps * (1 - math.sqrt(1 - share))), self.steps - 1) for share in shares]
        later = self.total - self.first
        return {step: self.first + later * k // REFITS for k, step in enumerate(steps)}

    def fitted(self, step: int) -> int:
        """The labels that the reward model has learned from by update `step`, counted from 0."""
        return max(labels for at, labels in self.fits.items() if at <= step)

    def needed(self, step: int) -> int:
        """The labels without which that update waits."""
        missing = (self.total - self.first) * (self.steps - step) ** 2 // self.steps**2
        return max(self.total - missing, self.fitted(step))

    def wanted(self, step: int) -> int:
        """The labels to have asked for by then: those of the next fit."""
        return min((labels for at, labels in self.fits.items() if at > step), default=self.total)
