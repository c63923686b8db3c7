"""Training curves, and test error against measured time."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from cnnbench.outcomes import Outcome
from cnnbench.records import Epoch, Network
from cnnbench.report.document import COLOURS, MARKERS, Picture

# The comb paper's Fig. 2: what each panel varies, as Network fields.
EFFECTS = {
    "Mask interleaving": ("interleave",),
    "BatchNorm": ("norm",),
    "Width": ("width",),
    "Against standard": ("filter", "multiplier"),
}


def pictures(outcomes: Sequence[Outcome], caveat: str) -> Iterator[Picture]:
    outcomes = [outcome for outcome in outcomes if outcome.finished]
    if outcomes:
        yield Picture(
            "curves",
            f"Test error (solid) and training loss (dotted), as the mean over seeds. {caveat}",
            partial(_draw_curves, outcomes, caveat),
        )
        yield Picture(
            "time", f"Test error against measured training time. {caveat}", partial(_draw_time, outcomes, caveat)
        )


def _series(outcome: Outcome, value: Callable[[Epoch], float]) -> list[float]:
    by_epoch = zip(*(run.history for run in outcome.finished), strict=False)
    return [statistics.fmean(map(value, epochs)) for epochs in by_epoch]


def _style(outcomes: Sequence[Outcome], outcome: Outcome) -> dict[str, Any]:
    index = next(i for i, other in enumerate(outcomes) if other is outcome)
    every = max(1, outcome.training.recipe.epochs // 12)
    marker = {"marker": MARKERS[index % len(MARKERS)], "markersize": 3.5, "markevery": every}
    return {"color": COLOURS[index % len(COLOURS)], "label": outcome.training.network.label, **marker}


def _panels(outcomes: Sequence[Outcome]) -> list[tuple[str, list[Outcome]]]:
    """One panel for each effect that the stacks vary; otherwise one for each model."""
    panels = []
    for depth, (effect, fields) in itertools.product((8, 16), EFFECTS.items()):
        usual = vars(Network("stack", "comb", depth, 64))
        members = [
            outcome
            for outcome in outcomes
            if all(value == usual[name] or name in fields for name, value in vars(outcome.training.network).items())
        ]
        if len(members) > 1:
            panels.append((f"{effect}, depth {depth}", members))
    if all(any(outcome in members for _, members in panels) for outcome in outcomes):
        return panels
    names = dict.fromkeys(outcome.training.network.model for outcome in outcomes)
    return [(name, [outcome for outcome in outcomes if outcome.training.network.model == name]) for name in names]


def _finish(axes: Any, x_label: str) -> None:
    axes.set(xlabel=x_label, ylabel="test error (%)")
    axes.grid(alpha=0.25)


def _draw_curves(outcomes: Sequence[Outcome], caveat: str, figure: Any) -> None:
    panels = _panels(outcomes)
    columns = len(panels) if len(panels) <= 3 else 2
    rows = -(-len(panels) // columns)
    figure.set_size_inches(max(7, 4.4 * columns), 4.2 * rows)
    figure.suptitle(caveat, fontsize=10)
    for index, (title, members) in enumerate(panels, start=1):
        errors = figure.add_subplot(rows, columns, index, title=title)
        losses = errors.twinx()
        for outcome in members:
            style, curve = _style(outcomes, outcome), _series(outcome, lambda epoch: epoch.test_error)
            epochs = range(1, len(curve) + 1)
            errors.plot(epochs, curve, **style)
            losses.plot(epochs, _series(outcome, lambda epoch: epoch.loss), ":", color=style["color"])
        _finish(errors, "epoch")
        errors.xaxis.get_major_locator().set_params(integer=True)
        errors.set_ylabel("test error (%), solid")
        losses.set_ylabel("training loss, dotted")
        errors.legend(fontsize=8, loc="upper right")


def _draw_time(outcomes: Sequence[Outcome], caveat: str, figure: Any) -> None:
    figure.set_size_inches(7.5, 4.4)
    figure.suptitle(caveat, fontsize=10)
    axes = figure.add_subplot()
    for outcome in outcomes:
        seconds = list(itertools.accumulate(_series(outcome, lambda epoch: epoch.seconds)))
        axes.plot(seconds, _series(outcome, lambda epoch: epoch.test_error), **_style(outcomes, outcome))
    _finish(axes, "training time (s)")
    axes.set_xlim(left=0)
    figure.legend(fontsize=8, loc="outside right center")
