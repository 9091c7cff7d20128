"""**What it checks.** A pairwise loss can tell the chosen reply from the rejected one. Such a loss starts at ln 2, or
0.6931, and stays there in three ways: `beta` is 0, the two sides of a pair reach the model as the same tokens, or
the reference moves with the policy. In a plain loop it goes by a loss that stays at exactly ln 2.

**Why it hurts.** In the first two the gradient is zero, and the run changes nothing. In the third the weights move,
but the loss cannot see how far, so nothing ever holds them back.

**Known false alarms.** None known. A loss that is merely slow to leave 0.6931 at a low rate is not reported.

**Fix.** Set `beta` above 0; 0.1 is usual. Raise `max_length` or shorten the prompts where truncation makes the pairs
equal. Make the reference a frozen copy of the model, and not the model itself.
"""

import math

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.update import PreferenceFigures
from trainwreck.run.records.settings import Settings

LN2_TOLERANCE = 5e-7  # float32's rounding
EQUAL_SHARE = 0.5
MIN_PAIRS = 4
MIN_STEPS = 3
MIN_TRAVEL = 1e-5  # the sum of the rates, beyond which a margin must show in float32


@detector(Settings, PreferenceFigures, parts=("gradients",), at="trainer")
def check(run: RunView) -> Fault | None:
    objective, loss = run.settings.get("objective"), run.curve("loss")
    if objective not in ("dpo", "reward") and not is_at_ln2(run):
        raise NotApplicable("The run has no pairwise objective that the recorder knows.")
    first = int(loss.steps[0]) if len(loss) else run.last_step
    norms = run.curve("grad_norm").values
    if objective == "dpo" and run.settings.get("beta") == 0 and not norms.any():
        message = lines(
            "beta is 0, and it multiplies the whole difference between the chosen and the rejected reply.",
            "The loss is a constant, and the rewards and the gradient are 0.",
        )
        return Fault(
            "error",
            message,
            "Set beta above 0 in DPOConfig: 0.1 is usual.",
            first,
            {"beta": 0},
            setting="beta",
        )
    return _equal_pairs(run, first) or _stuck(run, first)


def is_at_ln2(run: RunView) -> bool:
    loss = run.curve("loss").values
    return len(loss) > 0 and bool(np.all(np.abs(loss - math.log(2)) <= LN2_TOLERANCE))


def _equal_pairs(run: RunView, step: int) -> Fault | None:
    seen = run.events_of(PreferenceFigures)
    pairs, equal = sum(one.pairs or 0 for one in seen), sum(one.equal_pairs or 0 for one in seen)
    if equal < max(MIN_PAIRS, EQUAL_SHARE * pairs):
        return None
    limit = run.settings.get("max_length")
    lengths = np.concatenate([rank.samples["length"] for rank in run.ranks])
    message = (
        f"In {equal:,} of {counted(pairs, 'pair')} the chosen and the rejected side are the same tokens."
    )
    fix, setting = "Check how the columns chosen and rejected are built.", None
    if limit is not None and len(lengths) > 0 and np.median(lengths) >= limit:
        message += f"\nThey fill max_length={limit:,}, so they are cut before they differ."
        fix, setting = "Raise max_length, or shorten the prompts.", "max_length"
    evidence = {"pairs": pairs, "equal_pairs": equal}
    return Fault("error" if equal == pairs else "warning", message, fix, step, evidence, setting=setting)


def _stuck(run: RunView, step: int) -> Fault | None:
    norms = run.curve("grad_norm").values
    if not is_at_ln2(run) or len(norms) < MIN_STEPS:
        return None
    stuck = f"The loss is exactly ln 2 at each of the run's {counted(len(norms), 'step')}"
    if not norms.any():
        fix = "Check that beta is above 0, and that the chosen and the rejected reply differ."
        return Fault("error", f"{stuck}, and the gradient is 0.", fix, step, {"reason": "zero"})
    moved = len(np.unique(run.ranks[0].curve("checksum").values[:-1])) > 1
    if not moved or run.curve("learning_rate").values[:-1].sum() < MIN_TRAVEL:
        return None
    message = lines(f"{stuck}, although the weights move.", "So the reference moves with the policy.")
    fix = (
        "Make the reference a frozen copy that shares no weight with the model, such as copy.deepcopy(model)."
    )
    return Fault("error", message, fix, step, {"reason": "reference-moves"})
