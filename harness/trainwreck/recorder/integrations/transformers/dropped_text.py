"""Counts the text that a tokenizer's truncation, or its chat template, leaves out."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from trainwreck.recorder.integrations import stages
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.run.records.data import Data

MOST_ROWS, MOST_CHATS = 2048, 256  # for each line of the user's code, in each process
_WORD = re.compile(r"\w+")


def tokenized(recorder: Recorder, call: Arguments) -> Listening:
    truncates = call.kwargs.get("truncation") and not call.kwargs.get("return_overflowing_tokens")
    if not truncates or not stages.has_room(recorder, "tokenizer", MOST_ROWS):
        return
    rows = getattr((yield), "encodings", None) or []  # only a fast tokenizer keeps what it cuts off
    # Of a pair of texts, the pieces come in every combination.
    if rows := [row for row in rows[:MOST_ROWS] if row.n_sequences == 1]:
        cut = [sum(map(_own_tokens, row.overflowing)) for row in rows]
        stages.add(recorder, truncation(sum(map(_own_tokens, rows)), cut))


def _own_tokens(encoding: Any) -> int:
    return encoding.special_tokens_mask.count(0)


def truncation(kept: int, cut: list[int]) -> Data:
    counts = {"tokens_kept": kept, "tokens_cut": sum(cut), "rows_cut": sum(map(bool, cut))}
    return stages.stage_here("tokenizer", len(cut), **counts)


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
            answer = tokenizer.decode(tokenizer.convert_tokens_to_ids(tokenizer.tokenize(answer)))
            text = tokenizer.decode(text)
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
