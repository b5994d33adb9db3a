from .conv import BConv2D as BConv2D
from .find import find_bilinear as find_bilinear
from .fusion import fuse as fuse
from .linear import FCBilinear as FCBilinear
from .pool import MaxPool as MaxPool
from .relu import ReluConv2D as ReluConv2D
from .stem import Stem as Stem
