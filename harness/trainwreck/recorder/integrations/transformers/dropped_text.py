"""Counts the text that a tokenizer's truncation, or its chat template, leaves out."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainwreck.recorder.process import libraries, places
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.run.records.data import Data

MOST_ROWS, MOST_CHATS = 2048, 256  # for each line of the user's code
UNHEARD_CHATS = 64
_WORD = re.compile(r"\w+")


def tokenized(recorder: Recorder, call: Arguments) -> Listening:
    given = call.named()
    if not given.get("truncation") or given.get("return_overflowing_tokens"):
        return
    if (stage := _open_stage(recorder, "tokenizer", MOST_ROWS)) is None:
        return
    rows = (getattr((yield), "encodings", None) or [])[
        :MOST_ROWS
    ]  # only a fast tokenizer keeps what it cuts off
    # Each piece has the special tokens again. Of a pair of texts, the pieces come in every combination.
    cut = [
        sum(piece.special_tokens_mask.count(0) for piece in row.overflowing)
        for row in rows
        if row.n_sequences == 1
    ]
    if cut:
        kept = sum(row.special_tokens_mask.count(0) for row in rows)
        _add(recorder, stage, len(cut), tokens_kept=kept, tokens_cut=sum(cut), rows_cut=sum(map(bool, cut)))


def rendered(recorder: Recorder, call: Arguments) -> Listening:
    given, chats = call.named(), call["conversation"]
    if (
        given.get("truncation")
        or given.get("add_generation_prompt")
        or not isinstance(chats, list)
        or not chats
    ):
        return
    is_batched = isinstance(chats[0], list)
    answers = [_last_answer(chat) for chat in (chats[:MOST_CHATS] if is_batched else [chats])]
    if not any(answers) or (stage := _open_stage(recorder, "chat-template", MOST_CHATS)) is None:
        return
    result = yield
    made = result["input_ids"] if isinstance(result, Mapping) else result
    made = made.tolist() if hasattr(made, "tolist") else made
    texts = made if made and not isinstance(made, str) and not isinstance(made[0], int) else [made]
    tokenizer, words, lost = call.args[0], [], []
    for answer, text in zip(answers, texts, strict=False):
        if answer and not isinstance(text, str):  # through the tokenizer and back, so that both lose the same
            answer, text = (
                tokenizer.decode(tokenizer.convert_tokens_to_ids(tokenizer.tokenize(answer))),
                tokenizer.decode(text),
            )
        if own := Counter(_WORD.findall(answer)):
            words.append(own.total())
            lost.append((own - Counter(_WORD.findall(text))).total())
    _add(recorder, stage, len(words), words=sum(words), words_lost=sum(lost), rows_cut=sum(map(bool, lost)))


def render_unheard(recorder: Recorder, dataset: Any, tokenizer: Any, template: str | None) -> None:
    """A `map` that is read from the cache, or runs in other processes, calls no template here."""
    heard = sum(one.rows_in or 0 for one in recorder.runs.stages.values() if one.name == "chat-template")
    if not libraries.ask("gives_rows_as_stored", dataset) or heard >= min(UNHEARD_CHATS, len(dataset)):
        return
    if not hasattr(tokenizer, "tokenize") or not {"messages", "completion"} & set(dataset.column_names):
        return
    for row in libraries.ask("stored_rows", dataset, range(min(UNHEARD_CHATS, len(dataset)))):
        with contextlib.suppress(Exception):  # the row is no chat, or trl prepares it further
            turns = row.get("messages") or row["prompt"] + row["completion"]
            chat = [{name: one for name, one in turn.items() if one is not None} for turn in turns]
            options = row.get("chat_template_kwargs") or {}
            tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **options)


def _last_answer(chat: Any) -> str:
    """Templates drop the reasoning of earlier turns by design."""
    last = chat[-1] if isinstance(chat, list) and chat else None
    content = last.get("content") if isinstance(last, Mapping) and last.get("role") == "assistant" else None
    return content if isinstance(content, str) else ""


def _open_stage(recorder: Recorder, name: str, most_rows: int) -> Data | None:
    """The counts so far for the calling line. None once training has begun, or enough rows were seen."""
    if recorder.runs.last_trained() or not recorder.is_free():
        return None
    place = places.here(name, keep_text=False)
    file, line = (place.file, place.line) if place else (None, None)
    stage = recorder.runs.stages.get((name, file, line)) or Data(
        name=name, rows_in=0, rows_out=0, file=file, line=line
    )
    return stage if (stage.rows_in or 0) < most_rows else None


def _add(recorder: Recorder, stage: Data, rows: int, **counts: int) -> None:
    details = {name: stage.details.get(name, 0) + count for name, count in counts.items()}
    total = (stage.rows_in or 0) + rows
    recorder.runs.note_a_stage(
        replace(stage, rows_in=total, rows_out=total, details=details), (stage.name, stage.file, stage.line)
    )
