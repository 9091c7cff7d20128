"""**What it checks.** A model that was built from a checkpoint's config also has that checkpoint's weights.
`from_config(config)` and `Model(config)` draw them at random. It warns where those random weights are mostly frozen,
or where the run looks like fine-tuning: an unchanged architecture, a learning rate of 2e-4 at most, and fewer than
100,000 samples. Otherwise it is a note.

**Why it hurts.** The model has the right name and shape and knows nothing. The loss falls, but from far higher, and
the results stay poor.

**Known false alarms.** A short trial of pretraining from scratch, at a low learning rate.

**Fix.** Load the model with `from_pretrained(name, config=config)`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.run.measurements.weights import RandomStart
from trainwreck.run.records.progress import End
from trainwreck.run.records.settings import Settings

FINE_TUNING_RATE = 2e-4
FINE_TUNING_SAMPLES = 100_000
MOSTLY = 0.5


@detector(Settings, End, RandomStart, at="built, trainer")
def check(run: RunView) -> Fault | None:
    found = run.first(RandomStart, "No model was seen being built from a checkpoint's config alone.")
    is_frozen = found.frozen > MOSTLY
    message = lines(
        "The model was built from a checkpoint's config, but its weights are random: they were never loaded.",
        f"{found.frozen:.0%} of them are frozen, and will stay random." if is_frozen else None,
    )
    fix = "Unless you mean to train from scratch, load it with from_pretrained(name, config=config)."
    is_a_mistake = found.same_architecture and (is_frozen or _looks_like_fine_tuning(run))
    return Fault("warning" if is_a_mistake else "note", message, fix, found.step, found.measurements())


def _looks_like_fine_tuning(run: RunView) -> bool:
    rank, taken = run.ranks[0], len(run.curve("loss"))
    planned = run.settings.get("max_steps") or (taken if run.finished else None)
    rates = run.curve("learning_rate").values
    rate = run.settings.get("learning_rate") or rates.max(initial=0)
    if not planned or not taken or rate > FINE_TUNING_RATE:
        return False
    return len(rank.samples) * len(run.ranks) / taken * planned < FINE_TUNING_SAMPLES
