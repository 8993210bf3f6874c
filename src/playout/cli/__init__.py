"""The `playout` command: argument parsing and printing, and nothing else."""
