"""Any Gymnasium environment with discrete actions."""

from playout.domains.gym.config import GymConfig

__all__ = ["GymConfig"]
