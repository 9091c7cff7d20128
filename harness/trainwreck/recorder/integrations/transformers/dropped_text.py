"""Counts the text that a tokenizer's truncation, or its chat template, leaves out."""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from trainwreck.recorder.integrations import stages
from trainwreck.recorder.integrations.inventory import SLOW_ROW
from trainwreck.recorder.process.patching import Arguments, Listening, wrap
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.batch.special_tokens import decoded
from trainwreck.run.records.data import TARGETS, Data

MOST_ROWS, MOST_PAIRS, MOST_CHATS = 2048, 64, 256  # for each line of the user's code, in each process
_WORD = re.compile(r"\w+")


def tokenized(recorder: Recorder, call: Arguments) -> Listening:
    truncates = call.kwargs.get("truncation") and not call.kwargs.get("return_overflowing_tokens")
    has_inputs = len(call.args) > 1 or call.kwargs.get("text") is not None
    if not truncates or not stages.has_room(recorder, "tokenizer" if has_inputs else TARGETS, MOST_ROWS):
        return
    if not getattr(call.args[0], "is_fast", False):  # only a fast one keeps what it cuts off
        _hear_each_row_of(type(call.args[0]))
        return
    rows, targets = getattr((yield), "encodings", None) or [], call.kwargs.get("text_target")
    if targets is not None:
        _count_targets(recorder, _encoded_again(call.args[0], targets) if has_inputs else rows)
        rows = rows if has_inputs else []
    if rows and rows[0].n_sequences == 1:
        rows = rows[:MOST_ROWS]
        cut = [sum(map(_own_tokens, row.overflowing)) for row in rows]
    elif rows and stages.has_room(recorder, "tokenizer", MOST_PAIRS):
        rows = rows[:MOST_PAIRS]
        cut = list(map(_cut_from_a_pair, rows))
    else:
        return
    stages.add(recorder, truncation(sum(map(_own_tokens, rows)), cut))


def _encoded_again(tokenizer: Any, targets: object) -> list[Any]:
    """A call keeps only the encodings of its inputs. The backend is still set up as it was for the targets."""
    texts = [targets] if isinstance(targets, str) else targets if isinstance(targets, list) else []
    return [tokenizer.backend_tokenizer.encode(text) for text in texts[:MOST_ROWS] if isinstance(text, str)]


def _count_targets(recorder: Recorder, rows: list[Any]) -> None:
    if rows and stages.has_room(recorder, TARGETS, MOST_ROWS):
        cut = [sum(map(_own_tokens, row.overflowing)) for row in rows[:MOST_ROWS]]
        stages.add(recorder, truncation(sum(map(_own_tokens, rows[:MOST_ROWS])), cut, TARGETS))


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
    if stages.has_room(recorder, "tokenizer", MOST_ROWS):
        special = tokenizer.num_special_tokens_to_add(pair is not None) if call["add_special_tokens"] else 0
        given = len(call["ids"]) + len(pair or ())
        kept = min(given, max(limit - special, 0))
        stages.add(recorder, truncation(kept, [given - kept]))


def truncation(kept: int, cut: list[int], name: str = "tokenizer") -> Data:
    counts = {"tokens_kept": kept, "tokens_cut": sum(cut), "rows_cut": sum(map(bool, cut))}
    return stages.stage_here(name, len(cut), **counts)


def rendered(recorder: Recorder, call: Arguments) -> Listening:
    given, chats = call.named(), call["conversation"]
    if given.get("truncation") or given.get("add_generation_prompt") or not isinstance(chats, list):
        return
    is_batched = chats and isinstance(chats[0], list)
    answers = list(map(last_answer, chats[:MOST_CHATS] if is_batched else [chats]))
    if not any(answers) or not stages.has_room(recorder, "chat-template", MOST_CHATS):
        return
    result = yield
    made = result["input_ids"] if isinstance(result, Mapping) else result
    made = made.tolist() if hasattr(made, "tolist") else made
    texts = made if made and not isinstance(made, str) and not isinstance(made[0], int) else [made]
    tokenizer, words, lost = call.args[0], [], []
    for answer, text in zip(answers, texts, strict=False):
        if answer and not isinstance(text, str):  # through the tokenizer and back, so that both lose the same
            answer = decoded(tokenizer, tokenizer.convert_tokens_to_ids(tokenizer.tokenize(answer)))
            text = decoded(tokenizer, text)
        if own := Counter(words_of(answer)):
            words.append(own.total())
            lost.append((own - Counter(words_of(text))).total())
    stages.add(recorder, templating(sum(words), lost))


def templating(words: int, lost: list[int]) -> Data:
    counts = {"words": words, "words_lost": sum(lost), "rows_cut": sum(map(bool, lost))}
    return stages.stage_here("chat-template", len(lost), **counts)


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def last_answer(chat: Any) -> str:
    """Templates drop the reasoning of earlier turns by design."""
    last = chat[-1] if isinstance(chat, list) and chat else None
    content = last.get("content") if isinstance(last, Mapping) and last.get("role") == "assistant" else None
    return content if isinstance(content, str) else ""
