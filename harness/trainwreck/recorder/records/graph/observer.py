"""Writes the graph of each sampled step's first loss."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process.guard import Guard
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.graph.constants import Additions
from trainwreck.recorder.records.graph.gradients import follow_a_term, follow_rounding, is_a_models_output
from trainwreck.recorder.records.graph.nodes import WITH_TARGETS, Attributes, Edge, reader_of
from trainwreck.recorder.tensors.graph import is_an_output, shape_at
from trainwreck.run.records.graph import Graph, Node

NEAREST_NODES = 96  # enough to reach the loss of one of DataParallel's replicas
MOST_NODES = 300
CHAIN_NODES = 16  # from a criterion back to the layer that made its input
_CRITERIA = ("NllLoss", "BinaryCross", *WITH_TARGETS)


class GraphObserver(Observer):
    part = "graph"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._additions = Additions(run)
        self._follows_constants = False

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        if self.run.steps_taken and not step_state.backward_passes:
            self._follows_constants = bool(self.run.guard("loss-terms", self._additions.start, call.module()))

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        self.end()
        followed, self._follows_constants = self._follows_constants, False
        if step_state.graph is None and getattr(loss, "grad_fn", None) is not None:
            frozen = any(
                not one.requires_grad for root in self.run.trained_modules for one in root.parameters()
            )
            readers = _capture((loss.grad_fn, loss.output_nr), self.run.guard)
            step_state.graph = lambda: Graph(
                nodes=[read() for read in readers],
                nth_step=0,
                constants_followed=followed,
                partly_frozen=frozen,
            )

    def before_evaluation(self, module: torch.nn.Module, given: list[object], draws: Sequence[Draw]) -> None:
        self.end()

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        self.end()
        if step_state.graph is not None:  # perhaps another run's, until the optimizer was known
            self.run.note(replace(step_state.graph(), nth_step=self.run.nth_step))
        self.sleep_until_sampled()

    def end(self) -> None:
        self._additions.stop()


@torch.no_grad()
def _capture(loss: Edge, guard: Guard) -> list[Callable[[], Node]]:
    """What it returns holds no node, and waits for the device."""
    edges = _walk(loss, NEAREST_NODES, lambda *_: False) | _walk(loss, MOST_NODES, is_an_output)
    for criterion in [edge for edge in edges if edge[0].name().startswith(_CRITERIA)]:
        edges |= dict.fromkeys(_first_inputs(criterion))
    followed = {edge: edge[0].next_functions for edge in edges}
    edges |= dict.fromkeys(one for inputs in followed.values() for one in inputs if one[0] is not None)
    measured: defaultdict[Edge, Attributes] = defaultdict(dict)
    if softmax := next((edge for edge in followed if edge[0].name().startswith("LogSoftmax")), None):
        guard("underflow", follow_rounding, softmax[0], measured[softmax], guard)
    if any(map(_adds_two_terms, followed)):
        for edge in _walk(loss, MOST_NODES, is_a_models_output):
            follow_a_term(edge, measured[edge], guard)
    places = {edge: at for at, edge in enumerate(edges)}
    inputs = {edge: list(map(places.get, operands)) for edge, operands in followed.items()}
    return [reader_of(edge, inputs.get(edge), measured[edge], guard) for edge in edges]


def _walk(start: Edge, limit: int, stop: Callable[..., bool]) -> dict[Edge, None]:
    """Breadth first, leaving out the edges at which `stop(node, number)` holds."""
    found, order = {start: None}, [start]
    for node, _ in order:
        for edge in node.next_functions:
            if edge[0] is not None and edge not in found and not stop(*edge):
                found[edge] = None
                order.append(edge)
        if len(order) >= limit:
            break
    return found


def _first_inputs(edge: Edge) -> Iterator[Edge]:
    for _ in range(CHAIN_NODES):
        if not edge[0].next_functions or (edge := edge[0].next_functions[0])[0] is None:
            return
        yield edge


def _adds_two_terms(edge: Edge) -> bool:
    is_a_sum = edge[0].name().startswith("AddBackward") and not shape_at(*edge)
    return is_a_sum and sum(source is not None for source, _ in edge[0].next_functions) == 2
