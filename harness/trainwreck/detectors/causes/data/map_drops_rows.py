"""**What it checks.** No `Dataset.map(..., batched=True)` before the run returned exactly as many rows for each batch
as the batch has columns, and threw most of the data away in doing so. Older releases of trl call `formatting_func`
through such a map. It also reports a tokenizer whose truncation cuts off 95% of the text or more. That is not checked
where a `map` was read from the cache, and its rows do not show how much was cut.

**Why it hurts.** A batch is a dictionary of columns, so `len(batch)` counts columns. A function that loops over
`range(len(batch))` keeps the first few rows of each 1,000. Nothing fails: the model learns those rows by heart, and
its loss looks excellent. The same comes of a file that is split on the wrong line ending, and so becomes one row.

**Known false alarms.** The map may have made a data set that is not trained on, so this is a warning. Maps that ran
before `trainwreck.watch` was called, and maps of a streamed data set, are not seen.

**Fix.** Loop over one column, as in `range(len(batch["text"]))`, or `zip` the columns.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, Severity, detector, lines
from trainwreck.detectors.map_stages import PARTS, cannot_tell, place_of, unheard_maps
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.preparation import BatchedMap, ShrinkingMaps
from trainwreck.run.records.data import NEXT_DATA_SET, Data

# Packing also leaves few rows, but keeps the bytes.
MAX_SHARE_OF_ROWS, MAX_SHARE_OF_BYTES = 0.1, 0.2
MAX_SHARE_OF_TOKENS, FEW_ROWS = 0.05, 32
MAX_SHARE_OF_TEXT = 2 * MAX_SHARE_OF_TOKENS  # characters only roughly stand for tokens


@detector(ShrinkingMaps, Data, parts=PARTS, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    events = run.events_of(ShrinkingMaps)
    if not events and all(one.name == NEXT_DATA_SET for one in run.events_of(Data)):
        raise NotApplicable("No stage of the data's preparation was seen.")
    maps = [one for event in events for one in event.maps]
    found = max(filter(_counts_columns, maps), key=lambda one: one.rows_given, default=None)
    if found is None:
        return _truncation(run)
    message = lines(
        f"A batched map kept {found.rows_kept:,} of {found.rows_given:,} rows.",
        f"That is {counted(found.columns, 'row')} for each batch, and the data set has "
        f"{counted(found.columns, 'column')}: len(batch) counts columns, not rows.",
        f"The map called {found.function}.",
    )
    fix = "In that function, or in a formatting_func that it calls, loop over len(batch[column]) and not len(batch)."
    stages = (
        one
        for one in run.events_of(Data)
        if (one.rows_in, one.rows_out) == (found.rows_given, found.rows_kept)
    )
    location = next(filter(None, map(place_of, stages)), None) if found.function == "<lambda>" else None
    return Fault("warning", message, fix, events[0].step, vars(found).copy(), location=location)


def _truncation(run: RunView) -> Fault | None:
    if fault := next(filter(None, map(_cut_to_nothing, run.events_of(Data))), None):
        return fault
    for stage in unheard_maps(run):
        if stage.details["share_explained"] < 1 and stage.details.get("share_kept", 1) <= MAX_SHARE_OF_TEXT:
            raise cannot_tell(stage, "how much truncation cut")
    return None


def _cut_to_nothing(stage: Data) -> Fault | None:
    kept, cut = (stage.details.get(name, 0) for name in ("tokens_kept", "tokens_cut"))
    if stage.name != "tokenizer" or not cut or kept > MAX_SHARE_OF_TOKENS * (kept + cut):
        return None
    rows = stage.rows_in or 1
    message = lines(
        f"Truncation keeps only {kept:,} of about {kept + cut:,} tokens.",
        f"The tokenizer was given {counted(rows, 'row')}, of about {(kept + cut) // rows:,} tokens each.",
    )
    fix = (
        "See how the text is split into rows, such as by line endings. Split long texts, or raise max_length."
    )
    # Of long documents, the beginning may be all that is wanted.
    severity: Severity = "warning" if rows < FEW_ROWS else "note"
    return Fault(
        severity, message, fix, stage.step, {"rows": rows, **stage.details}, location=place_of(stage)
    )


def _counts_columns(found: BatchedMap) -> bool:
    return (
        found.rows_kept == found.columns * found.batches
        and found.rows_kept <= MAX_SHARE_OF_ROWS * found.rows_given
        and found.share_of_bytes <= MAX_SHARE_OF_BYTES
    )
