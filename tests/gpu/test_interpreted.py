"""Every Triton kernel, run by the interpreter against the float64 reference."""

from collections.abc import Callable
from typing import Any

import pytest

from gpu.kernel_checks import INTERPRETER_CHECKS


@pytest.fixture(scope="module")
def failures(run_script: Callable[..., Any]) -> dict[str, str | None]:
    return run_script("kernel_checks.py", interpret=True)


@pytest.mark.parametrize("name", INTERPRETER_CHECKS)
def test_in_the_interpreter(name: str, failures: dict[str, str | None]) -> None:
    assert failures[name] is None, failures[name]
