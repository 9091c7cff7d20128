"""**What it checks.** Where the rows of a causal model's data have labels of their own, the batch still has them.
The recorder compares what the collator is given with what the model is fed.

**Why it hurts.** `DataCollatorForLanguageModeling` replaces `labels` with a copy of `input_ids`. A masked prompt
is then trained on after all, and labels that held the answer are lost.

**Known false alarms.** A `labels` column that is left over, in a run that is meant to train on the whole text.
It is not checked where worker processes collate the rows of a data set class of your own.

**Fix.** Use a collator that pads the labels it is given, such as `DataCollatorForSeq2Seq`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.data import Collation

SLACK_PER_ROW = 2  # a collator may add or mask a BOS and an EOS


@detector(Collation, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    events = run.require(
        Collation, "No rows with labels of their own were seen on their way to a causal model."
    )
    event = next(filter(_overwritten, events), None)
    if event is None:
        return None
    message = lines(
        "The collator throws away the data's labels, and trains on a copy of input_ids.",
        f"In a batch of {counted(event.rows, 'row')}, the data masks {event.masked:,} of "
        f"{event.tokens:,} tokens, yet {event.fed_labels:,} are in the loss."
        if event.masked
        else "The data's labels are other tokens than its inputs, and none of them reaches the loss.",
    )
    fix = "Use a collator that keeps labels, such as DataCollatorForSeq2Seq, and not DataCollatorForLanguageModeling."
    if not event.masked:
        fix = f"Join prompt and answer in input_ids, and mask the prompt in labels. {fix}"
    return Fault(
        "error", message, fix, event.step, event.measurements(), rank=event.rank, setting="data_collator"
    )


def _overwritten(event: Collation) -> bool:
    slack = SLACK_PER_ROW * event.rows
    as_the_inputs = event.fed_copies == event.fed_labels and abs(event.tokens - event.fed_labels) <= slack
    return as_the_inputs and event.own > slack and event.fed_labels > event.tokens - event.own + slack
