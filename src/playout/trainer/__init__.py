"""Recipes, the loop that runs them, checkpoints, and the sampling and evaluation of a run."""
