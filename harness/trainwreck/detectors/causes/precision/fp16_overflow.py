"""**What it checks.** When a loss is not finite, the recorder runs that batch again and finds the first module
that made a NaN or an infinity. This finding is given where the operation behind it ran in float16 and its
true result, computed again in float32, is past float16's largest value, 65,504.

**Why it hurts.** The same weights overflow on nearly every batch. With no GradScaler the weights become NaN.
With one, every step is skipped and the model learns nothing, while Trainer logs a loss of 0.0. The scaler
cannot help, since it scales gradients and not activations, and a lower rate or clipping cannot either.

**Known false alarms.** None: the overflow is observed. A run that diverged for another reason can end in an
overflow, so where this comes late, read the earlier findings first. A rare overflow whose step is skipped is a warning.

**Fix.** Train in bf16 or float32. Otherwise keep the module in float32 or, for attention scores, use
`attn_implementation="sdpa"`.
"""

from trainwreck.detectors.base import PLAIN_RUN, Fault, NotChecked, RunView, Severity, detector, lines
from trainwreck.detectors.nans import (
    NAN_EVIDENCE,
    first_nan_origin,
    nans_were_dropped,
    origin_evidence,
    rows_behind,
    what_the_log_showed,
)
from trainwreck.detectors.wording import counted
from trainwreck.run.records.gradients import NanOrigin

_PRODUCTS = ("bmm", "baddbmm", "matmul")
_MULTIPLICATIONS = ("mm", "addmm", "bmm", "baddbmm")


def is_overflow(origin: NanOrigin) -> bool:
    return origin.stage == "forward" and origin.dtype == "float16" and origin.peak is not None


@detector(*NAN_EVIDENCE, at="arguments, forward")
def check(run: RunView) -> Fault | None:
    origin = first_nan_origin(run)
    if origin is not None and origin.stage == "forward" and origin.module is None:
        raise NotChecked("The batch that made the NaN could not be run again.", PLAIN_RUN)
    if origin is None or not is_overflow(origin):
        return None
    skipped = run.curve("skipped")
    module = origin.module or "the model"
    operation = (
        "A matrix multiplication" if origin.operation in _MULTIPLICATIONS else f"torch.{origin.operation}"
    )
    log_line, logged = what_the_log_showed(run, origin.step)
    share = float(skipped.values.mean()) if len(skipped) else None
    message = lines(
        f"{module} ({origin.module_class}) is the first module to overflow, in the forward pass.",
        f"{operation} in it gives {origin.peak:,.0f}, "
        f"and the largest value that float16 can hold is {origin.limit:,.0f}.",
        f"The GradScaler skipped {skipped.values.sum():,.0f} of {counted(len(skipped), 'step')} ({share:.0%})."
        if share
        else None,
        log_line,
    )
    scores = origin.operation in _PRODUCTS and run.settings.get("attention") == "eager"
    otherwise = 'load the model with attn_implementation="sdpa"' if scores else f"keep {module} in float32"
    evidence = {
        **origin_evidence(origin),
        "rows": rows_behind(run, origin),
        "skipped_share": share,
        "logged_loss": logged,
    }
    severity: Severity = "warning" if nans_were_dropped(run, origin.step) else "error"
    return Fault(
        severity,
        message,
        f"Train in bf16 or float32, or {otherwise}.",
        origin.step,
        evidence,
        rank=origin.rank,
    )
