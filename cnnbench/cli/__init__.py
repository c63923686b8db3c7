"""The command line. Each command imports torch inside its function, so that `--help` is quick."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

import cnnbench
from cnnbench.cli import compare, layer, listing, model, papers, report, reproduce, selftest, sweep, train, visualize
from cnnbench.cli.output import show
from cnnbench.errors import Failure, note

app = typer.Typer(
    help="A paper says this convolution is cheaper. Is it, on your hardware?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("layer")(layer.command)
app.command("sweep")(sweep.command)
app.command("model")(model.command)
app.command("train")(train.command)
app.command("papers")(papers.command)
app.command("reproduce")(reproduce.command)
app.add_typer(visualize.app, name="visualize")
app.command("list")(listing.command)
app.command("report")(report.command)
app.command("compare")(compare.command)
app.command("selftest")(selftest.command)


def _print_version(asked: bool) -> None:
    if asked:
        show(f"cnnbench {cnnbench.__version__}\n")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    atexit.register(gc.freeze)  # collecting torch's objects on the way out would take half a second
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot encode must not cost the table
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="cnnbench")
    except Failure as error:
        note(f"Error: {error}")
        sys.exit(error.exit_status)
