"""The blind maze of Agarwal et al. 2019 (arXiv 1902.07198): follow an instruction, told only pass or fail."""

import lazy_loader

# The names are in __init__.pyi, and load on first use: `--help` cannot wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
