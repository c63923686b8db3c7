"""`cnnbench sweep`."""

import hashlib
import itertools
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput, Failure
from cnnbench.fields import FIELDS

PRECISION = 0.02
SWITCHES = ("bias", "interleave", "input_grad", "tf32")


def _list(help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="LIST", help=help)


def command(
    shapes: Annotated[Path | None, typer.Argument(metavar="SHAPES.csv", help="Columns named as these options.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Sweep this model's distinct layers.")] = None,
    input_shape: Annotated[str | None, typer.Option("--input", metavar="NxCxHxW", help="For --model.")] = None,
    type: Annotated[str | None, _list("Filters, all, or FILE.py:FACTORY. [default: comb]")] = None,
    k: Annotated[str | None, _list("[default: 3]", "--k")] = None,
    c: Annotated[str | None, _list("[default: 64]", "--c")] = None,
    cin: Annotated[str | None, _list("[default: --c]")] = None,
    cout: Annotated[str | None, _list("[default: --c]")] = None,
    size: Annotated[str | None, _list("[default: 32]")] = None,
    batch: Annotated[str | None, _list("[default: 32]")] = None,
    padding: Annotated[str | None, _list("same, valid or numbers. [default: same]")] = None,
    stride: Annotated[str | None, _list("[default: 1]")] = None,
    dilation: Annotated[str | None, _list("[default: 1]")] = None,
    groups: Annotated[str | None, _list("Numbers, or depthwise. [default: 1]")] = None,
    next_k: Annotated[str | None, _list("[default: --k]")] = None,
    phase: Annotated[str | None, _list("[default: 0]")] = None,
    uniform: Annotated[str | None, _list("[default: paper]")] = None,
    passes: Annotated[str | None, _list("[default: both]", "--pass")] = None,
    impl: Annotated[str | None, _list("[default: auto]")] = None,
    dtype: Annotated[str | None, _list("[default: float32]")] = None,
    device: Annotated[str | None, _list("[default: auto]")] = None,
    threads: Annotated[str | None, _list("[default: torch's]")] = None,
    launch: Annotated[str | None, _list("[default: eager]")] = None,
    l2: Annotated[str | None, _list("[default: warm]")] = None,
    seed: Annotated[str | None, _list("[default: 0]")] = None,
    bias: Annotated[bool | None, typer.Option("--bias/--no-bias")] = None,
    interleave: Annotated[bool | None, typer.Option("--interleave/--no-interleave")] = None,
    input_grad: Annotated[bool | None, typer.Option("--input-grad/--no-input-grad")] = None,
    tf32: options.Tf32Option = None,
    vary: Annotated[list[str] | None, _list("Switches to try both ways: bias, interleave, input-grad, tf32.")] = None,
    claimed_speedup: options.ClaimOption = None,
    energy: options.EnergyOption = False,
    seconds: Annotated[float, typer.Option(metavar="S", help="Each round samples for a fifteenth of this.")] = 0.6,
    rounds: Annotated[int, options.count("The most processes to measure a case in.")] = 6,
    ray: options.RayOption = None,
    out: options.OutOption = None,
    resume: options.ResumeOption = False,
    overwrite: options.OverwriteOption = False,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Measure a grid of layers, a file of shapes, or a model's layers.

    Options are those of `layer`, as lists (3,5) and ranges (1..4, 8..64+8, 16..256x2).
    """
    given = {
        name: value for name, value in (locals() | {"pass": passes}).items() if name in FIELDS and value is not None
    }

    from cnnbench.sweep import grid
    from cnnbench.sweep.shapes import read

    lists = {name: [value] if name in SWITCHES else grid.parse_list(name, value) for name, value in given.items()}
    for name in options.names(vary, "--vary", [name.replace("_", "-") for name in SWITCHES]) if vary else ():
        lists[name.replace("-", "_")] = [True, False]
    if shapes and model:
        raise BadInput("Give a file of shapes or --model, not both.")
    if input_shape and not model:
        raise BadInput("--input goes with --model. For a grid, use --size and --batch.")
    if "c" in lists and {"cin", "cout"} <= set(lists):
        raise BadInput("--cin and --cout leave nothing for --c to set. Leave it out.")
    options.check_seconds(seconds)
    options.check_claim(claimed_speedup)
    options.check_run_flags(resume, overwrite)
    output.check_exports(export, to_be_made=out)
    rows = read(shapes, lists) if shapes else [{}]
    next(grid.combinations(rows, lists))  # refuses a grid past the limit, before the slow imports

    import torch

    from cnnbench import folder
    from cnnbench.measure.environment import describe_machine, profile_of
    from cnnbench.pools import pool_for
    from cnnbench.report.sweep import document
    from cnnbench.storage import trusting
    from cnnbench.sweep import journal, points, schedule

    if model:
        shape = None if input_shape is None else options.shape(input_shape, "--input", "1x3x224x224")
        rows = points.model_rows(options.model_source(model), shape, "batch" in lists)
    for name in lists:
        if all(name in row or (name == "c" and {"cin", "cout"} <= set(row)) for row in rows):
            raise BadInput(f"{grid.option(name)} would have no effect, because every shape sets its own.")
    with pool_for(ray, ",".join(lists.get("device", ["auto"]))) as pool:
        sampling = {"seconds": seconds, "energy": energy, "precision": PRECISION}
        planned = points.points_of(grid.combinations(rows, lists), pool, claimed_speedup, **sampling)
        digest = hashlib.sha256(repr(planned).encode()).hexdigest()[:8]
        identity = {name: str(given.get(name, "not given")) for name in FIELDS} | {
            "seconds": seconds,
            "the set of cases": digest,
        }
        here = None if ray else describe_machine(torch.device(planned[0].settings.device))
        if here:  # a cluster's records each name their own machine
            identity |= {"machine": here.gpu or here.processor, **here.versions}
        out = out or _default_folder(digest, resume)
        with folder.claimed(out, identity, [journal.NAME], resume, overwrite):
            with output.resumable(out, "rounds"), output.status_line(log=True) as show:
                results = schedule.run(planned, pool, out / journal.NAME, rounds, here, show)
            measured = (result.machine for result in results if result.status != "failed")
            machine = next(measured, None) or here or describe_machine(torch.device("cpu"))
            axes = [name for name, values in lists.items() if len(values) > 1 and name not in ("type", "impl", "pass")]
            axes = [_swept(axis, lists) for axis in axes]
            profile = profile_of("sweep", machine, layers=results, axes=axes)
            with trusting(str(out / journal.NAME)) if resume else nullcontext():
                output.emit(document(profile), profile, format_name, [out / folder.PROFILE, *(export or ())])
    output.fail_on(results)
    if not any(result.measurement for result in results):
        raise Failure(f"Nothing was measured: {results[0].reason}.")


def _swept(axis: str, lists: dict[str, Any]) -> str:
    """Beside --cin or --cout, --c sets only the other one."""
    return (
        {"cin": "cout", "cout": "cin"}.get(next((n for n in ("cin", "cout") if n in lists), ""), axis)
        if axis == "c"
        else axis
    )


def _default_folder(digest: str, resume: bool) -> Path:
    """A new folder for each run of a sweep; --resume takes the latest."""
    free = next(number for number in itertools.count(1) if not Path("runs", f"sweep-{digest}-{number}").exists())
    return Path("runs", f"sweep-{digest}-{max(1, free - resume)}")
