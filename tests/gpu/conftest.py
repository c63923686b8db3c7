"""Triton decides at import whether it interprets, so each use of it here is a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from cnnbench_layers.kernels.triton import INSTALLED

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def triton_installed() -> None:
    if not INSTALLED:
        pytest.skip("Triton is not installed")


@pytest.fixture(scope="session")
def run_script(triton_installed: None) -> Callable[..., Any]:
    def run(name: str, *arguments: str, interpret: bool = False) -> Any:
        path = os.pathsep.join([str(HERE.parents[1] / "layers"), *sys.path])
        environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": path}
        command = [sys.executable, str(HERE / name), *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run
