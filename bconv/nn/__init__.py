"""Holds the layers, and `fuse` and `find_bilinear`, which work on a user's own model."""

from bconv.nn.conv import BConv2D
from bconv.nn.find import find_bilinear
from bconv.nn.fusion import fuse
from bconv.nn.linear import FCBilinear
from bconv.nn.pool import MaxPool
from bconv.nn.relu import ReluConv2D
from bconv.nn.stem import Stem

__all__ = ["BConv2D", "FCBilinear", "MaxPool", "ReluConv2D", "Stem", "find_bilinear", "fuse"]
