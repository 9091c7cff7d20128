"""The first stage: the weights that the runs start from."""

import math
from collections import Counter

import numpy as np

from trainwreck.compare.noise import SPACING, gaps
from trainwreck.compare.result import Difference
from trainwreck.compare.side import Side
from trainwreck.compare.step import Step, paired
from trainwreck.compare.wording import contrasted, listed, ratio, times
from trainwreck.run.measurements.fingerprints import StartingTensor, StartingWeights
from trainwreck.run.records.state import common_name

Tensors = dict[str, StartingTensor]
ROUNDINGS = 16  # spacings of its dtype, by which an initialiser may differ between machines
UNRELATED = 0.5  # independent draws have a gap of about 1.4


def weights_difference(step: Step, dtypes_count: bool) -> Difference | None:
    """Before `step`, which is the first of at least one of the runs."""
    old, new = step.old, step.new
    if old.steps[0] == new.steps[0]:
        if _ranks_apart(old) != _ranks_apart(new):
            which = "old" if _ranks_apart(old) else "new"
            return step.differs("weights", f"The ranks of the {which} run start from different weights.")
        if old.start and new.start and old.shards == new.shards:
            return _by_tensor(step, old.start, new.start, dtypes_count)
    before, after = old.weight_dtypes, new.weight_dtypes
    if dtypes_count and before and after and set(before) != set(after):
        return step.differs(
            "weights", f"The trainable weights are {contrasted(listed(before), listed(after))}."
        )
    return _by_checksum(step)


def _ranks_apart(side: Side) -> bool:
    return len({repr(checksum) for checksum in side.run.settings["first_checksum"]}) > 1


def _by_checksum(step: Step) -> Difference | None:
    old, new, noise, earlier = step.old, step.new, step.noise, step.number - 1
    distance = step.checksum_distance(old.checksum(earlier), new.checksum(earlier))
    if distance <= step.checksum_rounding:
        noise.accept("checksum", SPACING["float32"] if distance else 0.0)
        return None
    if old.steps[0] == new.steps[0]:
        return step.differs("weights", "A sample of the trainable weights differs.", unrelated=True)
    straight, resumed = (old, new) if old.steps[0] < step.number else (new, old)
    move = straight.usual_move(earlier)
    if distance <= move * (1 if noise.exact else math.sqrt(step.number)) / 2:
        noise.drifted = True  # its checkpoint came from steps that we have not seen
        noise.accept("checksum", distance / move)
        return None
    message = (
        f"The {resumed.which} run does not start from the weights that the other had after step {earlier}."
    )
    return step.differs("weights", message)


def _by_tensor(
    step: Step, old: StartingWeights, new: StartingWeights, dtypes_count: bool
) -> Difference | None:
    before, after = _named(old), _named(new)
    _follow_renaming(before, after)
    shared = paired(before, after)
    alike = {name: (was, now) for name, (was, now) in shared.items() if was.shape == now.shape}
    reshaped = [name for name in shared if name not in alike]
    retyped = {name: (was.dtype, now.dtype) for name, (was, now) in alike.items() if was.dtype != now.dtype}
    # An adapter is drawn in its base model's dtype, whatever it is stored in afterwards.
    spacing = max((SPACING.get(dtype, 0.0) for both in retyped.values() for dtype in both), default=0.0)
    distances = {name: _distance(*both, spacing) for name, both in alike.items()}
    changed = [name for name in alike if distances[name] is not None]
    lines, named = [], [*reshaped, *changed]
    for which, own in (("old", before), ("new", after)) if old.complete and new.complete else ():
        if extra := [name for name in own if name not in shared]:
            lines.append(f"Only the {which} run has {listed(extra)}.")
            named += extra
    if reshaped:
        shapes = contrasted(before[reshaped[0]].shape, after[reshaped[0]].shape)
        lines.append(f"The shape differs in {listed(reshaped)}: {shapes}.")
    factor = _factor(before, after, changed)
    if changed:
        lines.append(f"{len(changed):,} of {len(shared):,} tensors hold other values: {listed(changed)}.")
        lines += [f"Those are {times(factor)}."] if factor else []
    if retyped and dtypes_count:
        [(dtypes, count)] = Counter(retyped.values()).most_common(1)
        lines.append(f"{count:,} of {len(shared):,} tensors are {contrasted(*dtypes)}.")
        named += retyped
    drawn_anew = not factor and any((distances[name] or 0) > UNRELATED for name in changed)
    named = list(dict.fromkeys(named))
    return (
        step.differs("weights", *lines, layers=named, factor=factor, unrelated=drawn_anew) if lines else None
    )


def _named(start: StartingWeights) -> Tensors:
    """An adapter keeps an unused original of each module that it trains whole."""
    return {common_name(name): one for name, one in start.tensors.items() if ".original_module." not in name}


def _follow_renaming(before: Tensors, after: Tensors) -> None:
    """A new release, or a wrapper, may give the same tensor another name."""
    unmatched = [name for name in before if name not in after]
    for name in [name for name in after if name not in before]:
        if twin := next((other for other in unmatched if repr(before[other]) == repr(after[name])), None):
            unmatched.remove(twin)
            after[twin] = after.pop(name)


def _distance(old: StartingTensor, new: StartingTensor, spacing: float) -> float | None:
    """Between the sampled values, or None where the tensors differ by rounding at most."""
    if len(old.values) != len(new.values) or not gaps(old.values, new.values).any():
        return 0.0 if old.dtype == new.dtype and old.bits != new.bits else None
    distance = math.dist(old.values, new.values) / max(math.hypot(*old.values), math.hypot(*new.values))
    rounding = max(spacing, SPACING.get(old.dtype, 0.0), ROUNDINGS * SPACING["float32"])
    return None if distance <= rounding else distance


def _factor(before: Tensors, after: Tensors, names: list[str]) -> float | None:
    old, new = (np.array([one for name in names for one in side[name].values]) for side in (before, after))
    if old.shape != new.shape or not np.isfinite([old, new]).all():
        return None
    factor = ratio(float(old @ old), float(old @ new))
    return factor if factor and factor != 1 and np.allclose(old * factor, new, rtol=1e-4, atol=0) else None
