"""Smaller binaries from a stock clang, by learning or searching its inlining decisions.

`corpus`, `tune`, `export` and `summary` are the commands of those names, and take their flags as keywords.
To train, give an `InlineConfig` to `playout.train`.
"""

import lazy_loader

# The names are in __init__.pyi, and load on first use: the launcher imports this for each file.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
