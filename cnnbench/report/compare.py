"""The tables of `cnnbench compare`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from cnnbench.analysis import race_warnings
from cnnbench.changes import Change, Comparison
from cnnbench.records import Profile
from cnnbench.report.document import MISSING, Block, Document, Notes, Table, fixed, interval, scaled, significant
from cnnbench.report.machine import describe
from cnnbench.slowdown import FEW_ROUNDS, OTHER_PLACEMENT

METHOD = (
    "A change is new time over old. Where conditions are the same, it must also show relative to the stock baseline, "
    "which removes the machine's drift. Rounds are compared where their threads were placed alike. The ranges come "
    "from the variation between rounds, and hold together with 95% confidence."
)
ALLOWANCES = {
    FEW_ROUNDS: "too few processes to show how they vary; `cnnbench sweep` uses several",
    OTHER_PLACEMENT: "threads that were placed differently in the two runs, or whose placement was not recorded",
}


def document(names: Sequence[str], profiles: Sequence[Profile], found: Comparison) -> Document:
    data = [_data_row(change) for change in found.changes]
    sources = [
        f"{name}: {describe(profile.machine)}, {profile.created}" for name, profile in zip(names, profiles, strict=True)
    ]
    verdicts = Counter(row["verdict"] for row in data)
    rows = [
        [
            row["case"],
            row["verdict"],
            *(significant(row[key]) for key in ("old_ms", "new_ms")),
            fixed(row["change"]),
            interval(c.slowdown),
        ]
        for row, c in zip(data, found.changes, strict=True)
    ]
    blocks: list[Block] = [
        Notes(None, [*sources, ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())]),
        Table("Cases", ["case", "verdict", "old, ms", "new, ms", "change", "range"], rows, labels=2),
    ]
    differing = dict.fromkeys((name, *values) for change in found.changes for name, values in change.differing.items())
    if differing:
        cells = [[MISSING if value is None else str(value) for value in row] for row in differing]
        blocks.append(Table("Settings that differ", ["setting", "old", "new"], cells, labels=3))
    for name, labels in zip(names, (found.only_old, found.only_new), strict=True):
        if labels:
            blocks.append(Notes(f"Only in {name}", labels, warning=True))
    races = [case.race for change in found.changes for case in (change.old, change.new) if case.race]
    if warnings := list(dict.fromkeys(warning for race in races for warning in race_warnings(race))):
        blocks.append(Notes("Warnings", warnings, warning=True))
    allowances = Counter(change.found.allowance for change in found.changes if change.found)
    lines = [
        f"{allowances[share]:,} of {len(data):,} cases have a fixed allowance of {share:.0%} in their range: {cause}."
        for share, cause in ALLOWANCES.items()
        if allowances[share]
    ]
    if lines:
        blocks.append(Notes("Wide ranges", lines, warning=True))
    unmatched = {"only in old": found.only_old, "only in new": found.only_new}
    data += [{"case": label, "verdict": verdict} for verdict, labels in unmatched.items() for label in labels]
    return Document("cnnbench compare", [*blocks, Notes("Method", [METHOD])], data)


def _data_row(change: Change) -> dict[str, Any]:
    return {
        "case": change.label,
        "verdict": change.verdict,
        "old_ms": scaled(change.old.seconds, 1e3),
        "new_ms": scaled(change.new.seconds, 1e3),
        **dict(zip(("change", "change_low", "change_high"), change.slowdown or [None] * 3, strict=True)),
        "differing": " ".join(change.differing),
    }
