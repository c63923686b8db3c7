"""Progress bars. They go to standard error, since standard output holds the results."""

from rich.console import Console
from rich.progress import Progress


def progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
