"""A document as CSV, Markdown or HTML. Text stays text in each of them."""

import base64
import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cnnbench.report.document import Document, Heading, Notes, Picture, Table


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _csv_value(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_value(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.7g}")
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value  # or a spreadsheet would run it
    return value


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def to_markdown(document: Document, save_picture: Callable[[Picture], str] | None = None) -> str:
    """`save_picture` stores a picture and returns its file's name. Without it, pictures are left out."""
    parts = [f"# {_escaped(document.title)}"]
    for block in document.blocks:
        if isinstance(block, Picture):
            if save_picture is not None:
                parts.append(f"![{_escaped(block.caption)}]({quote(save_picture(block))})")
            continue
        if isinstance(block, Heading):
            parts.append(f"# {_escaped(block.title)}")
            continue
        if block.title:
            parts.append(f"## {_escaped(block.title)}")
        if isinstance(block, Notes):
            parts.append("\n".join(f"- {_escaped(line)}" for line in block.lines))
        else:
            rule = ["---" if index < block.labels else "---:" for index in range(len(block.header))]
            lines = [map(_escaped, block.header), rule, *(map(_escaped, row) for row in block.rows)]
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(parts) + "\n"


def to_png(picture: Picture) -> bytes:
    from matplotlib import rc_context  # slow to import, and a table needs none of it
    from matplotlib.figure import Figure

    figure, content = Figure(layout="constrained"), io.BytesIO()
    with rc_context({"text.parse_math": False}):  # a dollar in a name stays a dollar
        picture.draw(figure)
        figure.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return content.getvalue()


def to_html(document: Document) -> str:
    import jinja2

    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, keep_trailing_newline=True).render(
        document=document,
        is_table=lambda block: isinstance(block, Table),
        is_heading=lambda block: isinstance(block, Heading),
        is_notes=lambda block: isinstance(block, Notes),
        embedded=lambda picture: base64.b64encode(to_png(picture)).decode(),
    )
