"""A flight recorder for neural-network training. `attach` records a run, and `load` reads one."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi are loaded on first use: a training process needs no pandas, and a reader no Numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
