"""Measures whether a convolution that a paper calls cheaper is cheaper on this hardware."""

__version__ = "0.1.0"
