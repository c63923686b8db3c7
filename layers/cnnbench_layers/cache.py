"""Where compiled kernels, measured peaks and data sets are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    # Path.home() raises for a user with no home. From the root, that is one more cache that cannot be written.
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("/", os.path.expanduser("~/.cache")), "cnnbench")
