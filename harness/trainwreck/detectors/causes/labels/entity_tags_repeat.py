"""**What it checks.** A token classifier with B- and I- tags begins each entity once. It reports labels in which a
fifth or more of the B- tags follow the same B- tag, in the first 8 steps.

**Why it hurts.** A word's tag was copied to each of its tokens. The scores look fine, but the pipeline begins a new
entity at each B- tag, and returns names in pieces.

**Known false alarms.** A model that will only be read at each word's first token, as with
`aggregation_strategy="first"`.

**Fix.** Give a word's later tokens the I- tag, or the label -100.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.evidence import summed
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.targets import EntityTags

MIN_REPEATS = 10
SHARE = 0.2


@detector(EntityTags, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    seen = summed(run.require(EntityTags, "No token classifier with B- and I- tags in id2label was seen."))
    beginnings, repeated = seen.beginnings, seen.repeated
    if repeated < max(MIN_REPEATS, SHARE * beginnings):
        return None
    message = lines(
        f"{repeated:,} of {counted(beginnings, 'B- tag')} come straight after the same tag, "
        "as if each token began an entity.",
        "The pipeline will split names into pieces.",
    )
    fix = "When you align the labels with word_ids(), give a word's later tokens the I- tag, or -100."
    return Fault("warning", message, fix, seen.step, {"beginnings": beginnings, "repeated": repeated})
