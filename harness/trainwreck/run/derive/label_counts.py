"""Counts in a step's inputs and targets. No count holds a token of the data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from trainwreck.run.measurements.data import Labels
from trainwreck.run.records.batch import Batch, Tokens
from trainwreck.run.tokens import TokenGrid, ahead

MAX_LENGTHS = 64
_COUNTS = [one.name for one in fields(Labels) if one.type is int and one.name not in ("step", "rank")]
_TAIL = 2  # a chat template may put a line break after its terminator


class Taught(TokenGrid):
    """A recorded micro-batch whose targets are known."""

    def __init__(self, batch: Batch, tokens: Tokens) -> None:
        assert tokens.targets is not None
        ids, real = (tokens.decoder_ids or tokens.input_ids).read(), tokens.attention_mask.read() != 0
        causal, to_decoder = "causal" in batch.traits, tokens.decoder_ids is not None
        documents = [(sequence, start, end) for sequence, start, end in tokens.documents]
        super().__init__(tokens.special, causal, to_decoder, ids, tokens.targets.read(), real, documents)
        self.batch, self.tokens = batch, tokens


def labels_of(taught: list[Taught]) -> Labels:
    rows = [row for fed in taught for row in _row_counts(fed)]
    sums = Counter[str](taught_rows=len(rows))
    for counts in (*map(_input_counts, taught), *map(_target_counts, taught), *rows):
        sums.update(counts)
    first = taught[0]
    return Labels(
        causal=first.causal,
        library_model="follows_conventions" in first.batch.traits,
        to_decoder=first.to_decoder,
        has_stop=bool(first.special.stops),
        adds_bos=first.special.adds_bos,
        generative=any(fed.generative for fed in taught),
        lengths=[row["length"] for row in rows[:MAX_LENGTHS]],
        **{name: int(sums[name]) for name in _COUNTS},
    )


def _target_counts(fed: Taught) -> dict[str, Any]:
    # In a model that predicts the next token, the last of some left padding rightly predicts the text's first.
    padded = fed.padding
    if fed.generative:
        padded = ahead(padded, 1, False) & (padded | (fed.targets != fed.special.eos))
        padded |= fed.padding & (fed.targets == fed.ids)
    masked = fed.counted & (fed.ids == fed.special.mask)
    return fed.offsets | {
        "masked_inputs": masked.sum(),
        "mask_targets": (fed.targets[masked] == fed.special.mask).sum(),
        "targets": fed.counted.sum(),
        "padding_targets": (fed.counted & padded).sum(),
    }


def _row_counts(fed: Taught) -> Iterator[dict[str, Any]]:
    """Of each row that has a target."""
    special = fed.special
    terminators = set(special.reserved) - {special.pad, special.bos, special.unknown}
    stops = set(special.stops)
    for sequence, start, end in fed.rows:
        ids, targets = fed.ids[sequence, start:end], fed.targets[sequence, start:end]
        counted = fed.counted[sequence, start:end]
        if wanted := targets[counted].tolist():
            masked = ids[1:][~counted[:-1]].tolist()
            yield {
                "length": end - start,
                "stop_targets": bool(stops.intersection(wanted) or terminators.intersection(wanted[-_TAIL:])),
                "masked_eos": not stops.isdisjoint(masked),
                "ends_in_masked_eos": len(ids) > 1 and not counted[-2] and masked[-1] in stops,
                "prompted": fed.to_decoder or not counted[:2].any(),
                "unknown_targets": special.unknown in wanted,
                "doubled_start": fed.to_decoder and wanted[0] == special.decoder_start,
                "one_target": len(wanted) == 1,
            }


def _input_counts(fed: Taught) -> dict[str, Any]:
    special, ids = fed.special, fed.tokens.input_ids.read()
    if not ids.size:
        return {}
    starts = [ids[sequence, start:end][:3].tolist() for sequence, start, end in fed.documents]
    doubled = [start for start in starts if start[:2] == [special.bos] * 2]
    pads = (ids == special.pad) & fed.real
    leading = np.logical_and.accumulate(pads, axis=1).sum(axis=1)
    trailing = np.logical_and.accumulate(pads[:, ::-1], axis=1).sum(axis=1)
    runs = np.concatenate([leading, trailing]) if "reads_both_ways" in fed.batch.traits else leading
    return {
        "rows": len(starts),
        "tokens": fed.real.sum(),
        "with_bos": sum(start[:1] == [special.bos] for start in starts),
        # With one token for both, a run of BOS is padding unless the mask or the next token says otherwise.
        "double_bos": sum(start[2:] != start[:1] or special.pad != special.bos for start in doubled),
        "unknown_tokens": ((ids == special.unknown) & fed.real).sum(),
        "unmasked_padding": 0 if fed.tokens.has_own_mask else runs[runs > 2].sum(),
    }
