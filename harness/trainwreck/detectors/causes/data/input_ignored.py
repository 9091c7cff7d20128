"""**What it checks.** A model that is given images, audio or encoder states beside other inputs uses them. At step 8
the recorder changes each such input, and runs the batch again. It reports one that changes no output, at steps 8 and
12. For a classifier of your own that is given tokens and a padding mask, it changes the tokens of the text.

**Why it hurts.** The loss still falls, since the model learns what the answers usually look like. It then gives the
same caption or transcript for everything.

**Known false alarms.** A first stage of training that leaves an input out on purpose, and still passes it.

**Fix.** See that `forward` passes the input on, that truncation keeps the image tokens, and that no mask hides them.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector, lines
from trainwreck.run.measurements.agreement import InputEffect

NOISE_MULTIPLE = 10  # kernels that add atomically never give the same bits twice
NEGLIGIBLE = 1e-4  # of the outputs' size
MOST_ROWS = 0.5  # one with no padding may move though the mask is inverted


@detector(InputEffect, at="forward", replaced="forward")
def check(run: RunView) -> Fault | None:
    looks = run.require(
        InputEffect, "No image, audio or encoder states were given beside other inputs for 8 steps."
    )
    for name in dict.fromkeys(look.name for look in looks):
        own = [look for look in looks if look.name == name]
        if any(map(_has_an_effect, own)):
            continue
        if any(look.hooks_left_out for look in own):
            raise NotChecked("The script has hooks on the model, and a probe does not run them.")
        if any(not (look.moved or 0) <= NEGLIGIBLE for look in own):
            raise NotChecked("The model's outputs differ too much from one try to the next.")
        if len({look.step for look in own}) < 2:
            raise NotChecked(
                f"{name} had no effect in one batch, and no second batch was tried.",
                "Let the run take 12 steps.",
            )
        message = lines(
            f"The model ignores {name}: with other values there, the outputs stay exactly the same.",
            "It can only learn what its other inputs give away.",
        )
        fix = f"See that forward passes {name} on, and that no truncation, inverted mask or zero weight removes it."
        return Fault(
            "warning",
            message,
            fix,
            own[0].step,
            {"input": name},
            setting=name if name.isidentifier() else None,
        )
    return None


def _has_an_effect(look: InputEffect) -> bool:
    if look.moved is not None and look.noise is not None:
        return look.moved > NOISE_MULTIPLE * look.noise
    return bool(look.has_effect) if look.rows_moved is None else look.rows_moved > MOST_ROWS
