"""The parts of a `Batch` that hold what the model was given: its tokens, and a summary of its other inputs."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.recorder.batches.tensors import Fed
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.records.batch.common_tokens import CommonTokens
from trainwreck.recorder.records.state.tensors import FLOATS
from trainwreck.recorder.tensors.transfer import Fetched, fetch, fetch_some, values_at
from trainwreck.run.records.batch import Input, Integers, SpecialTokens, Tokens
from trainwreck.run.tokens import Grid, ahead

SAMPLED_VALUES = 4096
MAX_ROWS, VALUES_OF_A_ROW = 1024, 64
_COMMON, _OF_INPUTS, _OF_OTHERS = 2**28, 2**29, 2**30  # where each kind of made-up id begins
_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool)


def digest_of(fed: Fed, with_labels: bool = False) -> int | None:
    parts = [part for part in (fed.ids, fed.floats, fed.labels if with_labels else None) if part]
    return zlib.crc32(b"".join(part.value.tobytes() for part in parts)) if parts else None


def tokens_of(
    batch: HostBatch,
    special: SpecialTokens,
    keep_text: bool,
    most: int,
    common: CommonTokens | None = None,
    **others: Grid | None,
) -> Tokens:
    """The first sequences that fit into `most` tokens, or the first alone. `others` are further fields of `Tokens`."""
    width = max(grid.shape[-1] for grid in (batch.ids, *others.values()) if grid is not None)
    rows = max(most // max(width, 1), 1)
    given = {"input_ids": batch.ids, "labels": batch.labels, **others}
    grids = {name: grid[:rows] for name, grid in given.items() if grid is not None and grid.ndim == 2}
    start, end = common.start_and_end() if common else ([], [])
    present = {*start, *end, *np.unique(np.concatenate(list(grids.values()), axis=None)).tolist()}
    special = replace(
        special,
        reserved=[token for token in special.reserved if token in present],
        terminators=[token for token in special.terminators if token.id in present],
    )
    if not keep_text:
        roles = (special.bos, special.eos, special.pad, special.unknown, special.mask, special.decoder_start)
        kept = (*special.reserved, *special.stops, *special.generation_stops, *roles)
        stable = {token: _COMMON + at for at, token in enumerate([*start, *end])}
        stable |= {token: token for token in kept if token is not None}
        grids = _made_up(grids, stable, special.entity_beginnings)
        start, end = [stable[one] for one in start], [stable[one] for one in end]
    fields: dict[str, Any] = {name: Integers.of(grid) for name, grid in grids.items()}
    return Tokens(
        made_up=not keep_text,
        special=special,
        attention_mask=Integers.of(batch.real[:rows]),
        has_own_mask=batch.has_own_mask,
        documents=[list(bounds) for bounds in batch.bounds() if bounds[0] < rows],
        labels_are_apart=batch.has_target,
        common_start=start or None,
        common_end=end or None,
        prompted=bool(common and common.prompted),
        **fields,
    )


def _made_up(grids: Mapping[str, Grid], stable: dict[int, int], tags: list[int]) -> dict[str, Grid]:
    """Every check of labels needs only the special tokens, and whether a token equals one up to two places away."""

    def with_stable(grid: Grid, hidden: Grid, table: Mapping[int, int]) -> Grid:
        for token in set(np.unique(grid).tolist()) & table.keys():
            hidden = np.where(grid == token, table[token], hidden)
        return np.where(grid < 0, grid, hidden)

    found = {}
    for name in [name for name in ("input_ids", "decoder_ids") if name in grids]:
        ids, places = grids[name], np.indices(grids[name].shape)[1]
        first = places.copy()
        for back in (2, 1):
            first[:, back:] = np.where(ids[:, back:] == ids[:, :-back], places[:, :-back], first[:, back:])
        for _ in range(ids.shape[1].bit_length()):
            first = np.take_along_axis(first, first, 1)
        found[name] = with_stable(ids, _OF_INPUTS + first, stable)
    scored = "decoder_ids" if "decoder_ids" in grids else "input_ids"
    for name in grids.keys() - found.keys():
        grid, hidden = grids[name], _OF_OTHERS + np.indices(grids[name].shape)[1]
        for offset in (2, 1, 0) if grid.shape == grids[scored].shape else ():
            hidden = np.where(grid == ahead(grids[scored], offset), ahead(found[scored], offset), hidden)
        found[name] = with_stable(grid, hidden, stable | {tag: tag for tag in tags})
    return found


def tensors_given_to(call: ForwardCall) -> dict[str, torch.Tensor]:
    """None are known of a call that cannot be run again."""
    return call.inputs.named_tensors() if call.inputs else {}


def has_rows(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.ndim > 0 and tensor.numel() > 0


@torch.no_grad()
def inputs_of(tensors: Mapping[str, torch.Tensor], compare_rows: bool) -> Callable[[], list[Input]]:
    """What it returns holds no tensor, and waits for the device."""
    shapes, floats, alike = {}, {}, {}
    for name, one in tensors.items():
        if "label" in name or one.is_nested:
            continue
        shapes[name] = list(one.shape)
        if type(one) is torch.Tensor and one.dtype in _DTYPES and has_rows(one):
            if one.is_floating_point() and one.ndim > 1 and "mask" not in name:
                floats[name] = one
            if compare_rows and len(one) > 1:
                alike[name] = fetch((one.amax(0) == one.amin(0)).all(), is_ours=True)
    largest = max(floats, key=lambda name: floats[name].numel(), default=None)
    sample = fetch_some(floats[largest], SAMPLED_VALUES) if largest else None

    def read(name: str) -> Input:
        rows_alike = bool(alike[name].value) if name in alike else None
        found = Input(name=name, shape=shapes[name], rows_alike=rows_alike)
        if name == largest and sample and np.isfinite(values := sample.value.astype(np.float64)).all():
            return replace(found, values=values.size, mean=float(values.mean()), std=float(values.std()))
        return found

    return lambda: list(map(read, shapes))


def some_of_each_row(tensor: torch.Tensor) -> Fetched:
    """The same few values of each of its first rows."""
    positions = _positions(min(len(tensor), MAX_ROWS), tensor.numel() // len(tensor), tensor.device)
    return fetch(values_at(tensor.detach(), positions), is_ours=True)


@functools.lru_cache(maxsize=16)
def _positions(rows: int, width: int, device: torch.device) -> torch.Tensor:
    columns = np.random.default_rng(0).choice(width, min(width, VALUES_OF_A_ROW), replace=False)
    with torch.inference_mode(False):
        within = torch.from_numpy(columns).to(device, non_blocking=device.type == "cuda")
        return torch.arange(rows, device=device)[:, None] * width + within
