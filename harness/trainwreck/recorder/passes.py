"""Follows a micro-batch through its forward and backward pass."""

import weakref
from typing import Any

import torch

from trainwreck.recorder.batches import token_loss
from trainwreck.recorder.batches.batch import Batch, Samples
from trainwreck.recorder.batches.draws import Draws
from trainwreck.recorder.batches.rows import unknown_rows
from trainwreck.recorder.batches.tensors import named_tensors, token_ids
from trainwreck.recorder.calls import Call, capture_inputs
from trainwreck.recorder.graph import loss_inputs, mark_outputs
from trainwreck.recorder.subject import is_causal, is_encoder_decoder, unwrap
from trainwreck.recorder.training import Training
from trainwreck.recorder.window import Window

_causal: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # asking transformers is slow


def open_call(run: Training, window: Window, draws: Draws, module: Any, args: Any, kwargs: Any) -> Call:
    call = Call(weakref.ref(module))
    if run.options.probes:
        call.inputs = run.guard("replay", capture_inputs, module, args, kwargs)
        window.probe = window.probe or run.probe_if_due()
    call.batch = run.guard("batches", _read_batch, run, window, draws, call, named_tensors([*args, kwargs]))
    window.open(call)
    run.observers.tell("before_forward", window, call)
    return call


def _read_batch(
    run: Training, window: Window, draws: Draws, call: Call, tensors: dict[str, Any]
) -> Batch | None:
    # Hidden states on their way from one module to the next are not a batch.
    if token_ids(tensors) is None and any(tensor.grad_fn is not None for tensor in tensors.values()):
        return None
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.ndim and tensor.numel()}
    if not tensors:
        return None
    model = unwrap(call.module())[0]
    draw = call.draw = run.guard("rows", draws.claim, tensors, run.settings.get("objective") == "dpo")
    batch = Batch(tensors, tensors.get("labels", draw and draw.labels), is_encoder_decoder(model))
    token_loss.mark_supervised(batch, _is_causal(model))
    documents = batch.documents()
    spans = run.guard("rows", run.rows.spans, documents, draw)
    batch.place(spans or unknown_rows(documents, "the recorder could not follow the rows"))
    run.journal.about_to_feed(run.next_step, batch.shape, batch.samples(window.backward_passes))
    return batch


def _is_causal(model: Any) -> bool:
    if model not in _causal:
        _causal[model] = is_causal(model)
    return _causal[model]


def close_call(run: Training, window: Window, call: Call, output: Any) -> None:
    outputs = named_tensors(output)
    call.trained = any(tensor.grad_fn is not None for tensor in outputs.values())
    if not call.trained:
        return
    mark_outputs(outputs, call.key)
    if window.probe:
        run.guard("gradient-probe", window.probe.watch_outputs, call, outputs)
    if call.batch is not None:
        call.measured = bool(run.guard("sample-loss", _losses_from_outputs, run, call, outputs))
    run.observers.tell("after_forward", window, call, outputs)


@torch.no_grad()
def _losses_from_outputs(run: Training, call: Call, outputs: dict[str, Any]) -> bool:
    """Now, while the outputs exist: holding on to logits would raise the run's peak memory."""
    assert call.batch is not None
    if token_loss.from_log_probs(call.batch, outputs):
        return True
    if "loss" in outputs and token_loss.from_graph(call.batch, outputs["loss"]):
        return True
    causal = _is_causal(unwrap(call.module())[0])
    return not run.loss_is_readable and token_loss.from_logits(call.batch, outputs.get("logits"), causal)


def calls_behind(window: Window, loss: Any) -> list[Call]:
    """The forward calls that this backward pass belongs to."""
    trained = [call for call in window.open_calls if call.trained]
    if not trained or not isinstance(loss, torch.Tensor):
        return trained
    inputs = loss_inputs(loss)
    reached = [call for call in trained if any(key is call.key for key, _ in inputs.outputs)]
    if len({call.module for call in trained}) > 1 and not any(call.batch for call in reached):
        return trained  # a chain of modules, of which the loss meets only the last
    for call in reached:
        names = [name for key, name in inputs.outputs if key is call.key]
        call.loss_output = names[0] if inputs.complete and len(names) == 1 else None
    return reached or trained[-1:]


@torch.no_grad()
def samples_of(run: Training, calls: list[Call], loss: Any, micro_batch: int) -> Samples | None:
    call = next((call for call in reversed(calls) if call.batch is not None), None)
    if call is None or call.batch is None:
        return None
    if isinstance(loss, torch.Tensor) and (call.loss_output != "loss" or not call.measured):
        run.loss_is_readable = bool(run.guard("sample-loss", token_loss.from_graph, call.batch, loss))
    return call.batch.samples(micro_batch)
