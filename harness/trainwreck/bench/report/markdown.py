"""Markdown in which a case's or a log's own words stay words."""

import re
from collections.abc import Sequence

from trainwreck.report.text import plain


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(inert(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def inert(text: str) -> str:
    """`<eos>` outside backticks would be taken for a tag, and vanish."""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", plain(text))


def quoted(text: str) -> str:
    """As code, where nothing is a link, a picture or a mention."""
    return f"`{text.replace('`', chr(39))}`" if text else ""
