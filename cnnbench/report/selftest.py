"""The tables of `cnnbench selftest`."""

from collections import Counter
from dataclasses import asdict

from cnnbench.records import Profile
from cnnbench.report import layer
from cnnbench.report.document import Block, Document, Notes, Table
from cnnbench.report.machine import provenance


def document(profile: Profile, kernels: bool = False) -> Document:
    counts = Counter(entry.status for entry in (*profile.checks, *profile.layers))  # type: ignore[attr-defined]
    blocks: list[Block] = [
        Table(
            "Checks", ["check", "status", "detail"], [[c.name, c.status, c.detail] for c in profile.checks], labels=3
        ),
        *layer.sections(profile.layers, profile.machine, kernels, brief=True),
        provenance(profile, layer.METHOD),
        Notes(None, [f"{counts['ok']} passed, {counts['failed']} failed, {counts['skipped']} skipped"]),
    ]
    data = [asdict(check) for check in profile.checks] + [layer.data_row(result) for result in profile.layers]
    return Document("cnnbench selftest", blocks, data)
