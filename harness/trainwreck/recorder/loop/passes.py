"""Follows a micro-batch through its forward and backward pass, and reads it once the step asks for it."""

import weakref
from dataclasses import replace
from typing import Any

import torch

from trainwreck.recorder.batches import answers, token_loss
from trainwreck.recorder.batches.batch import HostBatch, Reading
from trainwreck.recorder.batches.draws import Draw, Draws
from trainwreck.recorder.batches.rows import unknown_rows
from trainwreck.recorder.batches.tensors import Fed, fetch_batch, named_tensors, token_ids
from trainwreck.recorder.loop.forward_call import ForwardCall, capture_inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import traits_of, unwrap
from trainwreck.recorder.tensors.graph import loss_inputs, mark_outputs


def open_call(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], draws: Draws, may_replay: bool
) -> ForwardCall:
    call = ForwardCall(weakref.ref(module), draws_before=draws.count)
    call.inputs = capture_inputs(args, kwargs) if may_replay else None
    tensors = named_tensors([*args, kwargs])
    if token_ids(tensors) is not None or all(tensor.grad_fn is None for tensor in tensors.values()):
        call.fed = fetch_batch(tensors)
    return call


def note_last_batch(
    run: RunState, step_state: StepState, draws: Draws, call: ForwardCall, wait: bool = False
) -> None:
    """For a process that dies on this batch. What is still on the device is known by what a loader drew."""
    fed = call.fed
    if fed is None:
        return
    if wait or fed.arrived:
        batch = _read_call(run, draws, call)
    else:
        draw = call.expected_draw = draws.expect(fed.shape)
        if draw and draw.fed and not draw.fed.arrived:  # the data set itself is on the device
            draw = replace(draw, fed=None)
        known = draw.fed if draw and draw.fed else fed.without_values()
        batch = _batch_of(run, call, replace(known, other_inputs=fed.other_inputs), draw)
    run.writer.about_to_feed(run.next_step, fed.shape, batch.samples(step_state.backward_passes))


def close_call(call: ForwardCall, output: object) -> dict[str, Any]:
    """Returns the outputs."""
    outputs = named_tensors(output)
    if trained := {name: tensor for name, tensor in outputs.items() if tensor.grad_fn is not None}:
        call.trained = True
        call.shapes = {name: tensor.shape for name, tensor in trained.items() if not tensor.is_nested}
        mark_outputs(outputs, call.key)
    return outputs


def take_losses(
    run: RunState, call: ForwardCall, given: tuple[Any, ...], outputs: dict[str, torch.Tensor]
) -> None:
    """Now, while the outputs exist: holding on to logits would raise the run's peak memory."""
    if (fed := call.fed) is None:
        return
    if virtual_tokens := traits_of(call.model).virtual_tokens:
        fed = call.fed = replace(fed, virtual_tokens=virtual_tokens)
    with torch.no_grad():
        reading = token_loss.from_log_probs(fed, outputs) or answers.of_spans(fed, given, outputs)
        if reading is None and "loss" in outputs:
            reading = token_loss.from_graph(fed, outputs["loss"])
        if reading is None and "logits" in outputs and not run.loss_is_readable:
            reading = _losses_from_logits(call, fed, named_tensors(given), outputs["logits"])
    call.losses += [reading] if reading else []


def _losses_from_logits(
    call: ForwardCall, fed: Fed, given: dict[str, Any], logits: torch.Tensor
) -> Reading | None:
    traits = traits_of(call.model)
    labels, source = given.get("labels") if fed.labels else None, None
    if labels is None and (source := call.draw or call.expected_draw) and source.fed and source.fed.labels:
        labels = torch.from_numpy(source.fed.labels.value) if source.fed.labels.arrived else None
        fed = replace(fed, labels=source.fed.labels)
    reading = token_loss.from_logits(
        fed, {} if traits.encoder_decoder else given, labels, logits, traits.causal
    )
    if reading is None or source is None:
        return reading
    # The draw may have been a guess, and its labels another batch's. The call itself is not kept alive.
    this = weakref.ref(call)
    return lambda batch: getattr(this(), "draw", None) is source and reading(batch)


def calls_behind(step_state: StepState, loss: torch.Tensor) -> list[ForwardCall]:
    """The forward calls that this backward pass belongs to."""
    trained = [call for call in step_state.open_calls if call.trained]
    if not trained or not isinstance(loss, torch.Tensor):
        return trained
    inputs = loss_inputs(loss)
    reached = [call for call in trained if any(key is call.key for key, _ in inputs.outputs)]
    if len({call.module for call in trained}) > 1 and not any(call.fed for call in reached):
        return trained  # a chain of modules, of which the loss meets only the last
    for call in reached:
        names = [name for key, name in inputs.outputs if key is call.key]
        call.loss_output = names[0] if inputs.complete and len(names) == 1 else None
    return reached or trained[-1:]


def take_losses_behind(run: RunState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
    """For a loss that the script computed from the model's outputs."""
    call = next((call for call in reversed(calls) if call.fed is not None), None)
    if (
        call
        and call.fed
        and isinstance(loss, torch.Tensor)
        and (call.loss_output != "loss" or not call.losses)
    ):
        with torch.no_grad():
            reading = token_loss.from_graph(call.fed, loss)
        run.loss_is_readable = reading is not None
        call.losses += [reading] if reading else []


def read(run: RunState, draws: Draws, micro: MicroBatch) -> None:
    batches = [(call, _read_call(run, draws, call)) for call in micro.calls if call.fed is not None]
    for call, batch in batches:
        for reading in call.losses:
            run.guard("sample-loss", reading, batch)
    micro.samples = batches[-1][1].samples(micro.index) if batches else None


def _read_call(run: RunState, draws: Draws, call: ForwardCall) -> HostBatch:
    if call.batch is None:
        assert call.fed is not None
        call.draw = run.guard("rows", draws.claim, call.fed, call.draws_before, run.driver.one_call_per_batch)
        call.batch = _batch_of(run, call, call.fed, call.draw)
    return call.batch


def _batch_of(run: RunState, call: ForwardCall, fed: Fed, draw: Draw | None) -> HostBatch:
    model = call.module()
    traits = traits_of(unwrap(model)[0] if model is not None else torch.nn.Module())
    batch = HostBatch(
        fed, fed.labels or (draw.fed.labels if draw and draw.fed else None), traits.encoder_decoder
    )
    is_drawn_so = draw is not None and draw.indices is not None and len(draw.indices) == fed.shape[0]
    batch.is_batch_first = traits.follows_conventions or is_drawn_so or fed.has_mask
    token_loss.mark_supervised(batch, traits.causal)
    documents = batch.documents()
    spans = run.guard("rows", run.rows.spans, documents, draw)
    batch.place(spans or unknown_rows(documents, "the recorder could not follow the rows"))
    return batch
