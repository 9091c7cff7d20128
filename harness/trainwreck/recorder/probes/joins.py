"""Finds where one row ends and another begins within a sequence."""

from itertools import pairwise
from typing import Any

import numpy as np

from trainwreck.recorder.records.batch.special_tokens import template_repeats_bos
from trainwreck.recorder.records.batch.targets import TokenTargets
from trainwreck.run.measurements.probes import ShownBy

Joins = list[tuple[int, int]]  # a sequence, and the position of the later row's first token


def find_joins(fed: TokenTargets, tokenizer: Any, trainer_packs: bool) -> tuple[ShownBy, Joins]:
    if restarts := [row[:2] for before, row in pairwise(fed.rows) if before[0] == row[0]]:
        return "positions", restarts
    draw, special = fed.call.draw, fed.special
    ends = (fed.ids[:, :-1] == special.eos) & ~fed.padding[:, 1:] & ~fed.padding[:, :-1]
    after_eos = [(sequence, position + 1) for sequence, position in np.argwhere(ends).tolist()]
    if trainer_packs:
        return "trainer", fed.batch.row_starts() or after_eos
    # EOS also ends each turn of a chat, so it takes more than that to show a join.
    if (draw and draw.indices and len(draw.indices) > len(fed.ids)) or _cut_from_a_stream(fed):
        return "tokens", after_eos
    if special.bos in (None, special.eos):
        return "tokens", []
    at_bos = [join for join in after_eos if fed.ids[join] == special.bos]
    return "tokens", [] if at_bos and template_repeats_bos(tokenizer) else at_bos


def _cut_from_a_stream(fed: TokenTargets) -> bool:
    """Every sequence is full, and some begin within an answer while others begin within a prompt."""
    in_answer = fed.counted[:, 0]
    return bool(not fed.padding.any() and in_answer.any() and not in_answer.all())


def has_masked_prompts(fed: TokenTargets, joins: Joins) -> bool:
    """Plain text is trained on throughout, but for its special tokens."""
    ordinary = ~np.isin(fed.ids[:, 1:], fed.special.reserved) & ~fed.padding[:, 1:]
    skipped, most = ordinary & ~fed.counted[:, :-1], len(joins) // len(fed.ids) + 1
    return any(skipped[sequence, position:].sum() > most for sequence, position in joins)
