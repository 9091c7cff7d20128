"""Cuts a call's inputs down to some of their rows and positions, so that a probe needs less memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trainwreck.recorder.batches.tensors import named_tensors, token_ids
from trainwreck.recorder.calls import Inputs, default_generators

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")  # flash attention's, of the documents in a packed sequence
_PACKING = (*_BOUNDS, "max_length_q", "max_length_k")


def ids_of(inputs: Inputs) -> Any:
    return token_ids(named_tensors([*inputs.args, inputs.kwargs]))


def row_count(inputs: Inputs) -> int | None:
    """None where some input does not have a row for each sample, as the patches of several images do not."""
    tensors = [
        tensor for tensor in _tensors(replace(inputs, kwargs=_without(inputs, _BOUNDS))) if tensor.ndim
    ]
    ids = ids_of(inputs)
    if ids is not None:
        tensors = [tensor for tensor in tensors if not _is_shared(tensor, ids)] or [ids]
    counts = {len(tensor) for tensor in tensors}
    return counts.pop() if len(counts) == 1 else None


def rows(inputs: Inputs, chosen: Sequence[int]) -> Inputs:
    """Only where `row_count` is known. A row may be chosen twice."""
    ids = ids_of(inputs)
    inputs = replace(inputs, kwargs=_without(inputs, _PACKING)) if len(chosen) > 1 else inputs
    bounds = [inputs.kwargs.get(name) for name in _BOUNDS]

    def take(tensor: Any) -> Any:
        whole = not tensor.ndim or any(tensor is one for one in bounds)
        if whole or (ids is not None and _is_shared(tensor, ids)):
            return tensor
        if list(chosen) == list(range(chosen[0], chosen[-1] + 1)):
            return tensor[chosen[0] : chosen[-1] + 1]
        return tensor[list(chosen)]

    return _mapped(inputs, take)


def can_shorten(inputs: Inputs) -> bool:
    """Text alone can be: the tokens that stand for an image must all be there."""
    ids = ids_of(inputs)
    return ids is not None and not any(
        tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[-1] != ids.shape[1]
        for tensor in _tensors(inputs)
    )


def prefix(inputs: Inputs, length: int) -> Inputs:
    """The first tokens of each sequence. A piece from the middle would have positions that no model expects."""
    width = ids_of(inputs).shape[1]
    bounds = {name: inputs.kwargs[name] for name in _BOUNDS if inputs.kwargs.get(name) is not None}

    def shorten(tensor: Any) -> Any:
        if tensor.ndim == 4 and tensor.shape[-2:] == (width, width):
            return tensor[..., :length, :length]
        return tensor[..., :length].contiguous() if tensor.ndim and tensor.shape[-1] == width else tensor

    short = _mapped(inputs, shorten)
    cut = {name: ends.clamp(max=length).unique_consecutive() for name, ends in bounds.items()}
    return replace(short, kwargs=short.kwargs | cut)


def device_shares(module: Any, inputs: Inputs) -> list[Inputs]:
    """The call as one device can run it: DataParallel's shares in turn, each with its device's dropout."""
    if not isinstance(module, torch.nn.DataParallel) or len(module.device_ids) < 2:
        return [inputs]
    home = module.device_ids[0]
    shares = zip(*module.scatter(inputs.args, inputs.kwargs, [home] * len(module.device_ids)), strict=True)
    found = []
    for (args, kwargs), device in zip(shares, module.device_ids, strict=False):
        states = list(inputs.random_states)
        states[1 + home] = states[1 + device]
        found.append(replace(inputs, args=args, kwargs=kwargs, random_states=states))
    return found


def reseeded(inputs: Inputs) -> Inputs:
    """The same call with other dropout masks."""
    states = [torch.Generator(one.device).manual_seed(0x5EED).get_state() for one in default_generators()]
    return replace(inputs, random_states=states)


def _is_shared(tensor: Any, ids: Any) -> bool:
    """Positions that every row has in common."""
    return len(ids) > 1 and tuple(tensor.shape) == (1, ids.shape[1])


def _without(inputs: Inputs, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in inputs.kwargs.items() if name not in names}


def _tensors(inputs: Inputs) -> list[Any]:
    return [leaf for leaf in tree_leaves((inputs.args, inputs.kwargs)) if isinstance(leaf, torch.Tensor)]


def _mapped(inputs: Inputs, change: Any) -> Inputs:
    args, kwargs = tree_map_only(torch.Tensor, change, (inputs.args, inputs.kwargs))
    return replace(inputs, args=args, kwargs=kwargs)
