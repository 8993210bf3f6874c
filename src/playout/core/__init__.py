"""Tasks, policies, episodes and the rollout loop. Start with types.py, then rollout.py."""
