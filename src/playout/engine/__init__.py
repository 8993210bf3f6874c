"""The training loop, sampling and evaluation, for whatever a domain sets up."""
