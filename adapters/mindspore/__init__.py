"""The MindSpore monitors and callback. They load on first use, since `trainprobe run` imports this package early."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
