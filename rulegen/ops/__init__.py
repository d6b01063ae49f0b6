"""Operator definitions, a file for each family."""

from rulegen.ops import constants, elementwise, layout, linear, norms, tiling, windows
from rulegen.ops.base import OPS, Attr, Op

__all__ = [
    "OPS",
    "Attr",
    "Op",
    "constants",
    "elementwise",
    "layout",
    "linear",
    "norms",
    "tiling",
    "windows",
]
