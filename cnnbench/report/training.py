"""The tables of `cnnbench train` and `cnnbench reproduce`."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from cnnbench.analysis import SMALLEST_DIFFERENCE, is_busy, paired_speedup, race_warnings
from cnnbench.outcomes import Outcome, error_difference, mean
from cnnbench.presets import EXPERIMENTS
from cnnbench.printed import FUSED_INFERENCE_SPEEDUP
from cnnbench.records import Profile, Recipe, Run
from cnnbench.report import curves
from cnnbench.report.document import (
    MISSING,
    Block,
    Document,
    Notes,
    Table,
    exact,
    fixed,
    interval,
    scaled,
    significant,
    speedup_columns,
)
from cnnbench.report.machine import device_line, provenance

METHOD = (
    "Errors are after the last epoch; spread is the standard deviation over seeds, and best is by test error. "
    "An epoch's time is its training steps alone. The speed-up is from whole steps that alternate with the "
    "standard network's. Peak memory is one step's, beyond weights, momentum and data."
)


def document(profile: Profile, kernels: bool = False) -> Document:
    outcomes = [Outcome(training) for training in profile.trainings]
    first, experiment = profile.trainings[0], EXPERIMENTS.get(profile.experiment or "")
    seeds = experiment.seeds if experiment else 1
    departures = list(dict.fromkeys(text for outcome in outcomes for text in outcome.departures(seeds)))
    data = first.data
    setting = [f"Data: {data.name}, {data.train:,} training and {data.test:,} test images"]
    devices = dict.fromkeys(device_line(each.machine or profile.machine, each.settings) for each in profile.trainings)
    setting += [f"Recipe: {describe_recipe(first.recipe)}", *devices]
    title = f"cnnbench train: {first.network.model}"
    if experiment:
        if not set(experiment.networks) <= {training.network for training in profile.trainings}:
            departures.append(f"{len(outcomes)} of {len(experiment.networks) + len(experiment.rivals)} networks")
        title = f"cnnbench reproduce: {profile.experiment}"
        scope = f"Not the full protocol, so not a reproduction of {experiment.source}: {', '.join(departures)}"
        setting.insert(0, scope if departures else f"The full protocol of {experiment.source}")

    blocks: list[Block] = [Notes(None, setting), _errors(outcomes, seeds), _speed(outcomes), _cost(outcomes)]
    if findings := [*_differences(outcomes), *_fusion(outcomes), *_speed_caveats(outcomes)]:
        blocks.append(Notes("Findings", findings))
    if problems := list(dict.fromkeys(_problems(outcomes))):
        blocks.append(Notes("Warnings", problems, warning=True))
    blocks += curves.pictures(outcomes, ", ".join(dict.fromkeys([data.name, *departures])))
    blocks.append(provenance(profile, METHOD))
    return Document(title, blocks, [_data_row(o, run, seeds) for o in outcomes for run in o.training.runs])


def describe_recipe(recipe: Recipe) -> str:
    optional = {
        f"{'Nesterov ' * recipe.nesterov}momentum {recipe.momentum:g}": recipe.momentum,
        f"weight decay {recipe.weight_decay:g}": recipe.weight_decay,
        f"warm-up {recipe.warmup:.0%}": recipe.warmup,
        f"label smoothing {recipe.label_smoothing:g}": recipe.label_smoothing,
        f"crop {recipe.crop}": recipe.crop,
        "flip": recipe.flip,
        "bfloat16 autocast": recipe.amp,
        "CUDA graph": recipe.graph,
    }
    always = f"{recipe.epochs} epoch{'s' * (recipe.epochs != 1)}", f"batch {recipe.batch}"
    rate = f"SGD at {recipe.lr:g} ({recipe.schedule})"
    return ", ".join([*always, rate, *(text for text, applies in optional.items() if applies)])


def _table(title: str, columns: dict[str, list[str]], outcomes: Sequence[Outcome]) -> Table:
    """Columns with nothing in them are left out."""
    kept = {"network": [outcome.training.network.label for outcome in outcomes]}
    kept |= {name: cells for name, cells in columns.items() if any(cell != MISSING for cell in cells)}
    return Table(title, list(kept), list(zip(*kept.values(), strict=True)))


def _errors(outcomes: Sequence[Outcome], seeds: int) -> Table:
    printed = [outcome.printed_errors for outcome in outcomes]
    several = any(len(outcome.errors) > 1 for outcome in outcomes)
    columns = {
        "runs": [str(len(o.errors)) for o in outcomes],
        "test\nmean" if several else "test": [fixed(mean(o.errors)) for o in outcomes],
        "test\nspread": [fixed(o.spread) for o in outcomes],
        "test\nbest": [fixed(min(o.errors, default=None) if several else None) for o in outcomes],
        "paper's\ntest": [fixed(row.test_error if row else None) for row in printed],
        "train": [
            fixed(mean([run.train_error for run in o.finished if run.train_error is not None])) for o in outcomes
        ],
        "paper's\ntrain": [fixed(row.train_error if row else None) for row in printed],
        "differs\nfrom paper": [", ".join(o.departures(seeds)) or MISSING for o in outcomes],
    }
    return _table("Error, % (accuracy is 100 minus this)", columns, outcomes)


def _speed(outcomes: Sequence[Outcome]) -> Table:
    columns = {
        "epoch, s": [significant(o.epoch_s) for o in outcomes],
        "paper": [fixed(o.printed.speedup if o.printed else None, 1) for o in outcomes],
        "counted": [fixed(o.training.baseline_macs / o.training.macs) for o in outcomes],
        "measured": [fixed(o.speedup.value) if o.speedup else "baseline" for o in outcomes],
        "95% interval": [interval(o.speedup) for o in outcomes],
    }
    return _table("Training speed-up over the standard network", columns, outcomes)


def _cost(outcomes: Sequence[Outcome]) -> Table:
    columns = {
        "impl": [o.training.impl for o in outcomes],
        "parameters": [exact(o.training.params) for o in outcomes],
        "MACs an image": [exact(o.training.macs) for o in outcomes],
        "paper's, M": [fixed(o.printed_errors.mega_macs if o.printed_errors else None) for o in outcomes],
        "peak MiB": [significant(scaled(o.training.peak_bytes, 2**-20)) for o in outcomes],
    }
    return _table("Cost", columns, outcomes)


def _rivals(own: Outcome, outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """An ablation is compared with plain comb; a filter with the standard network and with one of equal cost."""
    network = own.training.network
    plain = replace(network, interleave=True, norm="pre")
    for other in outcomes:
        theirs = other.training.network
        equal_cost = theirs.baseline == network.baseline and abs(other.training.macs / own.training.macs - 1) < 0.05
        if network != plain and any(o.training.network == plain for o in outcomes):
            wanted = theirs == plain
        else:
            wanted = theirs == network.baseline or (theirs.filter == "standard" != network.filter and equal_cost)
        if wanted and other is not own and other.errors:
            yield other


def _differences(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for own in (outcome for outcome in outcomes if outcome.errors):
        for other in _rivals(own, outcomes):
            difference, noise, over_seeds = error_difference(own, other)
            if abs(difference) <= noise:
                verdict = f"within the noise ({noise:.2f})"
            elif over_seeds:
                verdict = f"beyond the noise ({noise:.2f})"
            else:
                verdict = f"beyond the test set's noise ({noise:.2f}), but one run cannot show how seeds vary"
            names = own.training.network.label, other.training.network.label
            yield f"{names[0]} against {names[1]}: {difference:+.2f} points of test error, {verdict}."


def _speed_caveats(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        training, network = outcome.training, outcome.training.network
        if outcome.speedup and outcome.speedup.low > SMALLEST_DIFFERENCE * training.baseline_macs / training.macs:
            yield f"{network.label} passes its counted ratio. The excess comes from the kernels, not from the filter."
        width = round((network.width or 64) * network.multiplier)
        if network.filter == "standard" and network.multiplier != 1 and width % 8:
            yield f"{network.label} has widths such as {width}, which fill no vector, so its time overstates its cost."


def _fusion(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        if fusion := outcome.training.fusion:
            gain = paired_speedup(fusion.race.baseline, fusion.race.candidate)
            yield (
                f"Fusing the trained {outcome.training.network.label} keeps {fusion.same_predictions:,} of "
                f"{fusion.images:,} test predictions (logits differ by at most {fusion.largest_difference:.0e}) and "
                f"makes inference {gain.value:.2f} times as fast ({interval(gain)}, batch {fusion.batch}). "
                f"The paper says up to {FUSED_INFERENCE_SPEEDUP}."
            )


def _problems(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        training = outcome.training
        if training.data.note:
            yield training.data.note
        for run in training.runs:
            if run.failure:
                yield f"{training.network.label}, seed {run.seed}, was stopped and is left out: {run.failure}."
        for race in (training.race, training.fusion and training.fusion.race):
            if race:
                yield from race_warnings(race)
        # A very short epoch has no load, so one slow epoch among them must not speak for all.
        loads = [epoch.other_load or 0 for run in training.runs for epoch in run.history]
        if loads and is_busy(statistics.median(loads)):
            yield "The machine was busy with other work during training, so the epoch times are too long."


def _data_row(outcome: Outcome, run: Run, seeds: int) -> dict[str, Any]:
    training, printed, done = outcome.training, outcome.printed_errors, run in outcome.finished
    times = [epoch.seconds for epoch in run.history]
    return {
        "model": training.network.model,
        "filter": training.network.filter,
        "seed": run.seed,
        "dataset": training.data.name,
        "params": training.params,
        "macs": training.macs,
        "epochs": len(run.history),
        "train_error": run.train_error,
        "test_error": run.history[-1].test_error if done else None,
        "epoch_s": statistics.median(times) if times else None,
        **speedup_columns(outcome.speedup),
        "counted_speedup": training.baseline_macs / training.macs,
        "paper_speedup": outcome.printed and outcome.printed.speedup,
        "paper_train_error": printed and printed.train_error,
        "paper_test_error": printed and printed.test_error,
        "peak_bytes": training.peak_bytes,
        "network": training.network.label,
        **{name: value for name, value in asdict(training.network).items() if name not in ("model", "filter", "plan")},
        "impl": training.impl,
        "device": training.settings.device,
        "host": run.host,
        "differs_from_paper": ", ".join(outcome.departures(seeds)),
        "status": "ok" if done else "failed",
        "note": " ".join(filter(None, (run.failure, training.data.note))),
    }
