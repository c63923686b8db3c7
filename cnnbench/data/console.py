"""Notes and progress bars. They go to standard error, since standard output holds the results."""

import sys

from rich.console import Console
from rich.progress import Progress


def tell(message: str) -> None:
    print(message, file=sys.stderr)


def progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
