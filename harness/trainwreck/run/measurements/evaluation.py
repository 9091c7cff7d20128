"""What the model meets outside training, against what it was trained on."""

from dataclasses import field
from typing import Literal

from trainwreck.run.records.base import Event, Fields, Private, Public
from trainwreck.run.records.batch import Batch, Rotation
from trainwreck.run.records.state import State


class Moments(Fields):
    """Of a sample of the values in a model's largest floating-point input."""

    values: int
    mean: float
    std: float


class Evaluation(Event, derived_from=Batch):
    """One of the first calls without gradients in a pause of training. `step` is the step before."""

    routine: bool  # such calls come with nearly every step, and so are part of training
    source: int  # numbers the data sets. 0 is the training set, and -1 is no DataLoader
    active_layers: int  # dropout and batch norm in training mode, if the model as a whole is
    repeats: bool  # the batch is that of the call before
    rows: int  # that can be told from others
    trained_rows: int  # of those, by this rank
    as_large_as_training: bool  # one batch that could hold nearly all the rows that were trained on
    tokens: int
    distinct_tokens: int
    inputs: Moments | None
    training_inputs: Moments | None
    oversampled_rows: int = 0  # of the trained rows, those that were fed over twice as often as the average
    rotation: Rotation | None = None
    remembered: float = 1.0  # the share of this rank's training rows that `trained_rows` was looked up in
    folds_unseen: bool = False  # the weights have trained more than once, and not all of that was followed


class OtherBatch(Event, derived_from=Batch, parts=("evaluation",)):
    """The first samples of an evaluation or of a call of `generate`, as token ids. Not written under --no-text."""

    phase: Literal["eval", "generate"]
    inputs: list[list[int]]
    targets: list[list[int]]  # the labels, or what was generated
    losses: list[float | None] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    classes: Private[list[list[int]] | None] = None  # a classifier's label and prediction for each
    targets_are_text: bool = True  # otherwise they may be classes


class HeldOutLoss(Event, derived_from=Batch, parts=("held-out",)):
    """The loss that the model returned for one batch of a data set that it does not train on."""

    batch: int  # a checksum of its inputs and labels
    loss: float
    source: int = 0  # numbers the data sets


class PromptFormat(Event, derived_from=Batch, parts=("evaluation",)):
    """The tokens that frame every training text, looked for in the inputs of `generate` or of an evaluation."""

    source: Literal["generate", "evaluation"]
    prompts: int
    lacking: int  # prompts without a special token of the frame, or without half of it
    part: Literal["start", "end", "added"]  # where the first prompt lacks it, or only the prompts have it
    frame_tokens: int
    frame: Private[str | None]  # decoded. None under --no-text, or with no tokenizer
    lacks_special: bool
    prompted: bool  # training texts have a prompt that is not itself learned
    frame_ids: list[int] = field(default_factory=list)  # in place of `frame`, from format 3 on


class LaterTokens(Event, derived_from=Batch):
    """The input tokens of one call outside training, of the trained model or of the same weights loaded again."""

    source: Literal["generate", "evaluation"]
    reloaded: bool
    tokens: int
    unknown: int


class EvaluationAnswers(Event, derived_from=Batch):
    """A classifier's predictions for one batch of an evaluation, beside its labels."""

    source: int  # numbers the pairs of a model and a data set within one pause
    counts: Public[list[list[int]]]  # each has a label, a prediction, and how often the two met
    training_accuracy: float  # over the latest samples


class EvaluatedWeights(Event, derived_from=State):
    """Where the weights of an evaluated model lie, in units of the way from the initial to the trained ones."""

    from_start: float
    along: float  # the part of that distance that leads towards the trained weights
    is_a_copy: bool  # and not the trained module itself
    # As at the start, where the trained model's have moved.
    stale_buffers: Public[list[str]] = field(default_factory=list)
