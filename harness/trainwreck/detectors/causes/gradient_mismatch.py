"""# gradient-mismatch

**What it checks.** The gradient that the optimizer is given is the gradient of that step's loss. On a few
steps the recorder computes the gradient again, on one device, and keeps a sample of both. Ranks' recomputed
gradients are summed, as DDP sums them. The two must point the same way; their size is free, so clipping and
loss scaling do not matter.

**Why it hurts.** The optimizer follows whatever it is given. With a stale or corrupted gradient the loss
falls at first and then climbs smoothly past that of a blind guess, at any learning rate. The usual causes are
gradients that are never zeroed, a hook that rewrites them, and a faulty copy between devices.

**Known false alarms.** Methods that change the gradient's direction on purpose: added noise (DP-SGD),
compression in a DDP hook, gradient surgery. It is not checked where weights or gradients are sharded.

**Fix.** Call `optimizer.zero_grad()` at every step, and remove hooks that write to `.grad`. If it stays,
train on one device. If that is sound, test the copies between your GPUs and try `NCCL_P2P_DISABLE=1`.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trainwreck.detectors.base import Detector, Fault, NotChecked
from trainwreck.detectors.evidence import lines
from trainwreck.detectors.needs import PLAIN_RUN
from trainwreck.run.events.probes import GradientSample
from trainwreck.run.events.progress import Step
from trainwreck.run.events.settings import Settings
from trainwreck.run.format import unpack
from trainwreck.run.model import Floats, Run

# A sound step gives a cosine of 1 to within rounding. Clipping by value bends it, but flips no sign.
MIN_COSINE = 0.95
MAX_FLIPPED = 0.05


@dataclass(frozen=True)
class _Comparison:
    step: int
    cosine: float
    flipped: float

    @property
    def agrees(self) -> bool:
        return self.cosine >= MIN_COSINE or self.flipped <= MAX_FLIPPED


def check(run: Run) -> Fault | None:
    probes = run.events_of(GradientSample)
    by_step = defaultdict(list)
    for event in probes:
        if event.applied is not None:
            by_step[event.step].append(event)
    complete = [events for events in by_step.values() if len(events) == run.settings["world_size"]]
    comparisons = [comparison for events in complete if (comparison := _compare(events))]
    if not comparisons:
        gave_up = next((event.gave_up for event in probes if event.gave_up is not None), None)
        why = (
            f"The probe gave up: {gave_up}." if gave_up else "No finite gradient was computed a second time."
        )
        raise NotChecked(why, PLAIN_RUN)
    wrong = next((comparison for comparison in comparisons if not comparison.agrees), None)
    if wrong is None:
        return None

    last_sound = max((c.step for c in comparisons if c.agrees and c.step < wrong.step), default=None)
    frozen_from = by_step[wrong.step][0].repeated_at
    message = lines(
        f"The gradient that was applied at step {wrong.step:,} is not the gradient of that step's loss.",
        f"Computed again on one device, it has a cosine of {wrong.cosine:.2f} with the applied one, where a sound "
        f"step has 1.00, and {wrong.flipped:.0%} of the signs differ.",
        f"Step {frozen_from:,} applied the same gradient as the step before it, on another batch."
        if frozen_from
        else None,
        f"At step {last_sound:,} the two still agreed." if last_sound and not frozen_from else None,
    )
    fix = "Zero the gradients at every step and remove hooks that change them. If it stays, train on one device."
    evidence = {"cosine": wrong.cosine, "flipped_signs": wrong.flipped, "probed_step": wrong.step}
    return Fault(
        "error", message, fix, frozen_from or wrong.step, evidence=evidence | {"last_sound_step": last_sound}
    )


def _compare(events: list[GradientSample]) -> _Comparison | None:
    applied = [_sketch(event.applied, event.tensors) for event in events]
    recomputed = [_sketch(event.recomputed, event.tensors) for event in events]
    if len({sketch.shape for sketch in applied}) > 1:
        return None
    # Ranks that do not share their gradients are `replica-drift`'s to report.
    pairs = [(applied[0], np.sum(recomputed, axis=0)), (applied[0], recomputed[0])]
    found = [comparison for pair in pairs[: len(events)] if (comparison := _agreement(events[0].step, *pair))]
    return max(found, key=lambda comparison: comparison.cosine, default=None)


def _agreement(step: int, applied: Floats, recomputed: Floats) -> _Comparison | None:
    if not (np.isfinite(applied).all() and np.isfinite(recomputed).all()):
        return None
    both = (applied != 0) & (recomputed != 0)
    used = both.any(axis=1)
    if not used.any():
        return None
    lengths = np.linalg.norm(applied[used], axis=1) * np.linalg.norm(recomputed[used], axis=1)
    cosines = (applied * recomputed)[used].sum(axis=1) / lengths
    flipped = (applied * recomputed < 0)[used].sum(axis=1) / both[used].sum(axis=1)
    # The median, since a weight that cannot affect the loss, such as a key's bias, has only rounding noise.
    return _Comparison(step, float(np.median(cosines)), float(np.median(flipped)))


def _sketch(packed: str | None, tensors: list[str]) -> Floats:
    return unpack(packed or "", "<f4").astype(np.float64).reshape(len(tensors), -1)


DETECTOR = Detector(
    "gradient-mismatch", check, __doc__, family="gradient", needs=(Step, Settings, GradientSample)
)
