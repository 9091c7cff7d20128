"""Changes a call's inputs, and cuts them down to some of their rows and positions so that a probe needs less memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import MappingKey, tree_leaves, tree_map_only, tree_map_with_path

from trainwreck.recorder.batches.tensors import token_ids
from trainwreck.recorder.loop.forward_call import Inputs
from trainwreck.recorder.tensors.transfer import to_host
from trainwreck.run.tokens import Grid

# A varlen kernel trusts these, and reads and writes past the end of tensors that are shorter than they say.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")  # flash attention's, of the documents in a packed sequence
_LENGTHS = "packed_seq_lengths"  # Unsloth's, of the same
_LONGEST = ("max_length_q", "max_length_k")
_DOCUMENTS = (*_BOUNDS, _LENGTHS)
_NOT_BY_TOKEN = ("labels", "decoder_input_ids", "decoder_attention_mask")  # a class, or the decoder's text


def ids_of(inputs: Inputs) -> Any:
    return token_ids(inputs.named_tensors())


def mapped(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    args, kwargs = tree_map_only(torch.Tensor, change, (inputs.args, inputs.kwargs))
    return replace(inputs, args=args, kwargs=kwargs)


def without(inputs: Inputs, names: Collection[str]) -> Inputs:
    return replace(inputs, kwargs={name: one for name, one in inputs.kwargs.items() if name not in names})


def replaced(inputs: Inputs, old: torch.Tensor, values: Any) -> Inputs:
    """The labels are often the very tensor of the inputs, and must not change with them."""
    new = torch.as_tensor(values, dtype=old.dtype, device=old.device)

    def change(path: Any, value: Any) -> Any:
        return new if value is old and path[-1] != MappingKey("labels") else value

    args, kwargs = tree_map_with_path(change, (inputs.args, inputs.kwargs))
    return replace(inputs, args=args, kwargs=kwargs)


def other_tokens(ids: Grid, chosen: Grid) -> Grid:
    """Each of the chosen tokens becomes another of them."""
    tokens, which = np.unique(ids[chosen], return_inverse=True)
    others = ids.copy()
    others[chosen] = np.roll(tokens, 1)[which]
    return others


def row_count(inputs: Inputs) -> int | None:
    """None where some input does not have a row for each sample, as the patches of several images do not."""
    if not _can_be_cut(inputs):
        return None
    ids = ids_of(inputs)
    counts = {len(one) for one in _arrays(without(inputs, _DOCUMENTS)) if not _is_shared(one, ids)}
    return counts.pop() if len(counts) == 1 else None


def rows(inputs: Inputs, chosen: Sequence[int]) -> Inputs:
    """Only where `row_count` is known. A row may be chosen twice."""
    ids, is_a_slice = ids_of(inputs), list(chosen) == list(range(chosen[0], chosen[-1] + 1))
    index = slice(chosen[0], chosen[-1] + 1) if is_a_slice else list(chosen)
    inputs = without(inputs, (*_DOCUMENTS, *_LONGEST)) if len(chosen) > 1 else inputs
    piece = mapped(inputs, lambda one: one[index] if one.ndim and not _is_shared(one, ids) else one)
    return replace(piece, kwargs=piece.kwargs | _documents(inputs))


def can_shorten(inputs: Inputs, length: int | None = None) -> bool:
    """Only where we know what each input says of the tokens. Those that stand for an image must all be there.

    Given the `length` that one row is to have, so can a single number that does not point past it, such as its length.
    """
    ids = ids_of(inputs)
    if ids is None or not _can_be_cut(inputs):
        return False
    rest = _arrays(without(inputs, (*_DOCUMENTS, *_NOT_BY_TOKEN)))
    unknown = [tensor for tensor in rest if not _is_by_token(tensor, ids)]
    if not all(length and tensor.numel() == 1 and to_host(tensor).item() <= length for tensor in unknown):
        return False
    return all(isinstance(value, torch.Tensor) and value.ndim == 1 for value in _documents(inputs).values())


def prefix(inputs: Inputs, length: int) -> Inputs:
    """The first tokens of each sequence. A piece from the middle would have positions that no model expects."""
    ids = ids_of(inputs)

    def shorten(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_by_token(tensor, ids):
            return tensor
        return tensor[..., :length, :length] if tensor.ndim == 4 else tensor[..., :length].contiguous()

    short = mapped(inputs, shorten)
    for name, value in _documents(inputs).items():
        ends = torch.cat([value.new_zeros(1), value.cumsum(0).to(value.dtype)]) if name == _LENGTHS else value
        ends = ends.clamp(max=length).unique_consecutive()
        short.kwargs[name] = ends.diff() if name == _LENGTHS else ends
    for name in _LONGEST:
        if type(short.kwargs.get(name)) is int:
            short.kwargs[name] = min(short.kwargs[name], length)
    return short


def device_shares(module: torch.nn.Module, inputs: Inputs) -> list[Inputs]:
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


def _can_be_cut(inputs: Inputs) -> bool:
    """A list of numbers may hold lengths or offsets, and the bounds of documents may span several rows."""
    ids, others = ids_of(inputs), without(inputs, _DOCUMENTS)
    nested = [value for value in (*others.args, *others.kwargs.values()) if type(value) is not int]
    has_numbers = int in map(type, tree_leaves(nested))
    return not has_numbers and not (_documents(inputs) and (ids is None or len(ids) > 1))


def _is_by_token(tensor: torch.Tensor, ids: torch.Tensor) -> bool:
    """A value for each token, the positions of multimodal RoPE, or a mask of each token against each other."""
    rows, width = ids.shape
    if tensor.ndim == 4:
        return len(tensor) in (1, rows) and tensor.shape[-2:] == (width, width)
    is_a_grid = tensor.ndim == 2 or (tensor.ndim == 3 and not tensor.is_floating_point())
    return is_a_grid and tensor.shape[-2] in (1, rows) and tensor.shape[-1] == width


def _is_shared(tensor: torch.Tensor, ids: torch.Tensor | None) -> bool:
    """Positions that every row has in common."""
    return ids is not None and len(ids) > 1 and tuple(tensor.shape) == (1, ids.shape[1])


def _documents(inputs: Inputs) -> dict[str, Any]:
    return {name: inputs.kwargs[name] for name in _DOCUMENTS if inputs.kwargs.get(name) is not None}


def _arrays(inputs: Inputs) -> list[torch.Tensor]:
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim]
