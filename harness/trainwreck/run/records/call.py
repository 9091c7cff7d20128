"""The calls that matter, in the order in which they were made."""

from trainwreck.run.records.base import Named, Private, Public, SourceFile


class Call(Named, parts=("calls",)):
    """`backward`, `step` or `load`, say. The details are its scalar arguments, and what came of it."""

    # The user's own code that made the call, as in `Place`.
    file: SourceFile[str | None] = None
    line: int | None = None
    keywords: Public[dict[str, int] | None] = None
    source: Private[list[str] | None] = None
