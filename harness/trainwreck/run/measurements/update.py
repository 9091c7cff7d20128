"""The loss, the gradient, the update and the schedule."""

from dataclasses import field

from trainwreck.run.records.base import Event, Fields, Public
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.call import Call
from trainwreck.run.records.graph import Graph
from trainwreck.run.records.state import State


class Tally(Fields):
    """A set of weights."""

    tensors: int
    values: int
    names: Public[list[str]]  # of the first few

    def __post_init__(self) -> None:
        if bool(self.tensors) != bool(self.names):
            raise ValueError("the weights have no names")


class LossScale(Event, derived_from=Batch):
    """What a step sent into its backward passes, beside the mean loss that the recorder measured."""

    passes: int
    applied: float  # the sum of what went into them, less a GradScaler's factor
    items: int  # supervised tokens, or samples
    mean: float  # over the items
    mean_of_passes: float  # the mean of the passes' own means
    misplaced: float  # the share of the step's weight that would have to move for every item to count alike


class LossForm(Event, derived_from=Graph):
    """What the first loss's cross-entropy was given."""

    # For each cross-entropy, the names of its autograd node and of the nodes that made its input, nearest first.
    criteria: Public[list[list[str]]]


class GradientReach(Event, kind="reach", derived_from=State, parts=("reach", "module-calls")):
    """The trainable weights that got no gradient in the first two steps, by how their module ran.

    A weight whose module never ran, as an idle expert's, is in none of the three.
    """

    trainable: Tally
    checkpoint: Tally | None = None  # inside a reentrant checkpoint, or another autograd function
    no_grad: Tally | None = None  # with gradients turned off
    detached: Tally | None = None  # as usual, but the loss does not depend on it through the graph


class Movement(Fields):
    """Of a sample of the optimizer's values that had a gradient."""

    dtype: Public[str]  # of most of them
    peak_rate: float
    unchanged: float  # the share that kept their bits
    # The shares at which a typical step is lost in rounding. None where the optimizer's rule is not known.
    too_coarse: float | None  # at `peak_rate`
    too_coarse_now: float | None  # at the step's own rate
    # The share that Adam moved far further than its rate. None for other optimizers.
    overshot: float | None = None


class Update(Event, derived_from=State, parts=("update", "optimizer")):
    """What an update did. It is written a step later, when every optimizer of the loop has had its turn."""

    of_step: int
    rate: float  # that step's highest
    fed: Tally  # the weights that got a gradient
    outside: Tally  # those of them that no optimizer holds
    outside_moved: bool  # some of those changed all the same
    copied_values: int  # of tensors in the optimizer that are not the model's, and have a gradient
    foreign: int  # tensors in the optimizer that are not the model's, and have no gradient
    frozen: int  # tensors in the optimizer that require none
    cleared: bool  # the gradients were gone, or zero, when the optimizer stepped
    sharded: bool
    movement: Movement | None  # None where the optimizer holds none of the sampled weights


class SchedulerPace(Event, kind="schedule", derived_from=Call, parts=("schedule", "optimizer")):
    """How far the learning-rate scheduler went in one optimizer step."""

    peak_rate: float | None  # the highest that a scheduler was given
    position: int | None  # the scheduler's count at this step
    advance: int | None  # since the step before
    passes: int  # that step's backward passes
    length: int | float | None = None  # the count at which the schedule ends
    argument: Public[str | None] = None  # which set that length
    warmup: int | float | None = None  # the count at which the warm-up ends


class PreferenceFigures(Event, kind="preference", stored_in=Call):
    """The figures of trl's DPO, reward, GRPO or RLOO trainer at one of its first steps, and its arguments."""

    equal_groups: float | None = None  # frac_reward_zero_std
    cut_completions: float | None = None  # completions/clipped_ratio
    reward: float | None = None
    chosen_reward: float | None = None
    rejected_reward: float | None = None
    pairs: int | None = None
    equal_pairs: int | None = None  # whose two sides are the same tokens

    max_completion_length: int | None = None
    num_generations: int | None = None
    temperature: float | None = None
    disable_dropout: bool | None = None
    reference_free: bool | None = None


class Broadcast(Fields):
    prediction: Public[list[int]]
    result: Public[list[int]]


class Regression(Fields):
    """A sample of the targets of a squared or Huber loss."""

    deciles: Public[list[float]]  # from the least to the greatest
    activation: Public[str | None]  # that made the output, where it limits the output's range


class LossOperands(Event, derived_from=Graph):
    """The shapes and ranges of what the loss is computed from, at each of the first steps that can tell more."""

    broadcast: Broadcast | None = None  # each sample's prediction meets every sample's target
    classes: int | None = None  # of a cross-entropy
    softmax_over_samples: bool = False
    # The shape that the logits were given by a reshape that mixes classes.
    scrambled: Public[list[int] | None] = None
    class_axis_unseen: bool = False  # a reshape may have mixed the classes, and the graph does not tell
    target_range: Public[list[float] | None] = None  # of a binary cross-entropy
    ctc_rows: int = 0
    ctc_impossible: int = 0  # have no alignment
    regression: Regression | None = None
    softmax_of_one: bool = False  # the criterion is given a softmax over an axis of size 1
    ctc_blank: int | None = None
    ctc_blank_targets: int = 0  # labels that are the blank itself
    # Operations of the script's own loss that are infinite somewhere, or whose gradient is. At the first step only.
    singular: Public[list[str]] = field(default_factory=list)


class Clipping(Event, derived_from=Call, parts=("clipping", "optimizer")):
    """What happened to a step's gradient between its backward pass and its update."""

    calls: int  # of `clip_grad_norm_`, since the last update
    in_time: int  # after the backward pass
    with_gradients: int  # of those, that were given a gradient
    optimizers: int  # that have stepped in this process
    norm: float  # after the backward pass, unscaled
    scale: float | None  # a GradScaler's, where the gradients are still scaled at its `step`
    applied_norm: float | None  # then, unscaled


class BatchesUsed(Event, derived_from=Call, parts=("discards",)):
    """The batches that had a backward pass since the last update, at each of the first steps."""

    used: int
    discarded: int  # their gradients were zeroed before this update


class WeightDecay(Event, derived_from=State, parts=("weight-decay", "optimizer")):
    """How far the weight matrices have shrunk under an optimizer with weight decay."""

    decay: float
    in_gradient: bool  # it is added to the gradient, which an adaptive optimizer then rescales
    size: float  # of the median matrix, as a share of its size before the first update


class EmptyCompletions(Event, stored_in=Call, parts=("rewards",)):
    """Of one round of an online trainer's generations: those with no text, against the rest."""

    completions: int
    empty: int
    advantage: float  # the sum over the empty ones
    favoured_by: Public[str | None]  # the reward function that prefers them most, if any does
