"""A task of the user's own."""

from playout.domains.custom.config import TaskConfig

__all__ = ["TaskConfig"]
