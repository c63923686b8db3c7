"""The comparisons as tables, with each reason once below its table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from cnnbench.papers.comparison import CLOSE_WITHIN, EXPLAINED_WITHIN, Comparison, Section, Status
from cnnbench.report.document import Block, Document, Notes, Table, fixed

_ANOTHER_WAY = f"the paper's way of counting comes within {EXPLAINED_WITHIN:.1%}"
MEANINGS: dict[Status, str] = {
    "exact": "ours rounds to the printed value",
    "close": f"ours is within {CLOSE_WITHIN:.0%}, and {_ANOTHER_WAY}",
    "erratum": f"the paper contradicts itself, or repeating its mistake comes within {EXPLAINED_WITHIN:.1%}",
    "not reproduced": "none of these",
}


def document(sections: Sequence[Section]) -> Document:
    data = [_plain(section, row) for section in sections for row in section.rows]
    counts = Counter(row["status"] for row in data)
    summary = [f"{counts[status]} {status}: {meaning}." for status, meaning in MEANINGS.items()]
    summary.append("Accuracy and time need training: see cnnbench reproduce.")
    blocks = [block for section in sections for block in _blocks(section)]
    return Document("cnnbench papers", [*blocks, Notes(f"{len(data)} figures", summary)], data)


def _reason(row: Comparison) -> str | None:
    return None if row.status == "exact" else row.reason


def _plain(section: Section, row: Comparison) -> dict[str, Any]:
    return {
        "source": section.title,
        "figure": row.name,
        "printed": round(row.printed, row.digits),
        "ours": row.ours,
        "papers_way": row.cause.value if row.cause else None,
        "status": row.status,
        "reason": _reason(row),
    }


def _blocks(section: Section) -> Iterator[Block]:
    reasons = list(dict.fromkeys(filter(None, map(_reason, section.rows))))
    has_causes = any(row.cause for row in section.rows)

    def cells(row: Comparison) -> list[str]:
        digits, reason = 2 if row.digits else 0, _reason(row)
        return [
            row.name + (f" ({reasons.index(reason) + 1})" if reason else ""),
            fixed(row.printed, row.digits),
            fixed(row.ours, digits),
            *([fixed(row.cause.value if row.cause else None, digits)] if has_causes else []),
            row.status,
        ]

    header = [section.subject, "printed", "ours", *(["paper's way"] if has_causes else []), "status"]
    yield Table(section.title, header, [cells(row) for row in section.rows])
    if lines := [*(f"({number}) {reason}" for number, reason in enumerate(reasons, start=1)), *section.notes]:
        yield Notes(None, lines)
