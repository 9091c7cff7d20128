"""Where the weights come from and where they go: loads, adapters, resumption, merges and saves."""

from dataclasses import field
from typing import Literal

from trainwreck.run.records.base import Event, Fields, Private, Public, SourceFile
from trainwreck.run.records.call import Call
from trainwreck.run.records.settings import Setup

LoadedBy = Literal["pretrained", "adapter", "state_dict", "resume", "best-checkpoint", "plain-resume"]


class LoadedValues(Fields):
    """The model's values after a load, beside the file's. Counts are of tensors."""

    compared: int
    unseen: int  # parameters that are sharded, offloaded or quantized, or may be in a file that was not read
    different: int  # parameters whose name the file has, with other values
    renamed: int  # parameters whose values it lacks, while as many of its values in that layer went unused
    absent: int  # other parameters whose values it lacks
    unused: int  # in the file, with values that the model lacks
    # The renamed ones are one small module, outside the layers, that was drawn at random.
    like_a_new_head: bool


class Load(Event, stored_in=Call, parts=("loads",)):
    """How the names and the values in a file matched those of the model that it was loaded into."""

    loader: LoadedBy
    tensors: int | None = None  # of the model or its adapter; not counted for `load_state_dict`
    offered: int | None = None  # by the file; counted only for `load_state_dict`
    missing: int  # names in the model that the file lacks
    unexpected: int  # names in the file that the model lacks
    misnamed: int  # pairs of those that differ only by a wrapper or a prefix
    in_model: Public[str | None] = None  # an example of a missing name
    in_file: Public[str | None] = None
    # A number that ties a load which left weights unfilled to later loads of that model.
    model: int | None = None
    inert: bool = False  # a LoRA adapter that was loaded for inference is still at its initial zero
    at_generate: bool = False  # it was found so when `generate` was called, whether or not a file was read
    values: LoadedValues | None = None  # None where they were not compared
    # The user's code that made a load which left weights unfilled.
    file: SourceFile[str | None] = None
    line: int | None = None
    text: Private[str | None] = None


class Adapter(Event, stored_in=Call):
    """A peft adapter at the first update. Counts are of tensors."""

    weights: int  # the adapter's own
    trainable: int  # of those
    other_trainable: int
    trainable_heads: int  # those of the others that are `modules_to_save`
    to_update: int | None  # trainable ones in the optimizer; None where no step was taken
    inference_mode: bool
    merged: bool
    # Modules that were drawn at random, and that the adapter's file will lack.
    fresh_unsaved: Public[list[str]]
    trained_unsaved: Public[list[str]]  # modules that are trained, and that it will lack
    unmatched_targets: Public[list[str]]  # `target_modules` that name no module
    unadapted: Public[list[str]]  # the names of the matrices that have no adapter


class Checkpoint(Fields):
    """The state of the Trainer that saved the weights."""

    step: int
    max_steps: int
    same_epoch_length: bool  # as this run's, which suggests the same data


class Start(Event, stored_in=Call, parts=("resume", "checkpoints")):
    """What the run had restored by its first update."""

    optimizer_state: Literal["restored", "empty"] | None  # None where it keeps none, or cannot be read
    peak_rate: float  # before any schedule
    restored_rate: float | None  # in an optimizer's state that was loaded
    scheduler_step: int | None
    saved_peak_rate: float | None  # of an optimizer in the file that `torch.load` took the weights from
    checkpoint: Checkpoint | None
    replayed_steps: int = 0  # of a scheduler, between the load of the optimizer's state and this update


class CheckpointChoice(Event, kind="best-checkpoint", derived_from=Setup):
    """How a Trainer will choose its best checkpoint."""

    metric: Public[str]
    greater_is_better: bool


class Merge(Event, stored_in=Call, parts=("merges",)):
    """How much of a LoRA adapter reached the first rows of a few layers when it was merged."""

    layers: int
    storage: Public[str]  # `4-bit`, `8-bit` or a dtype
    kept: float  # the part of the adapter's change that the weights moved by, along that change
    error: float  # the distance from the exact sum, in units of the change
    unloaded_trained: bool  # the trained model now has no adapter
    is_zero: bool = False  # the adapter changes nothing


class Save(Event, stored_in=Call, parts=("saves",)):
    """The file that `save_pretrained` wrote, beside the trained weights."""

    adapter: bool  # it is an adapter's file, and not a whole model's
    stored: int
    compared: int
    different: Public[list[str]]
    empty: Public[list[str]]
    misnamed: Public[list[str]]  # with a wrapper's name in theirs
    stop_ids: Public[list[int]]  # of the generation config at that moment
    lacking: Public[list[str]] = field(default_factory=list)  # trainable tensors that are not in the file


class RandomStart(Event, stored_in=Call):
    """Training begins on weights that were drawn at random for a config that came from a checkpoint."""

    same_architecture: bool  # no size in that config was changed
    frozen: float  # the share of those weights that is not trained
