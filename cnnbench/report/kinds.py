"""Which tables each kind of profile has."""

from collections.abc import Callable

from cnnbench.records import Profile
from cnnbench.report import layer, model, selftest, training
from cnnbench.report.document import Document

# Each takes the profile, and whether to list kernels.
DOCUMENTS: dict[str, Callable[[Profile, bool], Document]] = {
    "layer": layer.document,
    "model": model.document,
    "selftest": selftest.document,
    "train": training.document,
    "reproduce": training.document,
}
