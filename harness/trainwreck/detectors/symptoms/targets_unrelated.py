"""**What it checks.** A classifier or a regressor fits each sample's own target better than other samples' targets, or
beats the best constant answer. It is reported where it does neither, over 1,000 samples or more, at two looks in a row.
The looks end at step 64 and whenever the steps have doubled. Where each sample has many targets, as in segmentation or
denoising, 400 samples are enough, and the end of the run is a look too.

**Why it hurts.** The loss falls to that of a constant guess, which looks like learning. The measurement does not tell
why: inputs and targets may have been shuffled, sorted or filtered apart, the model may not read its input, or the
learning rate may be too low or too high.

**Known false alarms.** A task that the model has not begun to learn yet, or whose inputs say nothing of the targets.
Where one class has over 80% of the labels, a sound model also gives one answer for long, so that is not judged.

**Fix.** Read a few samples beside their targets with `trainwreck inspect`. `glob` and `os.listdir` give files in no
particular order. If they belong together, `trainwreck why` tries other learning rates.
"""

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.objective import OBJECTIVE, require_fixed_targets
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.agreement import Pairing
from trainwreck.run.records.settings import Settings

MIN_SAMPLES, MIN_DENSE_SAMPLES = 1000, 400
STANDARD_ERRORS = 2.5
# A model that learns such targets is at tens, and learning them by heart gives a few.
DENSE_STANDARD_ERRORS = 3.5
# Below these sums of the learning rates, a sound model may still be where it began.
SGD_RATE_SUM, RATE_SUM, TRANSFORMER_RATE_SUM = 0.5, 0.02, 1e-3
RECENT_STEPS, FALLEN = 16, 0.9
CONSTANT_SHARE, RECENT_CONSTANT_SHARE = 0.99, 0.975
MIN_ENTROPY = 0.5  # of the labels: two classes at 80% and 20%


@detector(
    Settings,
    Pairing,
    *OBJECTIVE,
    needs_recording=True,
    at="trainer, forward",
    follows=("optimizer", "gradient", "loss", "precision", "attention", "adapter", "labels", "tokenizer"),
    sure="at-the-end",
)
def check(run: RunView) -> Fault | None:
    looks = [look for look in run.on_first_rank(Pairing) if _is_balanced(look)]
    require_fixed_targets(run)
    if not looks:
        raise NotApplicable(
            "It needs 64 steps of a model that predicts one number, or one of fairly even classes."
        )
    if any(map(_uses_its_input, looks[-2:])):
        return None
    last, samples = looks[-1], sum(look.samples for look in looks[-2:])
    if len(looks) < 2 or samples < (MIN_DENSE_SAMPLES if last.dense else MIN_SAMPLES):
        raise NotChecked("The model has not yet been seen to use its input.", "Let the run take more steps.")
    if _has_learned_since(run, last):
        return None
    if not _had_a_fair_chance(run):
        raise NotChecked(
            "The model does not use its input yet, and its learning rate is too low to tell why.",
            "Raise the learning rate, or train for longer.",
        )
    score = "loss" if last.dense else "accuracy" if last.classes else "correlation"
    own, mismatched = (-value if last.dense else value for value in (last.own, last.mismatched))
    message = lines(
        "The model has not learned to use its input: its outputs fit other samples' targets as well as their own.",
        f"Over {counted(last.samples, 'sample')}, the {score} is {own:.2f}, "
        f"and {mismatched:.2f} with the targets shuffled.",
        f"Its loss is {last.loss:.3g}, and a constant answer would get {last.constant_loss:.3g}."
        if last.classes
        else None,
    )
    fix = f"Read samples beside their targets: `trainwreck inspect --step {last.step}`. If they match, try other rates."
    return Fault("warning", message, fix, last.step, last.measurements())


def _has_learned_since(run: RunView, look: Pairing) -> bool:
    """The last look may be at half of the run."""
    loss = run.curve("loss")
    later = loss.values[loss.steps > look.step][-RECENT_STEPS:]
    then = loss.until(look.step).values[-RECENT_STEPS:]
    if len(later) < RECENT_STEPS // 2:
        return False
    beats_a_constant = look.classes and later.mean() < RECENT_CONSTANT_SHARE * look.constant_loss
    return bool(beats_a_constant or later.mean() < FALLEN * then.mean())


def _had_a_fair_chance(run: RunView) -> bool:
    rates = run.curve("learning_rate").values
    if run.settings.get("optimizer") == "SGD":
        return rates.sum() >= SGD_RATE_SUM
    is_a_transformer = "attention" in run.settings
    return not len(rates) or rates.sum() >= (TRANSFORMER_RATE_SUM if is_a_transformer else RATE_SUM)


def _is_balanced(look: Pairing) -> bool:
    return look.constant_loss > (MIN_ENTROPY if look.classes else 0)


def _uses_its_input(look: Pairing) -> bool:
    errors = DENSE_STANDARD_ERRORS if look.dense else STANDARD_ERRORS
    beats_a_constant = not look.dense and look.loss < CONSTANT_SHARE * look.constant_loss
    return beats_a_constant or look.own > look.mismatched + errors * look.noise
