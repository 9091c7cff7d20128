"""Reads a loss's form, operands and terms from its graph, whoever wrote the formula."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainwreck.run.derive.class_axis import is_in_doubt, scrambled_into
from trainwreck.run.derive.graph import (
    FORMULA_NODES,
    Tensor,
    criteria_of,
    formula_of,
    is_a_models_output,
    loss_of,
)
from trainwreck.run.measurements.agreement import IdleTerm, LossTerms
from trainwreck.run.measurements.scaling import HalfGradient, WideGradient
from trainwreck.run.measurements.update import Broadcast, LossForm, LossOperands, Regression
from trainwreck.run.records.base import NAMES_KEPT, Event
from trainwreck.run.records.graph import NO_REDUCTION, Graph

LAST_STEP_OF_OPERANDS = 9
NEGLIGIBLE = 1e-5  # of the largest gradient that any term sends
_OF_CTC = ("rows", "impossible", "blank", "blank_targets")
_OF_FP16 = ("target_weight", "imbalance", "magnitude")
_PAIRWISE = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_BOUNDED = re.compile("(Relu|Sigmoid|Tanh|Softmax|Softplus)Backward")
_SINGULAR = re.compile("(Sqrt|Rsqrt|Log|Log2|Log10|Log1P|Acos|Asin|Atanh|Reciprocal|Exp|Pow)Backward0")
# The operations of a distance or a divergence, which has no gradient only where its two sides are equal.
_SMOOTH = re.compile(
    "(Add|Sub|Div|Neg|Sum|Mean|Pow|Exp|Xlogy|ToCopy|View|Expand|MseLoss|(Log)?Softmax|Log|Mul)Backward"
)


def measurements_of(graph: Graph, settings: Mapping[str, Any]) -> Iterator[Event]:
    loss = loss_of(graph)
    nearest = loss.below()
    if graph.nth_step == 1 and (chains := _criteria(nearest[:FORMULA_NODES])):
        yield LossForm(criteria=chains)
    if graph.nth_step <= LAST_STEP_OF_OPERANDS:
        yield _operands(loss, _singular(loss) if graph.nth_step == 1 else [])
    yield from _rounding([one for one in nearest if one.made_by("LogSoftmax")])
    if graph.constants_followed:
        yield _terms(loss, graph.partly_frozen and not settings.get("adapter"))


def _criteria(tensors: list[Tensor]) -> list[list[str]]:
    chains = [_chain(one) for one in tensors if one.made_by("NllLoss", "BinaryCrossEntropyWith")]
    return [list(chain) for chain in dict.fromkeys([*chains, *filter(None, map(_divergence, tensors))])]


def _chain(criterion: Tensor) -> tuple[str, ...]:
    source = criterion.source()
    return tuple(one.name for one in (criterion, source, source and source.source()) if one)


def _divergence(tensor: Tensor) -> tuple[str, ...] | None:
    """`kl_div` has no node of its own. It is `xlogy(target, target) - target * input`."""
    if not tensor.made_by("SubBackward0") or len(tensor.inputs) != 2:
        return None
    entropy, product = tensor.inputs
    if not product or not product.made_by("MulBackward0") or (entropy and not entropy.made_by("Xlogy")):
        return None
    given = product.inputs[1] if len(product.inputs) == 2 else None
    return ("KlDiv", given.name) if given and given.made_by("Softmax", "LogSoftmax") else None


def _operands(loss: Tensor, singular: list[str]) -> LossOperands:
    formula, found = formula_of(loss), dict[str, Any]()
    for tensor in (*formula, *criteria_of(loss)):
        if tensor in formula or tensor.made_by(*_PAIRWISE):
            found |= _broadcast(tensor)
        elif tensor.made_by("NllLoss") and (logits := tensor.first) and len(logits.shape) > 1:
            found |= _classes(logits)
        elif tensor.made_by("LogSoftmax") and len(tensor.shape) == 2:
            found["classes"] = tensor.shape[int(tensor.attribute("dim") or 0)]  # against probabilities
        if tensor not in formula and _is_a_softmax_of_one(tensor.source()):
            found["softmax_of_one"] = True
        found |= _targets(tensor)
    return LossOperands(singular=singular, **found)


def _singular(loss: Tensor) -> list[str]:
    found = [(one, _SINGULAR.match(one.name)) for one in loss.below(lambda one: one.node.is_output)]
    return sorted({name[1].lower() for one, name in found if name and (one.attribute("exponent") or 0) < 1})


def _broadcast(tensor: Tensor) -> dict[str, Any]:
    operands = [one for one in tensor.inputs if one]
    # A loss over all pairs of predictions has a gradient on both sides, and a mask may happen to be square.
    factor_size = tensor.attribute("factor_size") or math.inf
    is_masked = tensor.made_by("MulBackward0") and factor_size >= math.prod(tensor.shape)
    meets_a_constant = len(operands) == 1 and tensor.made_by("Sub", "Mul") and not is_masked
    if not operands or not (meets_a_constant or tensor.made_by(*_PAIRWISE)):
        return {}
    source = operands[0]
    result = source.shape if tensor.made_by(*_PAIRWISE) else tensor.shape
    prediction = (source.first or source).shape if source.made_by("Expand") else source.shape
    samples = result[0] if len(result) > 1 and result[0] == result[1] else 1
    aligned = [1] * (len(result) - len(prediction)) + prediction
    if samples > 1 and sorted(aligned[:2]) == [1, samples] and aligned[2:] == result[2:]:
        return {"broadcast": Broadcast(prediction=prediction, result=result)}
    return {}


def _classes(logits: Tensor) -> dict[str, Any]:
    shape = logits.shape
    over_samples = logits.made_by("LogSoftmax") and (logits.attribute("dim") or 0) % 2 == 0
    return {
        "classes": shape[1],
        "softmax_over_samples": over_samples and len(shape) == 2 and shape[0] != shape[1],
        "scrambled": scrambled_into(logits),
        "class_axis_unseen": is_in_doubt(logits),
    }


def _is_a_softmax_of_one(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.made_by("SoftmaxBackward") or (axis := tensor.attribute("dim")) is None:
        return False
    return len(tensor.shape) > 1 and tensor.shape[0] > 1 and tensor.shape[int(axis)] == 1


def _targets(tensor: Tensor) -> dict[str, Any]:
    if tensor.made_by("CtcLoss"):
        counts = {name: tensor.attribute(name) for name in _OF_CTC}
        return {f"ctc_{name}": int(count) for name, count in counts.items() if count is not None}
    # With no reduction, the script may mask the losses itself.
    if not (deciles := tensor.node.targets) or tensor.attribute("reduction") == NO_REDUCTION:
        return {}
    if tensor.made_by("BinaryCrossEntropyWith"):
        return {"target_range": [deciles[0], deciles[-1]]}
    bounded = _BOUNDED.match(source.name) if (source := tensor.source()) else None
    return {"regression": Regression(deciles=deciles, activation=bounded[1].lower() if bounded else None)}


def _rounding(softmaxes: list[Tensor]) -> Iterator[Event]:
    half = next((one for one in softmaxes if one.attribute("in_fp16")), None)
    if half is None:
        yield from [WideGradient()] if softmaxes else ()
        return
    weight, imbalance, magnitude = (half.attribute(name) or 0.0 for name in _OF_FP16)
    if 0 < magnitude < math.inf and 0 < weight < math.inf:
        classes, lost = half.shape[int(half.attribute("dim") or 0)], 2 * imbalance / (magnitude + imbalance)
        yield HalfGradient(classes=classes, target_weight=weight, lost=lost)


def _terms(loss: Tensor, partly_frozen: bool) -> LossTerms:
    scalars = loss.below(lambda one: one.shape)
    constants = [one.node.constant for one in scalars if one.node.constant]
    return LossTerms(
        constants=[term for term in constants if math.isfinite(term.value)][:NAMES_KEPT],
        subtracts_a_constant=any(one.made_by("Sub", "Rsub") and one.inputs[-1:] == [None] for one in scalars),
        partly_frozen=partly_frozen,
        idle=list(_idle_terms(scalars))[:NAMES_KEPT],
    )


def _idle_terms(scalars: list[Tensor]) -> Iterator[IdleTerm]:
    """A term with a weight of 0 was switched off on purpose, and gets no gradient to pass on."""
    sums = [one for one in scalars if one.made_by("AddBackward") and all(one.inputs)]
    terms = [
        term.below(is_a_models_output) for one in sums for term in one.inputs if term and term not in sums
    ]
    sent = [[value for one in term if (value := one.attribute("sent")) is not None] for term in terms]
    largest = max((value for values in sent for value in values), default=0.0)
    for term, values in zip(terms, sent, strict=True):
        is_whole = all(one.node.inputs is not None for one in term)
        has_a_weight = all(one.attribute("received") != 0 for one in term if not one.shape)
        if values and is_whole and has_a_weight and max(values) < NEGLIGIBLE * largest < math.inf:
            names = [one.name for one in term if not one.node.is_parameter]
            operations = [name.partition("Backward")[0] for name in names[:NAMES_KEPT]]
            is_a_distance = any(one.made_by("Mse", "Pow", "LogSoftmax") for one in term)
            is_smooth = is_a_distance and all(map(_SMOOTH.match, names))
            yield IdleTerm(operations=operations, saturates=not is_smooth)
