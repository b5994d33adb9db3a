"""The layers, and the functions that speed up and read a user's own."""

import lazy_loader

# A layer should not wait for the imports of `fuse` and `find_bilinear`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
