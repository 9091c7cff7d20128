"""What each stage of the data pipeline did, over all the rows that it was seen with."""

import math

from trainwreck.run.records.base import Named, SourceFile

TARGETS = "tokenizer-targets"  # the stage of what a tokenizer is given as `text_target`
NEXT_DATA_SET = "next-training-set"  # at the first step on a data set other than those trained on so far


class Data(Named, kind="data-stage", parts=("stages",)):
    """`map`, `filter`, `tokenizer` or `chat-template`, say."""

    rows_in: int | None = None
    rows_out: int | None = None
    file: SourceFile[str | None] = None  # with `line`, the user's own code that called it
    line: int | None = None

    @property
    def about(self) -> str:
        """Goes before a count that was estimated from some of the rows."""
        return "about " if self.details.get("rows_read", math.inf) < (self.rows_in or 0) else ""
