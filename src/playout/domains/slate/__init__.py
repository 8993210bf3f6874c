"""Turn a click log into a list re-ranker, with an honest estimate of its lift."""

import lazy_loader

# The names are in __init__.pyi, and load on first use: `--help` cannot wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
