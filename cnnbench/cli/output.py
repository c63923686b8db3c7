"""Results go to standard output and to files; progress and notes go to standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from cnnbench.errors import BadInput, Failure, library_notes, note, write_now
from cnnbench.files import check_writable, readable, replacing, write_text

if TYPE_CHECKING:
    from cnnbench.records import LayerResult, Profile
    from cnnbench.report.document import Document, Picture

EXTENSIONS = (".csv", ".md", ".html", ".json")
LOG_EVERY_S = 15.0


def check_exports(
    paths: Sequence[Path] | None,
    other: Path | None = None,
    to_be_made: Path | None = None,
    sources: Sequence[Path] = (),
) -> None:
    """`other` is a further file that the command writes, such as a trace; `to_be_made` is a folder that it makes."""
    if other is not None:
        check_writable(other)
        if other.resolve() in [path.resolve() for path in paths or ()]:
            raise BadInput(f"--export and another option both name {other}. Give each a file of its own.")
    for path in paths or ():
        if path.resolve() in [source.resolve() for source in sources]:
            raise BadInput(f"--export {path} would replace a profile that this command reads. Choose another name.")
        if path.suffix.lower() not in EXTENSIONS:
            raise BadInput(f"Cannot tell what to write to {path}. End its name in {', '.join(EXTENSIONS)}.")
        if to_be_made is None or to_be_made.exists() or path.parent.resolve() != to_be_made.resolve():
            check_writable(path)


def emit(
    document: "Document",
    profile: "Profile | None",
    format_name: str,
    exports: Sequence[Path] | None,
    other: tuple[Path, str] | None = None,
) -> None:
    """Every destination is tried, so that a full disk does not cost the other copies. `other` is a further file."""
    from cnnbench.report.document import Notes

    failures = []

    @contextmanager
    def attempt() -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            failures.append(str(failure))

    for path in exports or ():
        with attempt():
            _save(path, _render(document, profile, path.suffix.lower()[1:], path))
    if other is not None:
        with attempt():
            _save(*other)
    with attempt():
        show(_render(document, profile, format_name, None))
    for block in document.blocks:
        if format_name != "table" and isinstance(block, Notes) and block.warning:
            note("\n".join(block.lines))
    if failures:
        raise Failure(" ".join(failures))


def _save(path: Path, text: str) -> None:
    write_text(path, text)
    note(f"Wrote {path}")


def show(text: str) -> None:
    """Print results. A reader that has seen enough, such as `head`, is no failure."""
    try:
        write_now(text, sys.stdout)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise Failure(f"Could not write to standard output: {error.strerror}.") from error


def _render(document: "Document", profile: "Profile | None", format_name: str, path: Path | None) -> str:
    import json

    from rich.console import Console

    from cnnbench import storage
    from cnnbench.report import formats, terminal

    def save_picture(picture: "Picture") -> str:
        assert path is not None
        target = path.with_name(f"{path.stem}-{picture.name}.png")
        with replacing(target) as draft:
            draft.write_bytes(formats.to_png(picture))
        return readable(target.name)

    if format_name == "table":
        console = Console(highlight=False)
        with console.capture() as captured:
            terminal.show(document, console)
        return captured.get()
    if format_name == "csv":
        return formats.to_csv(document.data)
    if format_name == "md":
        return formats.to_markdown(document, save_picture if path else None)
    if format_name == "html":
        return formats.to_html(document)
    return json.dumps(document.data, indent=1) + "\n" if profile is None else storage.dumps(profile, document.data)


def fail_on(results: Sequence["LayerResult"]) -> None:
    for result in results:
        if result.status == "failed":
            raise Failure(f"{result.filter} ({result.impl}) failed: {result.reason}.")


def occasional_notes() -> Callable[[str], None]:
    """For progress in a log: the first line, and then one every few seconds."""
    last = -LOG_EVERY_S

    def log(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_EVERY_S:
            last = time.monotonic()
            note(text)

    return log


@contextmanager
def resumable(folder: Path, units: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note(f"Interrupted. Finished {units} are saved in {folder}; add --resume to continue.")
        raise typer.Exit(130) from None


@contextmanager
def status_line(log: bool = False) -> Iterator[Callable[[str], None]]:
    """A line that says what is running. It is redrawn only when told, never by a thread during a timing.

    With `log`, standard error gets the line now and then even if it is not a terminal.
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        with library_notes():
            yield occasional_notes() if log else lambda text: None
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live, library_notes():
        yield lambda text: live.update(Text(text), refresh=True)
