"""**What it checks.** An evaluation numbers the classes as training did. It reports a classifier that is mostly wrong,
but would be mostly right if the ids of two or more classes were swapped. It reads the first batches of each
evaluation, of the trained model or of the same weights loaded again.

**Why it hurts.** The model is sound, and its score is at chance or below. `set()`, `os.listdir`, and a `LabelEncoder`
or `ImageFolder` that is made for each split can all give each split its own numbering.

**Known false alarms.** A test set that reverses a shortcut of the training set on purpose.

**Fix.** Build one `label2id`, use it for every split, and save it in the model's config.
"""

from collections import Counter, defaultdict

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.evaluation import EvaluationAnswers

MIN_SAMPLES, MIN_OF_A_CLASS = 48, 4
LEARNED = 0.7
GAIN = 0.25


@detector(EvaluationAnswers, at="evaluation, trainer")
def check(run: RunView) -> Fault | None:
    batches = run.require(EvaluationAnswers, "No evaluation of a classifier with its labels was seen.")
    tables: defaultdict[tuple[int, int, int], Counter[tuple[int, int]]] = defaultdict(Counter)
    for batch in batches:
        if batch.training_accuracy >= LEARNED:
            for label, prediction, count in batch.counts:
                tables[batch.step, batch.rank, batch.source][label, prediction] += count
    large = {step: table for step, table in tables.items() if table.total() >= MIN_SAMPLES}
    if not large:
        raise NotApplicable(
            f"It needs {MIN_SAMPLES} samples, evaluated once the training accuracy is {LEARNED:.0%}."
        )
    return next(filter(None, (_renumbered(table, step) for (step, *_), table in large.items())), None)


def _renumbered(table: Counter[tuple[int, int]], step: int) -> Fault | None:
    read_as: dict[int, int] = {}
    for (label, prediction), count in table.most_common():
        if (
            label not in read_as
            and prediction not in read_as.values()
            and (count >= MIN_OF_A_CLASS or label == prediction)
        ):
            read_as[label] = prediction
    right = sum(count for (label, prediction), count in table.items() if label == prediction) / table.total()
    could_be = sum(table[pair] for pair in read_as.items()) / table.total()
    moved = {label: prediction for label, prediction in read_as.items() if label != prediction}
    if len(moved) < 2 or could_be < max(LEARNED, right + GAIN):
        return None
    examples = ", and ".join(
        f"label {label} is predicted as {other}" for label, other in list(moved.items())[:2]
    )
    message = lines(
        "The evaluation seems to number the classes differently from training.",
        f"On {counted(table.total(), 'sample')} the accuracy is {right:.0%}, and would be {could_be:.0%} "
        f"with {len(moved):,} class ids swapped: {examples}.",
    )
    fix = "Build one label2id, from sorted names, and use it for every split. Save it in the model's config."
    evidence = {"accuracy": right, "renumbered": could_be, "swapped": [list(pair) for pair in moved.items()]}
    return Fault("warning", message, fix, step, evidence, setting="label2id")
