"""Two ways to the same number, and parts of a run that should each have an effect."""

from dataclasses import field
from typing import ClassVar

from trainwreck.run.records.base import Event, Fields, Private, Public, SourceFile
from trainwreck.run.records.call import Call
from trainwreck.run.records.graph import ConstantTerm, Graph
from trainwreck.run.records.probe import Probe


class PrecisionProbe(Event, stored_in=Probe, parts=("precision",)):
    """A piece of a batch in the run's half precision, against the same weights with float32 arithmetic."""

    columns: ClassVar = {"moved": "error", "module": "module"}

    dtype: Public[str]
    output: Public[str]
    error: float  # as a share of the size of the float32 output
    # The first whose own output has a third of that error; None where the error is small.
    module: Public[str | None]
    module_class: Public[str | None]


class AutocastCache(Event, stored_in=Probe):
    """Of a run that calls its model inside `torch.autocast`, with float32 weights."""

    updates: int
    survived: int  # after this many of them, autocast still used its old copy of a weight that had changed


class GenerationCache(Event, stored_in=Probe):
    """How far the logits inside `generate` are from those of the same text in one pass, as a share of their size."""

    columns: ClassVar = {"moved": "later_token", "noise": "first_token"}

    first_token: float  # which uses no cache, and so shows the noise
    later_token: float
    training: bool
    checkpointing: bool


class InputEffect(Event, stored_in=Probe):
    """How far the outputs move when one input changes, in a model that is given several."""

    columns: ClassVar = {"moved": "moved", "noise": "noise"}

    name: Public[str]
    # The largest move as a share of the largest output, and the same with no change.
    moved: float | None = None
    noise: float | None = None
    rows_moved: float | None = None  # in place of those two, for a classifier's text: the share of the rows
    hooks_left_out: bool = False  # the script has its own on the model, and a probe does not run them
    has_effect: bool | None = None  # all that earlier releases stored


class Pairing(Event, stored_in=Probe, parts=("pairing", "dense-pairing")):
    """The latest outputs of a classifier or a regressor against their own targets, and against other samples'."""

    classes: bool  # the scores are accuracies, or else correlations
    samples: int
    own: float
    mismatched: float  # the mean over several random pairings
    noise: float  # their standard deviation
    loss: float
    constant_loss: float  # of the best answer that ignores the input
    dense: bool = False  # each sample has many targets, such as pixels. The scores are then losses, negated


class IdleTerm(Fields):
    """A term that has a graph and a weight, and that sends the model no gradient."""

    operations: Public[list[str]]
    saturates: bool  # it holds a ReLU, a clamp or the like, which is 0 once its aim is met


class LossTerms(Event, derived_from=Graph):
    """Of one step's first backward pass."""

    constants: list[ConstantTerm]
    subtracts_a_constant: bool  # as a straight-through estimator does
    partly_frozen: bool  # and with no adapter, so that a term may come from the frozen part alone
    idle: list[IdleTerm] = field(default_factory=list)


class Replacement(Fields):
    name: Public[str]  # `Class.method`, or `module.function`
    by: Public[str | None]  # a package, or None for the user's own code
    file: SourceFile[str | None]
    line: int | None
    text: Private[str | None]


class ReplacedMethods(Event, stored_in=Call):
    """Functions of the libraries behind the model and the trainer that are no longer the libraries' own."""

    found: list[Replacement]
