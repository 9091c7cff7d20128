"""The model itself: what it declares, which mode it is in, and what its output for one sample depends on."""

from typing import ClassVar

from trainwreck.run.records.base import Event, Public
from trainwreck.run.records.call import Call
from trainwreck.run.records.probe import Probe
from trainwreck.run.records.state import State


class Declarations(Event, derived_from=State, parts=("declarations", "optimizer")):
    """What the model's attributes say, against what its first two steps did. Each list has a few names."""

    idle_flags: Public[list[str]]  # attributes that are meant to freeze weights which the optimizer updates
    unregistered: Public[list[str]]  # lists and dicts whose layers get a gradient, and are in no optimizer
    temporary: int  # parameters that took part in the first step, and are gone by the second


class Ties(Event, derived_from=State):
    """Of a model whose config ties its input and output embeddings."""

    split: Public[list[str]]  # their names, where they start as equal copies and one at least is trained


class StateLoaded(Event, stored_in=Call, parts=("loads",)):
    """A call of `load_state_dict` that cannot do what it seems to, or the first that can."""

    conflicting: Public[list[str]]  # names of one tensor, for which the state dict has different values
    aliased_steps: int  # taken since `state_dict()`, where all its tensors are the model's own


class Mode(Event, derived_from=State):
    """The dropout and batch norm layers in the trained parts of the model: at first, and once they are off."""

    dropouts: int
    batch_norms: int
    active: int  # of both, in training mode
    model_is_training: bool


class MovedBuffers(Event, derived_from=State):
    """The running statistics of batch norm layers in a part of the model that is frozen."""

    sampled: int
    moved: int  # since the start
    names: Public[list[str]]
    is_shared: bool  # another model that holds them was called


class SampleProbe(Event, stored_in=Probe, parts=("samples",)):
    """One sample's output in eval mode, as its surroundings change. None where that could not be tried.

    Distances are shares of the distance between two samples' outputs.
    """

    columns: ClassVar = {"moved": "neighbour", "noise": "repeat"}

    neighbour: float | None  # when another sample of the batch is replaced
    repeat: float  # when nothing is changed
    # Modules that have batch_first=False, and get the batch on their first axis.
    sequence_first: Public[list[str]]
    padding: float | None  # when the padding that its attention mask hides is cut off
    padding_of_output: float | None  # the same, as a share of the output itself
    alone: float | None  # when it is taken out of its batch, which cannot matter
    drops_out: bool  # dropout was applied all the same
    outputs_alike: bool = False  # two samples gave the very same output, so there are no distances


class OutputSpread(Event, stored_in=Probe, parts=("samples",)):
    """A few samples' outputs in eval mode, at the first step and then ever more sparsely."""

    columns: ClassVar = {"moved": "spread"}

    samples: int
    spread: float  # the root mean square of their distances from their mean
    size: float  # of the outputs themselves
    batch: int
    # How far they move when batch norm uses the batch's own statistics, as a share of `size`.
    batch_norm_gap: float | None


class AdapterCalls(Event, derived_from=State, parts=("adapter-calls", "module-calls")):
    """Of a model with adapter layers, after its first steps."""

    layers: int
    bypassed: int  # got no gradient and were not called, although the module that holds them was
    names: Public[list[str]]  # of the first few
    holder: Public[str | None]  # the class of the first one's module
