"""What came of running a batch again."""

from trainwreck.run.records.base import Named, Public


class Probe(Named):
    """The name says what was changed."""

    moved: float | None = None  # how far the output moved
    noise: float | None = None  # and how far with no change that could matter
    module: Public[str | None] = None  # the first to differ
