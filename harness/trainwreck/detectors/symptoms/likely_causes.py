"""What usually lies behind each symptom, likeliest first, and the one check that tells those causes apart.

A curve cannot show a cause, so these are offered as suspects. Add a new case's id to the cause it shows.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from trainwreck.detectors.base import Family, Fault, lines
from trainwreck.run.model import Run


@dataclass(frozen=True)
class Suspect:
    cause: str
    cases: tuple[str, ...] = ()
    detectors: tuple[str, ...] = ()  # it is ruled out where all of these pass

    def __str__(self) -> str:
        return f"{self.cause} (see {', '.join(self.cases)})" if self.cases else self.cause


@dataclass(frozen=True)
class Advice:
    families: tuple[Family, ...]  # of the causes that can explain the symptom, besides its suspects
    suspects: tuple[Suspect, ...]
    check: str  # for someone who holds only a log
    check_in_recording: str | None = None

    @property
    def detectors(self) -> set[str]:
        return {name for suspect in self.suspects for name in suspect.detectors}


_FP16_OVERFLOW = Suspect(
    "an overflow in fp16", ("mt5-fp16-overflow", "pythia-fp16-attention"), ("fp16-overflow",)
)
_ALL_MASKED = Suspect(
    "batches in which every label is masked",
    ("pythia-completion-nan", "truncation-removes-targets"),
    ("no-supervised-tokens",),
)
_RATE_TOO_HIGH = Suspect("a learning rate that is too high")
_BAD_ROWS = Suspect("a few bad rows in the data", ("mistral-spike",), ("outlier-samples",))
_MANY_EPOCHS = Suspect("too many epochs for the amount of data")
_OF_THE_UPDATE: tuple[Family, ...] = ("precision", "gradient", "optimizer", "loss")
_INSPECT = "Run `trainwreck inspect` on this recording with `--step {step}` to see what the model was fed."

ADVICE: Mapping[str, Advice] = {
    "nonfinite": Advice(
        ("precision", "gradient", "loss", "labels", "data"),
        (
            _FP16_OVERFLOW,
            _ALL_MASKED,
            Suspect(
                "trainable weights in fp16, where Adam's epsilon rounds to zero",
                ("fp16-adam-epsilon",),
                ("fp16-epsilon",),
            ),
            _RATE_TOO_HIGH,
        ),
        "Rerun to step {step} under `trainwreck watch`: it tells an overflowing module from an empty batch.",
        _INSPECT + " If the batch looks right, rerun in bf16 or fp32.",
    ),
    "zero-loss": Advice(
        ("precision", "gradient", "loss", "labels", "attention", "preference"),
        (
            Suspect(
                "a NaN loss from an fp16 overflow, which Trainer logs as 0.0",
                ("mt5-fp16-overflow",),
                ("fp16-overflow",),
            ),
            _ALL_MASKED,
            Suspect("a tiny data set that the model has memorized, or labels that leak into the input"),
        ),
        "Rerun to step {step} under `trainwreck watch`: it records the true loss and the supervised tokens.",
        _INSPECT,
    ),
    "spike": Advice(
        ("precision", "gradient", "optimizer"),
        (
            _BAD_ROWS,
            _RATE_TOO_HIGH,
            Suspect("a change of source in unshuffled data", ("unshuffled-stream",), ("data-not-shuffled",)),
            Suspect(
                "a restart that lost the optimizer's state", ("resume-weights-only",), ("incomplete-resume",)
            ),
        ),
        "Rerun past step {step} under `trainwreck watch`, then `trainwreck inspect`: bad data puts the loss "
        "in a few rows, and an unstable optimizer raises it on all of them.",
        _INSPECT + " Bad data puts the loss in a few rows; an unstable optimizer raises it on all of them.",
    ),
    "divergence": Advice(
        _OF_THE_UPDATE,
        (
            _RATE_TOO_HIGH,
            Suspect(
                "fp16 gradients that underflow for want of a loss scale",
                ("neox-fp16-gradients-underflow",),
                ("fp16-underflow",),
            ),
            Suspect(
                "an applied gradient that is not the gradient of the loss",
                ("neox-t5-divergence",),
                ("gradient-mismatch",),
            ),
            Suspect("unshuffled data that grows harder", ("unshuffled-stream",), ("data-not-shuffled",)),
        ),
        "Rerun past step {step} under `trainwreck watch`: it compares the applied gradient with a recomputed "
        "one. If they agree, lower the learning rate.",
        "Go back to a checkpoint from before the rise, and lower the learning rate. `trainwreck why` tests that.",
    ),
    "no-learning": Advice(
        (*_OF_THE_UPDATE, "adapter", "labels", "attention", "preference", "data", "tokenizer"),
        (
            Suspect("a learning rate that is too low"),
            Suspect(
                "frozen weights, or an optimizer that does not hold the trainable ones",
                ("adapter-loaded-frozen", "optimizer-holds-old-params"),
                ("no-gradient", "optimizer-misses-weights"),
            ),
            Suspect(
                "updates that round away in bf16 weights",
                ("bf16-updates-round-away",),
                ("updates-round-away",),
            ),
            Suspect("steps that a GradScaler skips", ("mt5-fp16-overflow",), ("fp16-overflow",)),
            Suspect(
                "labels, preferences or rewards that carry no signal",
                ("labels-shifted-twice", "dpo-stuck-at-ln2", "grpo-no-reward-variance"),
            ),
        ),
        "Run the script under `trainwreck check`: it shows whether the weights move. If they do, train on "
        "one batch: a healthy set-up overfits it.",
        "Train on one batch: a healthy set-up overfits it.",
    ),
    "exploding-grad": Advice(
        _OF_THE_UPDATE,
        (
            _RATE_TOO_HIGH,
            Suspect(
                "an fp16 loss scale that is left in the gradient",
                ("mt5-gradients-never-unscaled",),
                ("never-unscaled",),
            ),
            Suspect("one tensor that is wrongly tied, scaled or initialised", ("mt5-exploding-grads",)),
            _BAD_ROWS,
            Suspect(
                "a loss that is summed over accumulated batches",
                ("accumulation-loss-inflated",),
                ("loss-misscaled",),
            ),
        ),
        "Rerun to step {step} under `trainwreck watch`: it shows which tensor the gradient comes from.",
        _INSPECT + " If the batch looks right, lower the learning rate.",
    ),
    "overfit": Advice(
        ("data", "attention"),
        (_MANY_EPOCHS, Suspect("evaluation data that differs in kind from the training data")),
        "Keep the checkpoint of step {step} (`load_best_model_at_end=True`). Evaluate on rows held out from "
        "the training data: if their loss rises too, train less or add data.",
    ),
    "zero-lr": Advice(
        ("optimizer",),
        (
            Suspect(
                "a schedule built for fewer steps than the run takes, or stepped more than once a step",
                ("scheduler-steps-per-rank",),
                ("schedule-out-of-step",),
            ),
            Suspect("a resumed run whose schedule had already ended"),
            Suspect(
                "a schedule that waits while a GradScaler skips every step",
                ("mt5-fp16-overflow",),
                ("fp16-overflow",),
            ),
        ),
        "Compare the scheduler's `num_training_steps` and `last_epoch` with the optimizer steps taken.",
    ),
}


def advised(fault: Fault, advice: Advice, run: Run, causes: list[str], cleared: Set[str]) -> Fault:
    """A symptom defers to the causes that were found. With none, it ends in the suspects that are not ruled out."""
    suspects = [one for one in advice.suspects if not (one.detectors and set(one.detectors) <= cleared)]
    if 0 < run.curve("epoch").values.max(initial=0) <= 1:
        suspects = [one for one in suspects if one is not _MANY_EPOCHS]
    likely = [{"cause": one.cause, "cases": list(one.cases)} for one in suspects]
    evidence = {**fault.evidence, "likely_causes": likely}
    if causes:
        last_line = f"This may well follow from what was found above: {', '.join(causes)}."
        fix, evidence["follows_from"] = "Fix that first, and run again.", causes
    else:
        last_line = f"Likely causes, in order: {'; '.join(map(str, suspects))}."
        check = (advice.check_in_recording if run.ranks else None) or advice.check
        # A rerun must reach the step at which a rise is clear.
        fix = check.format(step=evidence.get("clear_step", fault.step))
    return replace(fault, message=lines(fault.message, last_line), fix=fix, evidence=evidence)
