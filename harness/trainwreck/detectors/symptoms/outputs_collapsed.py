"""**What it checks.** The model uses its input. At the first step, at step 32, and whenever the steps have doubled, the
recorder runs a few samples in eval mode. It reports outputs that once differed and no longer do, at two such looks or
at the last of a finished run.

**Why it hurts.** Updates that are too large wipe out what the layers knew of the input. The model settles on the
commonest answer, and the loss stays at that of a constant guess. It seldom recovers.

**Known false alarms.** A task whose targets are all the same. Language models are not judged.

**Fix.** Lower the learning rate, or add a warm-up. A pretrained encoder usually needs 1e-5 to 5e-5.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.model import OutputSpread
from trainwreck.run.records.progress import End

SHARE_OF_SIZE = 1e-3
SHARE_OF_EARLIER = 0.1


@detector(
    OutputSpread,
    End,
    needs_recording=True,
    at="arguments, optimizer",
    follows=("optimizer", "gradient", "loss", "precision"),
    sure="once-it-lasts",
)
def check(run: RunView) -> Fault | None:
    looks = [look for look in run.on_first_rank(OutputSpread) if look.samples > 1]
    if len(looks) < 2:
        raise NotApplicable("It needs 32 steps of a model that has one output for each sample.")
    widest = max(look.spread for look in looks)
    alike = [
        look.spread <= SHARE_OF_SIZE * look.size and look.spread < SHARE_OF_EARLIER * widest for look in looks
    ]
    if not all(alike[-1:] if run.finished else alike[-2:]):
        return None
    first = looks[len(alike) - alike[::-1].index(False)]
    rate = float(run.curve("learning_rate").values.max(initial=0))
    message = lines(
        f"Since step {first.step:,} or sooner, the model gives the same output for every input.",
        f"{counted(looks[-1].samples, 'sample')} now differ by {looks[-1].spread:.1g}, and once did by {widest:.1g}.",
        f"The learning rate reached {rate:g}. Too high a rate does this, and so do targets that are all alike."
        if rate
        else None,
    )
    fix = "See that the targets differ, with `trainwreck show targets`. If they do, try a tenth of the learning rate."
    evidence = {"spread": looks[-1].spread, "earlier_spread": widest, "learning_rate": rate}
    return Fault("error", message, fix, first.step, evidence)
