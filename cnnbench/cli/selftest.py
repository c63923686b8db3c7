"""`cnnbench selftest`."""

from pathlib import Path
from typing import Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import Failure


def command(
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    timings: Annotated[bool, typer.Option(help="Also time the standard shapes.")] = True,
    kernels: options.KernelsOption = False,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Check every implementation and instrument on a device.

    The profile goes to selftest-DATE-TIME.json in this folder, unless --export names a .json file.
    """
    from datetime import datetime

    exports = list(export or ())
    if not any(path.suffix.lower() == ".json" for path in exports):
        exports.append(Path(f"selftest-{datetime.now():%Y%m%d-%H%M%S}.json"))
    output.check_exports(exports)

    from cnnbench import selftest
    from cnnbench.measure.environment import new_profile, resolve_settings
    from cnnbench.report.selftest import document

    settings = resolve_settings(device, "float32", threads, None, seconds=selftest.TIMED_S)
    with output.status_line() as show:
        checks, layers = selftest.run(settings, timings, show)
    profile = new_profile("selftest", settings.device, checks=checks, layers=layers)
    output.emit(document(profile, kernels), profile, format_name, exports)
    if failed := [entry.status for entry in checks].count("failed") + [r.status for r in layers].count("failed"):
        raise Failure(f"{failed} of the self-test's checks failed.")
