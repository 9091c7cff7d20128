"""**What it checks.** Dropout and batch norm are in training mode for training, and in eval mode for evaluation. It
also runs a few samples in eval mode, to see whether dropout is applied all the same. Frozen parts of the model do not
count.

**Why it hurts.** An evaluation in training mode is noisy and too low, and it overwrites batch norm's statistics. A
loop that never switches back trains without dropout from its first evaluation on. `from_pretrained` returns a model
in eval mode.

**Known false alarms.** Monte Carlo dropout, unless it repeats one batch. Training in eval mode from the first step is
often meant, and gets only a note.

**Fix.** Call `model.train()` before each epoch and `model.eval()` before each evaluation. Pass
`training=self.training` to `F.dropout`.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.causes.evaluation.evaluations import EVALUATION_EVIDENCE, evaluations
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.model import Mode, SampleProbe

FIRST_STEP = 4  # an evaluation before it cannot be told from a teacher's call


@detector(
    Mode, SampleProbe, *EVALUATION_EVIDENCE, at="forward", warned="in eval mode", replaced="^(train|eval)$"
)
def check(run: RunView) -> Fault | None:
    modes = run.on_first_rank(Mode)
    probes = run.events_of(SampleProbe)
    if fault := _left_in_eval_mode(modes) or _evaluated_in_training_mode(run) or _always_drops_out(probes):
        return fault
    if not modes:
        raise NotApplicable("No dropout or batch norm layer was seen in training.")
    if modes[0].active:
        return None
    message = f"The model is trained in eval mode, so {_idle(modes[0])}."
    return Fault("note", message, "Unless that is meant, call model.train() before training.", modes[0].step)


def _idle(mode: Mode) -> str:
    effects = [
        f"dropout is off in {counted(mode.dropouts, 'layer')}" if mode.dropouts else None,
        "batch norm's statistics are not updated" if mode.batch_norms else None,
    ]
    return " and ".join(filter(None, effects))


def _left_in_eval_mode(modes: list[Mode]) -> Fault | None:
    if len(modes) < 2 or modes[-1].active or modes[-1].model_is_training:
        return None
    message = f"At step {modes[-1].step:,}, training goes on in eval mode, so {_idle(modes[-1])}."
    fix = "Call model.train() after each evaluation, also after one in the middle of an epoch."
    return Fault("warning", message, fix, modes[-1].step, at="evaluation, forward")


def _evaluated_in_training_mode(run: RunView) -> Fault | None:
    try:
        events = evaluations(run)
    except NotApplicable:
        return None
    sampled = {event.step for event in events if event.repeats}
    for event in events:
        # Batch norm's statistics are renewed in training mode, on the training set.
        if event.active_layers and event.source and event.step >= FIRST_STEP and event.step not in sampled:
            message = lines(
                f"The evaluation after step {event.step:,} runs in training mode.",
                f"It has {counted(event.active_layers, 'dropout or batch norm layer')} switched on.",
            )
            fix = "Call model.eval() before the evaluation, and model.train() after it."
            return Fault("warning", message, fix, event.step, at="evaluation")
    return None


def _always_drops_out(probes: list[SampleProbe]) -> Fault | None:
    if not any(probe.drops_out for probe in probes):
        return None
    message = "The model applies dropout in eval mode too, so its evaluations will be noisy and too low."
    fix = "Pass training=self.training to F.dropout, and dropout_p=0 to scaled_dot_product_attention in eval mode."
    return Fault("warning", message, fix, probes[0].step)
