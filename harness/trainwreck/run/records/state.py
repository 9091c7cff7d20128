"""The model's parameters, buffers and modules at one moment."""

import re
from dataclasses import field
from math import prod
from typing import Literal

from trainwreck.run.records.base import Event, Fields, Public

# `unregistered`: in a plain list or dict of the model. `foreign`: in the optimizer, and not in the model.
# `stored`: in a state dict.
Role = Literal["trainable", "frozen", "buffer", "unregistered", "foreign", "stored"]
Ran = Literal["with-gradients", "no_grad", "checkpoint"]
OTHER_OPTIMIZER = -1
_ADAPTER_WRAPPING = re.compile(r"\.base_layer(?=\.)|\.modules_to_save\.[^.]+(?=\.)")
_ADAPTER_NAME = re.compile(
    r"(?:(?<=\.lora_[AB])|(?<=\.lora_embedding_[AB]))\.[^.]+(?=\.weight$|\.bias$|(?<!weight)$)"
)


def common_name(name: str) -> str:
    """Without what an adapter's wrappers add to the name of a parameter."""
    return _ADAPTER_WRAPPING.sub("", name)


def name_in_any_copy(name: str) -> str:
    """Nor does it depend on the adapter's own name, or on whether a state dict was taken inside DDP."""
    return _ADAPTER_NAME.sub("", common_name(name)).removeprefix("module.")


class TensorState(Fields):
    name: Public[str]
    shape: Public[list[int]]  # of a sharded tensor, this rank's part
    dtype: Public[str]
    role: Role
    group: int | None = None  # of `State.groups`, or OTHER_OPTIMIZER. None where no optimizer holds it
    norm: float | None = None  # of the gradient that the backward pass gave it, before clipping and unscaled
    has_gradient: bool | None = None  # when the optimizer stepped
    # Attributes that are set to False on it, and the tied embedding that it is.
    tags: Public[list[str] | None] = None
    bits: int | None = None  # the sum of all its values as integers, so that a change to a single one shows
    # Packed float32, at positions that depend only on its size. Only some tensors of a large model are sampled.
    values: str | None = None
    gradient: str | None = None  # as the optimizer got it, and free of any loss scale
    updated: str | None = None  # after that update
    trained: str | None = None  # in an evaluation: the trained model's, after its last step

    @property
    def size(self) -> int:
        return prod(self.shape)


class ModuleState(Fields):
    name: Public[str]
    class_name: Public[str]
    role: Literal["dropout", "batch-norm", "adapter"] | None = None
    training: bool
    beside_trainable: bool | None = None  # its parent has a trainable parameter
    # Followed only in the second step, above a parameter that got no gradient in the first.
    ran: Ran | None = None
    tags: Public[list[str] | None] = None


class State(Event):
    """At `step` it is taken just before the update. `mode` is where training went on in eval mode."""

    moment: Literal["start", "step", "mode", "evaluation", "load", "resume", "merge", "save"]
    nth_step: int  # from 1 even in a resumed run. 0 for a load, a resume, a merge or a save
    line: int | None = None  # of the user's code that called for one of those
    tensors: list[TensorState] = field(default_factory=list)
    complete: bool = True  # false where the model has more
    modules: list[ModuleState] = field(default_factory=list)
    training: bool = True
    sharded: bool = False
    is_a_copy: bool = False  # of an evaluation: it is not of the trained module itself
    optimizer: Public[str | None] = None  # its module and class. None where the update could not be followed
    groups: Public[list[dict[str, float]]] = field(default_factory=list)  # the scalars of its `param_groups`
    gradients_seen: bool = False  # `norm` is None only where there was no gradient
    cleared: bool = False  # every gradient was gone, or zero, when the optimizer stepped
    vanished: int = 0  # parameters that took part in the first step, and no longer exist
