"""**What it checks.** Where the first NaN or infinity of a run was made: in the batch or its targets, in a module's
forward pass, in the script's own loss, in a module's backward pass, or in the optimizer's update. The recorder
runs the batch again before the update, while the weights are still sound. A float16 overflow is reported as
`fp16-overflow`, an epsilon that is 0 in float16 as `fp16-epsilon`, and a batch with nothing to supervise as
`no-supervised-tokens`.

**Why it hurts.** A NaN spreads. Clipping divides every gradient by one NaN norm, ranks average it, and Trainer
logs the step as 0.0, so the place where it is noticed says nothing of the place where it began.

**Known false alarms.** None where the weights are hit. Where the loop or a GradScaler drops the NaN and
training goes on, the finding is a warning, which stops no run. The overflows by which a GradScaler finds its
scale are not reported.
It gives the pass and the batch only where the batch is not run again: with sharded weights (FSDP, ZeRO-3), and
under `watch` without `--probes` for a model that is not stock.

**Fix.** It depends on the pass, and the finding says which.
"""

import numpy as np

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.causes.precision.fp16_epsilon import is_vanished_epsilon, step_that_spoiled
from trainwreck.detectors.causes.precision.fp16_overflow import is_overflow
from trainwreck.detectors.nans import (
    DROPPED,
    NAN_EVIDENCE,
    first_nan_origin,
    nans_were_dropped,
    origin_evidence,
    rows_behind,
    what_the_log_showed,
)
from trainwreck.detectors.wording import listed
from trainwreck.run.measurements.update import LossOperands
from trainwreck.run.records.gradients import NanOrigin

_EDGES = {
    **dict.fromkeys(("sqrt", "pow"), "A root has an infinite gradient at 0, and is NaN below it."),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), "A logarithm is infinite at 0, and NaN below it."),
    **dict.fromkeys(
        ("acos", "asin", "atanh"), "An inverse such as acos has an infinite gradient at 1 and -1."
    ),
    **dict.fromkeys(("rsqrt", "reciprocal"), "A reciprocal is infinite at 0."),
    "exp": "exp overflows above 88 in float32, and above 11 in float16.",
}


@detector(*NAN_EVIDENCE, LossOperands, at="forward")
def check(run: RunView) -> Fault | None:
    origin = first_nan_origin(run)
    if origin is None or is_overflow(origin) or is_vanished_epsilon(run, origin):
        return None
    step = origin.step
    if origin.stage == "update":
        return _bad_weight(run, origin)
    narrowed = _in_the_loss(run, origin)
    where, fix = narrowed or _in_a_pass(origin)
    rows = rows_behind(run, origin)
    log_line, logged = what_the_log_showed(run, step)
    evidence = {**origin_evidence(origin), "rows": rows, "logged_loss": logged}
    dropped = nans_were_dropped(run, step)
    held = f"The batch held {listed('row', rows)}. To see it" if rows else "To see the batch"
    message = lines(
        where, DROPPED if dropped else None, log_line, f"{held}: trainwreck inspect --step {step}"
    )
    at = "loss, forward" if narrowed else ""
    return Fault("warning" if dropped else "error", message, fix, step, evidence, rank=origin.rank, at=at)


def _in_the_loss(run: RunView, origin: NanOrigin) -> tuple[str, str] | None:
    """Narrows it down where the model itself, run again, was sound."""
    if origin.in_targets:
        return (
            lines(
                "The targets of the loss hold a NaN or an infinity. The model itself gave finite values.",
                "Masking the errors afterwards keeps the loss finite, but not its gradient."
                if origin.stage == "backward"
                else None,
            ),
            "Drop those rows, or select the known targets and their predictions before you compute the loss.",
        )
    is_behind_the_model = origin.stage == "backward" and origin.replayed and origin.module is None
    if origin.stage != "loss" and not is_behind_the_model:
        return None
    samples = next(rank.samples for rank in run.ranks if rank.rank == origin.rank)
    sizes = np.unique(samples["step"][samples["step"] <= origin.step], return_counts=True)[1]
    if origin.stage == "loss" and len(sizes) > 1 and sizes[-1] == 1 < sizes[:-1].min():
        return (
            "The loss is NaN on a batch of one sample, although the model's outputs were finite.\n"
            "The std() or var() of a single value is NaN, as when advantages are normalized.",
            "Drop the last, short batch (drop_last=True), or do not normalize a batch of one.",
        )
    singular = {name for event in run.events_of(LossOperands) for name in event.singular}
    suspects = sorted(singular - {"exp"} if origin.stage == "backward" else singular)
    if not suspects:
        return None
    stage = "the gradient of the loss" if origin.stage == "backward" else "the loss"
    return (
        f"The model itself gave finite values. The first NaN or infinity was made in {stage}, "
        f"which calls {' and '.join(suspects)}.\n"
        + " ".join(dict.fromkeys(_EDGES[name] for name in suspects)),
        f"Keep what goes into {suspects[0]} away from that edge, with clamp() or by adding 1e-8.",
    )


def _in_a_pass(origin: NanOrigin) -> tuple[str, str]:
    if origin.stage == "input":
        return (
            f"The batch already held a NaN or an infinity, in its input {origin.tensor!r}.",
            "Repair or drop those rows, and check the preprocessing for a division by zero.",
        )
    if origin.stage == "loss":
        return (
            "The model's outputs were finite. The first NaN or infinity was made by the loss computed from them.",
            "Check the loss for NaN targets, a logarithm of zero, or a mean over nothing.",
        )
    if origin.module is not None:
        operation = f", by {origin.operation} in {origin.dtype}" if origin.operation is not None else ""
        module = f"{origin.module or 'the model'} ({origin.module_class})"
        hint = "a division by zero, a logarithm or root of a negative, or an overflow"
        if origin.stage == "backward":
            hint = "a root, norm or power at zero, or a `where` that hides a NaN"
        return (
            f"The first NaN or infinity was made in the {origin.stage} pass of {module}{operation}.",
            f"Check that module for {hint}.",
        )
    if origin.stage == "backward":
        return (
            "The loss was finite, and the first NaN or infinity was made in the backward pass.\n"
            f"The last weight in the model with a NaN or infinite gradient is {origin.tensor}.",
            "Check what follows that weight, the loss included, for a root, norm or power at zero.",
        )
    place = f", after {origin.after} was given finite inputs" if origin.after is not None else ""
    if origin.replayed:
        return (
            f"The first NaN or infinity was made in the forward pass{place}.\n"
            "The same batch gave none when it was run again.",
            "Look there for state that changes from call to call, such as a hook. If there is none, test the device.",
        )
    return (
        f"The first NaN or infinity was made in the forward pass or the loss{place}.\n"
        "The batch could not be run again.",
        "Run that batch on one device, under `trainwreck watch --probes`, to find the operation.",
    )


def _bad_weight(run: RunView, origin: NanOrigin) -> Fault:
    seen_at, rank = origin.step, origin.rank
    tensor, dtype = origin.tensor, origin.dtype
    step = step_that_spoiled(origin)
    if step < run.first_step:
        message = f"{tensor} held a NaN or an infinity before the first step."
        fix = "Check the checkpoint, and how that weight is initialised."
        return Fault("error", message, fix, seen_at, {**origin_evidence(origin), "pass": "load"}, rank=rank)
    message = f"The loss and gradients were finite, and the update made {tensor} ({dtype}) NaN or infinite."
    fix = (
        "Keep the trainable weights in float32."
        if dtype == "float16"
        else "Check the optimizer's learning rate and epsilon."
    )
    return Fault("error", message, fix, step, {"pass": "update", "tensor": tensor, "dtype": dtype}, rank=rank)
