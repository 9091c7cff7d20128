"""The summary's look at what the model was given: one sample, its tokens, and the other inputs of a batch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from trainwreck.report.inspection_text import answers_text
from trainwreck.report.table import cell
from trainwreck.report.text import figure
from trainwreck.run.model import Run
from trainwreck.run.records.batch import Batch
from trainwreck.run.samples import DamagedBatch, Sample
from trainwreck.run.tokens import IGNORED

MOST_STRETCHES, MOST_TOKENS, MOST_TAGS = 6, 24, 12


def sample_lines(run: Run) -> Iterator[str]:
    for step in run.batches.steps()[:1]:
        with suppress(DamagedBatch):
            readable = [sample for sample in run.batches.samples(step) if sample.text]
            for sample in readable[len(readable) // 2 :][:1]:
                yield from _text(sample, step)
    for batch in [one for one in run.events_of(Batch) if one.phase == "train"][:1]:
        yield from _tags(batch)
        for given in batch.inputs:
            if given.mean is not None and given.std is not None:
                yield (
                    f"Input {cell(given.name, 40)} in the first batch: shape {given.shape}, "
                    f"mean {figure(given.mean)}, standard deviation {figure(given.std)}"
                )


def _text(sample: Sample, step: int) -> Iterator[str]:
    row = "" if sample.row is None else f", row {sample.row:,}"
    parts = [
        (is_label, "".join(token.text for token in tokens))
        for is_label, tokens in groupby(sample.tokens, lambda token: token.supervised)
    ]
    how = " The loss is computed on what stands in [[ ]]." * any(is_label for is_label, _ in parts)
    yield f"Step {step:,}{row}.{how}"
    marked = [f"[[{cell(text, 240)}]]" if is_label else cell(text, 240) for is_label, text in parts]
    yield "".join(marked[:MOST_STRETCHES]) + " [...]" * (len(marked) > MOST_STRETCHES)
    yield f"Its first tokens: {cell('|'.join(token.text for token in sample.tokens[:MOST_TOKENS]), 200)}"
    if sample.answers:
        yield cell(answers_text(sample), 300)


def _tags(batch: Batch) -> Iterator[str]:
    """A token classifier's labels, which the decoded text does not show."""
    tokens = batch.tokens
    if tokens is None or tokens.labels is None or tokens.made_up or tokens.labels_are_apart:
        return
    with suppress(ValueError):  # they are damaged
        labels = tokens.labels.read()
        counts = Counter(labels[labels != IGNORED].tolist())
        if "causal" not in batch.traits and counts and max(counts) < MOST_TAGS:
            tags = ", ".join(f"{count:,} of class {tag}" for tag, count in counts.most_common())
            yield f"Labels in the first batch: {tags}"
