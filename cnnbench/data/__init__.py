"""Data sets as plain arrays: the standard four, the bundled sample, and users' own images."""

from cnnbench.data.catalogue import DATASETS
from cnnbench.data.dataset import Dataset, Split
from cnnbench.data.loading import load

__all__ = ["DATASETS", "Dataset", "Split", "load"]
