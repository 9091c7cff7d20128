"""**What it checks.** The gradient that the optimizer is given is the gradient of that step's loss. On a few steps
the recorder samples some weights' gradients as each backward pass computes them, and again as the optimizer gets
them. Ranks' gradients are summed, as DDP sums them. The two must point the same way, and `.grad` must have been
zero before the step. Their size is free, so clipping and loss scaling do not matter. Where the model returns its
own loss, the recorder also runs one batch a second time, to test the backward pass itself. A difference counts
only where it is well beyond the measured noise: rounding, a repeat, and other dropout masks.

**Why it hurts.** The optimizer follows whatever it is given. With a stale or corrupted gradient the loss
falls at first and then climbs smoothly past that of a blind guess, at any learning rate. The usual causes are
gradients that are never zeroed, a hook that rewrites them, and a faulty copy between devices.

**Known false alarms.** Other methods that change the gradient's direction on purpose and in place, such as compression
in a DDP hook. A script that adds noise of one size to every gradient, assigns `.grad`, or combines the gradients of
several backward passes itself, as in DP-SGD and gradient surgery, gets a note. It is not checked where weights or
gradients are sharded.

**Fix.** Call `optimizer.zero_grad()` at every step, and remove hooks that write to `.grad`. If it stays,
train on one device. If that is sound, test the copies between your GPUs and try `NCCL_P2P_DISABLE=1`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainwreck.detectors.base import PLAIN_RUN, Fault, NotChecked, RunView, detector, lines
from trainwreck.detectors.causes.gradient.added_noise import added_noise
from trainwreck.detectors.evidence import by_whole_step
from trainwreck.run.format import unpack
from trainwreck.run.measurements.probes import GradientReplay
from trainwreck.run.model import Floats
from trainwreck.run.records.gradients import GradientSample
from trainwreck.run.records.settings import Settings

# A sound step gives a cosine of 1 to within rounding. Clipping by value bends it, but flips no sign.
MIN_COSINE = 0.95
MAX_FLIPPED = 0.05
MAX_LEFT_OVER = 0.01  # as a share of the step's own gradient
NOISE_MULTIPLE = 4
_OTHER_CAUSES = "Remove hooks and code that change `.grad`. If it stays, train on one device."


@dataclass(frozen=True)
class Comparison:
    step: int
    cosine: float
    flipped: float
    noise: float | None = None  # a `distance`; None where it was not measured
    ranks: Sequence[GradientSample] = ()  # the samples that were compared, unless it is of a replay

    @property
    def agrees(self) -> bool:
        return self.cosine >= MIN_COSINE or self.flipped <= MAX_FLIPPED

    @property
    def distance(self) -> float:
        """Between the two directions, from 0 to 2."""
        return math.sqrt(max(2 - 2 * self.cosine, 0))

    @property
    def is_wrong(self) -> bool:
        return not self.agrees and self.noise is not None and self.distance > NOISE_MULTIPLE * self.noise

    @property
    def applied_and_computed(self) -> tuple[Floats, Floats]:
        computed = np.mean([_values(sample.computed, sample.tensors) for sample in self.ranks], axis=0)
        return _values(self.ranks[0].applied, self.ranks[0].tensors), computed

    @property
    def factor(self) -> float:
        """By which the script, its clipping or its loss scale has changed the gradient's size."""
        return _share(*self.applied_and_computed)


@detector(Settings, GradientSample, GradientReplay, at="backward", replaced="forward|backward|training_step")
def check(run: RunView) -> Fault | None:
    samples = run.events_of(GradientSample)
    taken = [sample for sample in samples if sample.applied is not None]
    followed = followed_gradients(run)
    if fault := _never_zeroed(taken) or _changed_on_purpose([one for one in followed if one.is_wrong]):
        return fault
    replayed = [found for replay in run.events_of(GradientReplay) if (found := _in_a_replay(replay))]
    for comparisons, source in (
        (followed, "The gradient that the backward pass computed"),
        (replayed, "Computed again on one device, it"),
    ):
        if wrong := next((one for one in comparisons if one.is_wrong), None):
            repeated_at = next((sample.repeated_at for sample in taken if sample.step == wrong.step), None)
            return _mismatch(wrong, source, comparisons, repeated_at)
    if not followed:
        gave_up = next((sample.gave_up for sample in samples if sample.gave_up is not None), None)
        raise NotChecked(
            f"The probe gave up: {gave_up}."
            if gave_up
            else "The gradient is followed from the second step on, and no such step had a finite one.",
            PLAIN_RUN,
        )
    if not all(one.agrees for one in (*followed, *replayed)):
        raise NotChecked(
            "The gradient could not be reproduced: it differs as much from one try to the next.", PLAIN_RUN
        )
    return None


def followed_gradients(run: RunView) -> list[Comparison]:
    """The applied gradient against the computed one, at each step that was sampled on every rank."""
    taken = [sample for sample in run.events_of(GradientSample) if sample.applied is not None]
    steps = by_whole_step(taken, run.settings["world_size"])
    return [found for ranks in steps.values() if (found := _on_its_way(ranks))]


def _never_zeroed(samples: list[GradientSample]) -> Fault | None:
    for sample in samples:
        if sample.left_over is None:
            continue
        share = _share(_values(sample.left_over, sample.tensors), _values(sample.computed, sample.tensors))
        if share > MAX_LEFT_OVER:
            message = lines(
                f"The gradients were not zeroed before step {sample.step:,}, so it applies the earlier ones again.",
                f"Before its backward pass, `.grad` already held a gradient {share:.2g} times as large as the new one.",
            )
            fix = "Call optimizer.zero_grad() after every optimizer.step()."
            evidence = {"left_over": share, "probed_step": sample.step}
            return Fault("error", message, fix, sample.step, evidence, setting="zero_grad")
    return None


def _changed_on_purpose(wrong: list[Comparison]) -> Fault | None:
    if not wrong:
        return None
    first, noises = wrong[0], list(map(_noise_in, wrong))
    evidence = {"cosine": first.cosine}
    if all(sample.by_hand for sample in first.ranks):
        what = "The script sets `.grad` itself, to something other than the gradient of the last loss."
        fix = "Nothing, if that is your method, as in gradient surgery or DP-SGD."
    elif (size := noises[0]) and 2 * noises.count(None) < len(noises):
        what = f"The applied gradient differs from the computed one by noise of one size in every tensor, {size:.2g}."
        fix, evidence["noise"] = f"Nothing, if you add that noise. Otherwise: {_OTHER_CAUSES}", size
    else:
        return None
    message = lines(what, f"At step {first.step:,} the two have a cosine similarity of {first.cosine:.2f}.")
    return Fault("note", message, fix, first.step, evidence)


def _noise_in(comparison: Comparison) -> float | None:
    if any(sample.repeated_at for sample in comparison.ranks):
        return None
    return added_noise(*comparison.applied_and_computed)


def _mismatch(wrong: Comparison, source: str, others: list[Comparison], repeated_at: int | None) -> Fault:
    last_sound = max((one.step for one in others if one.agrees and one.step < wrong.step), default=None)
    message = lines(
        f"The gradient that was applied at step {wrong.step:,} is not the gradient of that step's loss.",
        f"{source} has a cosine similarity of {wrong.cosine:.2f} with the applied one, where a healthy "
        f"step has 1.00, and {wrong.flipped:.0%} of the signs differ.",
        f"Step {repeated_at:,} applied the same gradient as the step before it, on another batch."
        if repeated_at
        else None,
        f"At step {last_sound:,} the two still agreed." if last_sound and not repeated_at else None,
    )
    evidence = {"cosine": wrong.cosine, "flipped_signs": wrong.flipped, "probed_step": wrong.step}
    step = repeated_at or wrong.step
    return Fault("error", message, _OTHER_CAUSES, step, {**evidence, "last_sound_step": last_sound})


def _on_its_way(ranks: list[GradientSample]) -> Comparison | None:
    """From the backward passes to the optimizer."""
    applied = [_values(sample.applied, sample.tensors) for sample in ranks]
    computed = [_values(sample.computed, sample.tensors) for sample in ranks]
    if len({values.shape for values in applied}) > 1:
        return None
    rounding = [_values(sample.rounding, sample.tensors) for sample in ranks if sample.rounding]
    noise = max(map(_share, rounding, computed), default=0.0)
    # Ranks that do not share their gradients are `replica-drift`'s to report.
    candidates = [np.sum(computed, axis=0), computed[0]][: len(ranks)]
    found = [one for other in candidates if (one := _compare(ranks[0].step, applied[0], other, noise))]
    return replace(max(found, key=lambda one: one.cosine), ranks=ranks) if found else None


def _in_a_replay(replay: GradientReplay) -> Comparison | None:
    recomputed = _values(replay.recomputed, replay.tensors)
    tries = [_values(packed, replay.tensors) for packed in (replay.repeated, replay.reseeded) if packed]
    spread = [one.distance for again in tries if (one := _compare(replay.step, recomputed, again))]
    noise = max(spread) if len(spread) == 2 else None
    return _compare(replay.step, _values(replay.original, replay.tensors), recomputed, noise)


def _compare(step: int, first: Floats, second: Floats, noise: float | None = None) -> Comparison | None:
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return None
    both = (first != 0) & (second != 0)
    used = both.any(axis=1)
    if not used.any():
        return None
    lengths = np.linalg.norm(first[used], axis=1) * np.linalg.norm(second[used], axis=1)
    cosines = (first * second)[used].sum(axis=1) / lengths
    flipped = (first * second < 0)[used].sum(axis=1) / both[used].sum(axis=1)
    # The median, since a weight that cannot affect the loss, such as a key's bias, has only rounding noise.
    return Comparison(step, float(np.median(cosines)), float(np.median(flipped)), noise)


def _share(part: Floats, whole: Floats) -> float:
    sizes, lengths = np.linalg.norm(part, axis=1), np.linalg.norm(whole, axis=1)
    used = (lengths > 0) & np.isfinite(sizes) & np.isfinite(lengths)
    return float(np.median(sizes[used] / lengths[used])) if used.any() else 0.0


def _values(packed: str | None, tensors: list[str]) -> Floats:
    return unpack(packed or "", "<f4").astype(np.float64).reshape(len(tensors), -1)
