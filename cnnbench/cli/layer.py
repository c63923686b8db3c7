"""`cnnbench layer`."""

import itertools
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput, Failure, note
from cnnbench.fields import IMPLS, is_file_reference, workload_of
from cnnbench.records import Mode

Launch = StrEnum("Launch", ["eager", "graph", "both"])
L2 = StrEnum("L2", ["warm", "flushed", "both"])
Uniform = StrEnum("Uniform", ["paper", "mean"])


def _pair(help: str, *names: str) -> Any:
    return typer.Option(*names, metavar="N|HxW", help=help)


def command(
    types: Annotated[
        list[str],
        typer.Option("--type", metavar="NAMES", help="From `cnnbench list`, all, or FILE.py:FACTORY."),
    ] = ["comb"],  # noqa: B006
    k: Annotated[str, _pair("The standard kernel's size.", "--k")] = "3",
    c: Annotated[int, options.count("Input and output channels.", "--c")] = 64,
    cin: Annotated[int | None, options.count("Input channels. [default: --c]")] = None,
    cout: Annotated[int | None, options.count("Output channels. [default: --c]")] = None,
    size: Annotated[str, _pair("The input's size.")] = "32",
    batch: Annotated[int, options.count("Images per call.")] = 32,
    padding: Annotated[str, typer.Option(metavar="same|valid|N", help="Zero padding.")] = "same",
    stride: Annotated[str, _pair("Stride.")] = "1",
    dilation: Annotated[str, _pair("Dilation.")] = "1",
    groups: Annotated[str, typer.Option(metavar="N|depthwise", help="Channel groups.")] = "1",
    bias: Annotated[bool, typer.Option(help="Give the layers a bias.")] = True,
    next_k: Annotated[
        int | None, options.count("The next layer's kernel, for the paper's formula. [default: --k]")
    ] = None,
    interleave: Annotated[bool, typer.Option(help="Comb: alternate the mask between channels.")] = True,
    phase: Annotated[int, typer.Option(min=0, max=1, metavar="0|1", help="Comb: which half is convolved.")] = 0,
    uniform: Annotated[Uniform, typer.Option(help="Comb: divide the sum by outputs, or by inputs.")] = Uniform.paper,
    passes: options.PassesOption = options.Passes.both,
    input_grad: Annotated[bool, typer.Option(help="Turn off for a network's first layer.")] = True,
    impl: Annotated[
        list[str], typer.Option(metavar="NAMES", help="auto, all, or any of reference, torch, numba, triton.")
    ] = ["auto"],  # noqa: B006
    claimed_speedup: options.ClaimOption = None,
    dtype: options.DtypeOption = options.Dtype.float32,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    tf32: options.Tf32Option = None,
    launch: Annotated[Launch, typer.Option(help="CUDA: time eager calls or graph replays.")] = Launch.eager,
    l2: Annotated[L2, typer.Option(help="CUDA: leave L2 warm, or flush it before each call.")] = L2.warm,
    energy: options.EnergyOption = False,
    seconds: options.SecondsOption = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Of inputs and weights.")] = 0,
    kernels: options.KernelsOption = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace.")] = None,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Measure filters against the standard layer that they replace."""
    texts = {"k": k, "size": size, "padding": padding, "stride": stride, "dilation": dilation, "groups": groups}
    numbers = {"c": c, "cin": cin, "cout": cout, "batch": batch, "next_k": next_k, "phase": phase}
    switches = {"bias": bias, "interleave": interleave, "uniform": uniform.value, "input_grad": input_grad}
    work = workload_of({name: options.parsed(name, text) for name, text in texts.items()} | numbers | switches)
    impls = options.names(impl, "--impl", IMPLS)
    modes = [Mode(*mode) for mode in itertools.product(options.each(launch), options.each(l2))]
    options.check_seconds(seconds)
    names = options.names(types, "--type")
    own = [name for name in names if is_file_reference(name)]
    options.check_claim(claimed_speedup)
    if claimed_speedup and not own:
        raise BadInput("--claimed-speedup goes with --type FILE.py:FACTORY.")
    output.check_exports(export, trace)

    from cnnbench import bench, cases, filters
    from cnnbench.measure.environment import new_profile, resolve_settings
    from cnnbench.measure.trace import ChromeTrace
    from cnnbench.own_filter import own_filter
    from cnnbench.report.layer import document

    chosen = filters.select([name for name in names if name not in own])
    settings = resolve_settings(device, dtype.value, threads, tf32, seconds=seconds, seed=seed, energy=energy)
    cases.check_modes(modes, settings)
    if settings.device == "cpu" and energy:
        note("Energy is read from an NVIDIA GPU, so on the CPU that field stays empty.")
    cases.check_workload(work, settings, training=passes != "forward")
    chosen += [own_filter(name, claimed_speedup, work, settings, options.each(passes)) for name in own]
    planned = cases.plan(chosen, impls, options.each(passes), work, settings, modes)

    chrome_trace = ChromeTrace() if trace else None
    with output.status_line() as show, redirect_stdout(sys.stderr):  # a user's module may print
        results = bench.run_cases(planned, show, chrome_trace)
    if all(result.status == "skipped" for result in results):
        raise Failure(f"Nothing was measured: {results[-1].reason}.")
    profile = new_profile("layer", settings.device, layers=results)
    trace_file = (trace, chrome_trace.dumps()) if trace and chrome_trace else None
    output.emit(document(profile, kernels), profile, format_name, export, trace_file)
    output.fail_on(results)
