"""**What it checks.** Where a trl trainer is given a `formatting_func`, the text that it writes is in the tokens
that the model trains on. If the data set is already tokenized, the recorder formats its first few rows and
compares them with their tokens, and with what the trainer made of them: trl 0.7 formats such rows anew.

**Why it hurts.** SFTTrainer skips the formatter for a data set that has an `input_ids` column. The model
trains on whatever was tokenized, its loss falls, and it never learns the format that it is prompted with.

**Known false alarms.** A formatter that was left in the script on purpose and is not meant to run. It is not
checked for a trainer that was built before `trainwreck.watch` was called.

**Fix.** Give the trainer the raw text, with no `input_ids` column, or format the text before you tokenize it.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import quoted
from trainwreck.run.measurements.data import Formatter


@detector(Formatter, at="trainer", warned="formatting function|formatting_func")
def check(run: RunView) -> Fault | None:
    found = run.first(Formatter, "No formatting function was seen.")
    if 2 * found.without_format <= found.rows:
        return None
    message = lines(
        "The model never sees the formatted text: the data set already has input_ids, so formatting_func is skipped.",
        f"{found.without_format} of the {found.rows} rows checked lack the format.",
        f"The formatter writes {quoted(found.formatted)}" if found.formatted is not None else None,
        f"The model is fed {quoted(found.fed)}" if found.fed is not None else None,
    )
    fix = "Give the trainer the raw text with no input_ids column, or format it before you tokenize."
    return Fault("error", message, fix, found.step, found.measurements())
