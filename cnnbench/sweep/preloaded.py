"""Imported once by the process that each case is forked from, so that no case pays for loading code."""

import contextlib
import gc
import os
import warnings

import torch.fx.experimental.symbolic_shapes  # noqa: F401  (autograd imports it for the first gradient)

from cnnbench.analysis import student_t95
from cnnbench.sweep import points  # noqa: F401

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
student_t95(1)
with contextlib.suppress(ImportError), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import fvcore.nn  # noqa: F401
gc.freeze()  # or each fork's collections would go through, and so copy, every object that was loaded
