"""Making, resuming and opening runs: where the domains meet the engine."""
