"""Follows the axis of the classes from a cross-entropy back to the layer that made it."""

import math
import re
from collections.abc import Iterator

from trainwreck.run.derive.graph import Tensor

_KEEPS_THE_ORDER = re.compile(
    "View|UnsafeView|Reshape|Clone|ToCopy|Squeeze|Unsqueeze|Alias|(Log)?SoftmaxBackward"
)


def scrambled_into(logits: Tensor) -> list[int] | None:
    """The shape that an `nll_loss` gets, where a reshape stands in place of a permute.

    A reshape keeps the order of the values, so the classes of one position must be equally far apart on both sides.
    """
    given = logits.shape
    if given[1] < 2 or given[1] in given[2:]:  # either axis may be the classes
        return None
    classes, spacing = given[1], math.prod(given[2:])
    for tensor in _in_the_same_order(logits):
        if (axis := _class_axis(tensor)) is not None:
            size, *after = tensor.shape[axis:]
            if size == classes and math.prod(after) not in (spacing, classes):
                return given
    return None


def is_in_doubt(logits: Tensor) -> bool:
    """Whether the logits were reshaped from a tensor in which another axis may be the classes."""
    given, (*_, source) = logits.shape, _in_the_same_order(logits)
    shape, axis = source.shape, _class_axis(source)
    if given[1] < 2 or (axis is None and shape == given):
        return False
    axes = range(1, len(shape)) if axis is None else [axis % len(shape)]
    spacings = [math.prod(shape[one + 1 :]) for one in axes if shape[one] == given[1]]
    return bool(spacings) and math.prod(given[2:]) not in spacings


def _in_the_same_order(logits: Tensor) -> Iterator[Tensor]:
    """Back from a tensor, up to the first operation that may have moved its values."""
    for tensor in (logits, *logits.first_inputs()):
        yield tensor
        is_biased = any(one and one.node.is_parameter for one in tensor.inputs[1:])
        if not (_KEEPS_THE_ORDER.match(tensor.name) or (tensor.name == "AddBackward0" and is_biased)):
            return


def _class_axis(tensor: Tensor) -> int | None:
    if (axis := tensor.attribute("dim")) is not None:
        return int(axis)
    if tensor.made_by("ConvolutionBackward", "Upsample"):
        return 1
    return -1 if tensor.made_by("AddmmBackward", "MmBackward") else None
