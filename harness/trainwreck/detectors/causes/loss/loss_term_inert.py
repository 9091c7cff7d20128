"""**What it checks.** Each term that is added to the loss sends the model a gradient. At the sampled steps the recorder
follows the additions of scalars, and measures what each term passes to the model's outputs. It reports a term with no
graph that changes from step to step or is computed from tensors, and a distance or a divergence whose gradient is 0.

**Why it hurts.** The term shows in the logged loss, and teaches the model nothing. `.item()`, `.data`, `detach()`,
`torch.tensor(...)`, `argmax`, a comparison, `state_dict()` and `torch.no_grad()` all cut a value from the graph.
A term that compares a tensor with itself is 0 whatever the model does.

**Known false alarms.** A term that is added only so that the logged value is a textbook's. Where part of the model is
frozen, the term may come from that part alone, and gets a note. Terms joined by `torch.stack` or `torch.add`
are not followed.

**Fix.** Compute the term with torch operations, from the model's outputs or from `model.parameters()`.
"""

from collections import defaultdict

from trainwreck.detectors.base import Fault, Location, NotChecked, RunView, Severity, detector, lines
from trainwreck.run.measurements.agreement import LossTerms
from trainwreck.run.records.graph import ConstantTerm

MIN_VALUES = 3
ROUNDING = 1e-6
STEPS_TO_PART = 6


@detector(LossTerms, at="loss, forward", sure="at-the-end")
def check(run: RunView) -> Fault | None:
    looks = run.on_first_rank(LossTerms)
    if len(looks) < MIN_VALUES:
        raise NotChecked(
            "It needs four steps of a model that is called as a module.", "Let the run take four steps."
        )
    by_place: defaultdict[object, dict[int, ConstantTerm]] = defaultdict(dict)
    for look in looks:
        for term in () if look.subtracts_a_constant else look.constants:
            if term.value > 0 or term.computed:
                by_place[term.added_by, term.file, term.line].setdefault(look.step, term)
    for terms in by_place.values():
        is_zero = len(terms) == len(looks) and all(
            one.computed and abs(one.value) < ROUNDING for one in terms.values()
        )
        if is_zero or len({term.value for term in terms.values() if term.value > 0}) >= MIN_VALUES:
            step, term = next(iter(terms.items()))
            message = lines(
                "A term of the loss has no gradient, so it has no effect on training.",
                f"At step {step:,} it added {term.value:.3g} to the loss"
                + ("." if term.file else f", in {term.added_by}."),
                "It is 0 at every step that was sampled, as when a tensor is compared with itself."
                if is_zero
                else None,
            )
            return Fault(
                "note" if looks[0].partly_frozen else "warning",
                message,
                "Compute it with torch operations, and with no item(), data, detach(), argmax or no_grad() on the way.",
                step,
                {"values": [one.value for one in terms.values()], "added_by": term.added_by},
                location=Location(term.file, term.line, term.text) if term.file and term.line else None,
            )
    return _sends_nothing(looks)


def _sends_nothing(looks: list[LossTerms]) -> Fault | None:
    """A hinge or a clamped penalty is 0 once its aim is met, and a divergence from a reference is at the start."""
    if not all(any(not term.saturates for term in look.idle) for look in looks):
        return None
    term = next(term for term in looks[0].idle if not term.saturates)
    message = lines(
        f"A term of the loss sent the model no gradient, at each of the {len(looks)} steps that were sampled.",
        f"It is a distance or a divergence ({', '.join(term.operations)}), so its two sides are equal.",
    )
    fix = "See that it compares the model's output with something else, and not with a copy of that output."
    severity: Severity = "warning" if looks[-1].step >= looks[0].step + STEPS_TO_PART else "note"
    return Fault(severity, message, fix, looks[0].step, {"operations": term.operations})
