"""Playout trains, samples and evaluates policies that are judged by something with no gradient.

The names in `__all__`, here and in each `playout.domains.NAME`, are the public API. All else is internal.
"""

import lazy_loader

# The names are in __init__.pyi, and load on first use: most import torch, which takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
