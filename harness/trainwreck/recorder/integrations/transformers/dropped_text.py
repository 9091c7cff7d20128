"""Counts the text that a tokenizer's truncation, or its chat template, leaves out."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from trainwreck.recorder.integrations import stages
from trainwreck.recorder.integrations.inventory import SLOW_ROW
from trainwreck.recorder.process.patching import Arguments, Listening, wrap
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.batch.special_tokens import decoded
from trainwreck.run.records.data import TARGETS, Data

# All are read up to so many, for each line of the user's code, in each process.
FIRST_ROWS, FIRST_PAIRS, FIRST_CHATS = 2048, 64, 512
_PROMPT_ROLES = {"user", "human", "system", "developer", "tool", "function", "ipython", "observation"}
_WORD = re.compile(r"\w+")


def tokenized(recorder: Recorder, call: Arguments) -> Listening:
    truncates = call.kwargs.get("truncation") and not call.kwargs.get("return_overflowing_tokens")
    has_inputs = len(call.args) > 1 or call.kwargs.get("text") is not None
    if not truncates or not stages.are_counted(recorder):
        return
    tokenizer, targets = call.args[0], call.kwargs.get("text_target")
    if not getattr(tokenizer, "is_fast", False):  # only a fast one keeps what it cuts off
        _hear_each_row_of(type(tokenizer))
        return
    rows = getattr((yield), "encodings", None) or []
    if targets is not None and has_inputs:
        # A call keeps only the encodings of its inputs. The backend is still set up as it was for the targets.
        texts = [one for one in (targets if isinstance(targets, list) else [targets]) if isinstance(one, str)]
        _count(recorder, TARGETS, texts, lambda text: _kept_and_cut(tokenizer.backend_tokenizer.encode(text)))
    first_rows = FIRST_PAIRS if rows and rows[0].n_sequences > 1 else FIRST_ROWS
    _count(recorder, "tokenizer" if has_inputs else TARGETS, rows, _kept_and_cut, first_rows)


def _count(
    recorder: Recorder,
    name: str,
    rows: list[Any],
    read: Callable[[Any], tuple[int, int]],
    first_rows: int = FIRST_ROWS,
) -> None:
    """`read` gives the tokens or words of a row, and those that it lost."""
    if chosen := stages.sample(recorder, name, len(rows), first_rows):
        stages.add(recorder, counted(name, [read(rows[place]) for place in chosen], list(chosen.values())))


def counted(name: str, rows: list[tuple[int, int]], weights: list[int] | None = None) -> Data:
    weights = weights or [1] * len(rows)
    columns = zip(*((had, lost, bool(lost)) for had, lost in rows), strict=True)
    names = ("words", "words_lost") if name == "chat-template" else ("tokens_kept", "tokens_cut")
    sums = (sum(map(operator.mul, column, weights)) for column in columns)
    return stages.stage_here(
        name, sum(weights), **dict(zip((*names, "rows_cut"), sums, strict=True)), rows_read=len(rows)
    )


def _kept_and_cut(row: Any) -> tuple[int, int]:
    return _own_tokens(row), _cut_from_a_pair(row) if row.n_sequences > 1 else sum(
        map(_own_tokens, row.overflowing)
    )


def _own_tokens(encoding: Any) -> int:
    return encoding.special_tokens_mask.count(0)


def _cut_from_a_pair(row: Any) -> int:
    """The pieces of its two texts come in every combination, so each token is known by its place."""
    cut: set[Any] = set()
    for piece in row.overflowing:
        cut |= _placed_tokens(piece)
    return len(cut - _placed_tokens(row))


def _placed_tokens(encoding: Any) -> set[Any]:
    tokens = zip(encoding.sequence_ids, encoding.word_ids, encoding.offsets, encoding.ids, strict=True)
    return {token for token, special in zip(tokens, encoding.special_tokens_mask, strict=True) if not special}


def _hear_each_row_of(kind: type) -> None:
    """The library's own class is patched: `datasets` hashes a script's by its methods."""
    if owners := [base for base in kind.__mro__ if "prepare_for_model" in vars(base)]:
        _patch_once(owners[-1])


@functools.cache
def _patch_once(owner: type) -> None:
    wrap(owner, "prepare_for_model", prepared, SLOW_ROW)


def prepared(recorder: Recorder, call: Arguments) -> None:
    """A slow tokenizer is about to truncate one row."""
    tokenizer, limit, pair = call.args[0], call["max_length"], call["pair_ids"]
    truncates = limit and call["truncation"] not in (None, False, "do_not_truncate")
    if not truncates or call.kwargs.get("return_overflowing_tokens"):
        return
    if stages.are_counted(recorder):
        special = tokenizer.num_special_tokens_to_add(pair is not None) if call["add_special_tokens"] else 0
        given = len(call["ids"]) + len(pair or ())
        kept = min(given, max(limit - special, 0))
        _count(recorder, "tokenizer", [(kept, given - kept)], lambda row: row)


def rendered(recorder: Recorder, call: Arguments) -> Listening:
    given, chats = call.named(), call["conversation"]
    if given.get("truncation") or given.get("add_generation_prompt") or not isinstance(chats, list):
        return
    is_batched = chats and isinstance(chats[0], list)
    answers = list(map(last_answer, chats if is_batched else [chats]))
    if not any(answers) or not stages.are_counted(recorder):
        return
    result = yield
    made = result["input_ids"] if isinstance(result, Mapping) else result
    made = made.tolist() if hasattr(made, "tolist") else made
    texts = made if made and not isinstance(made, str) and not isinstance(made[0], int) else [made]
    rows = [(answer, text) for answer, text in zip(answers, texts, strict=False) if answer]
    _count(recorder, "chat-template", rows, lambda row: _words_and_lost(call.args[0], *row), FIRST_CHATS)


def _words_and_lost(tokenizer: Any, answer: str, text: str | list[int]) -> tuple[int, int]:
    if not isinstance(text, str):  # through the tokenizer and back, so that both lose the same
        answer = decoded(tokenizer, tokenizer.convert_tokens_to_ids(tokenizer.tokenize(answer)))
        text = decoded(tokenizer, text)
    own = Counter(words_of(answer))
    return own.total(), (own - Counter(words_of(text))).total()


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def last_answer(chat: Any) -> str:
    """Templates drop the reasoning of earlier turns by design."""
    last = chat[-1] if isinstance(chat, list) and chat else None
    is_answer = isinstance(last, Mapping) and str(last.get("role", "user")).lower() not in _PROMPT_ROLES
    content = last.get("content") if last and is_answer else None
    return content if isinstance(content, str) else ""
