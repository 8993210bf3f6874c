"""Learning an inlining policy: the only part of the domain that needs torch."""
