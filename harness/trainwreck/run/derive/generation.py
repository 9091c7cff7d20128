"""How the prompts of a call of `generate` were laid out, and how its replies ended."""

import numpy as np

from trainwreck.run.measurements.generation import Generation
from trainwreck.run.records.batch import Batch, SpecialToken, SpecialTokens, Tokens
from trainwreck.run.tokens import IGNORED, Grid

DEFAULT_MAX_LENGTH = 20
OVERRUN_TOKENS = 2  # a template may put a newline between its terminator and a stop id


def gist_of(found: Generation) -> tuple[object, ...]:
    """A script may generate thousands of times, so only a call that differs in kind from the others counts."""
    most = [2 * (count or 0) >= found.replies for count in (found.cut, found.overran)]
    most += [2 * (count or 0) >= found.prompts for count in (found.hold_answer, found.longer_references)]
    return *most, bool(found.right_padded), found.default_limit, *found.stop_ids


def replies_of(tokens: Tokens, replies: Grid) -> list[list[int]]:
    """The first reply to each prompt. Where the padding is the stop token, the first of it is the model's own."""
    pad = tokens.special.pad
    own = pad in tokens.special.generation_stops
    first = replies[:: max(len(replies) // max(len(tokens.documents), 1), 1)]
    return [reply[: np.flatnonzero(reply != pad).max(initial=-1) + 1 + own].tolist() for reply in first]


def generation_of(batch: Batch, tokens: Tokens, replies: Grid) -> Generation:
    given, special, prompts = batch.details, tokens.special, tokens.input_ids.read()
    labels, to_decoder = tokens.labels.read() if tokens.labels else None, "encoder_decoder" in batch.traits
    references = None if labels is None else ((labels != IGNORED) & (labels != special.pad)).sum(1)
    # Some models are made to write their stop id at the limit.
    free = replies[:, :-1] if given.get("forces_eos") else replies
    stopped = np.isin(free[:, 1:] if to_decoder else free, special.generation_stops).any(1)
    longest, most, length = replies.shape[1], given.get("max_new_tokens"), given.get("max_length")
    at_limit = longest >= most if most else (given["length"] or 0) >= (length or DEFAULT_MAX_LENGTH)
    has_own_length = given.get("gave_max_length") or length not in (None, DEFAULT_MAX_LENGTH)
    overran, terminator = _overruns(special, replies)
    return Generation(
        prompts=len(prompts),
        right_padded=None if to_decoder else _right_padded(prompts, tokens, bool(given.get("has_mask"))),
        hold_answer=None if to_decoder else _hold_answer(prompts, labels),
        replies=len(replies),
        new_tokens=longest,
        cut=int((~stopped).sum()) if at_limit else 0,
        default_limit=most is None and not has_own_length,
        longer_references=None if references is None else int((references > longest).sum()),
        stop_ids=special.generation_stops,
        own_stopping=bool(given.get("own_stopping")),
        overran=overran,
        terminator=terminator,
    )


def _right_padded(prompts: Grid, tokens: Tokens, has_mask: bool) -> int:
    if has_mask and prompts.size:
        real = tokens.attention_mask.read() != 0
        return int((~real[:, -1] & real.any(1)).sum())
    # With no mask, one token proves nothing: a dialogue model's prompts end in its end-of-sequence token.
    return int((prompts[:, -2:] == tokens.special.pad).all(1).sum()) if prompts.shape[1] > 2 else 0


def _hold_answer(prompts: Grid, labels: Grid | None) -> int:
    if labels is None or labels.shape != prompts.shape:
        return 0
    counted = labels != IGNORED
    return int((((labels == prompts) | ~counted).all(1) & counted.any(1)).sum())


def _overruns(special: SpecialTokens, replies: Grid) -> tuple[int | None, SpecialToken | None]:
    stops = special.generation_stops
    if not special.has_tokenizer or min(stops, default=-1) < 0:  # a benchmark turns stopping off on purpose
        return None, None
    words = ~np.isin(replies, stops) & (replies != special.pad)
    goes_on = words & (words[:, ::-1].cumsum(1)[:, ::-1] - words >= OVERRUN_TOKENS)
    for ending in (special.end_of_turn, special.eos):
        terminator = next((token for token in special.terminators if token.id == ending), None)
        if terminator and (overran := int(((replies == ending) & goes_on).any(1).sum())):
            return overran, terminator
    return 0, None
