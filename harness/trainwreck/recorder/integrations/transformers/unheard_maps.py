"""Tells what a `map` left out from the rows that it was given and gave, where its function was not heard.

That is one which is read from the cache, or whose workers are spawned. The function is never run again.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any, TypeAlias

from trainwreck.recorder.integrations.transformers import dropped_text
from trainwreck.recorder.integrations.transformers.dropped_text import last_answer, words_of
from trainwreck.recorder.integrations.transformers.tokenizers import known_tokenizers
from trainwreck.recorder.probes.stock import is_a_librarys
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.batch.special_tokens import decoded

Row: TypeAlias = dict[str, Any]
SHORTEST_TEXT = 5  # words. A column with fewer may be an id or a category, which no one means to keep
AT_THE_LIMIT = 0.8  # of the longest row's tokens, since rows differ in how many of theirs are special
MARKED_SHARE = 0.25  # of the rows. A marker such as "assistant" is now and then among the given words too
_WORD_OR_SIGN = re.compile(r"\w+|\S")
_UNEXPLAINED = {"share_explained": 0.0, "share_kept": 0.0}


class _MappedRow:
    def __init__(self, before: Row, after: Row) -> None:
        changed = {name: value for name, value in after.items() if value != before.get(name)}
        # A function that adds no column is taken to read only those that it rewrites.
        self.given = {name: before[name] for name in changed} if changed.keys() <= before.keys() else before
        texts = (" ".join(_leaves(value, str)) for value in self.given.values())
        self.sources = sorted(filter(None, texts), key=len)
        self.texts = [value for value in changed.values() if isinstance(value, str)]
        old = {0, 1, *_ids(before)}  # masks, and labels that are copied, come from no tokenizer
        columns = (_ids(value) for value in changed.values() if isinstance(value, list))
        self.tokens = [ids for ids in columns if not old.issuperset(ids)]


def read_back(recorder: Recorder, before: list[Row], after: list[Row], growth: float) -> dict[str, float]:
    """Notes the stages that the rows show, and gives the map's details. It made `growth` rows of each one.

    `share_explained` is of the rows: those that lost nothing, or what truncation or the template leaves out.
    `share_kept` is of their text: at least so much reached the tokens.
    `may_be_chats` is false where no chat template can have made them.
    """
    rows = [_MappedRow(*pair) for pair in zip(before, after, strict=False)]
    rows = [row for row in rows if row.sources and (row.texts or row.tokens)]
    if not rows:
        return {"share_explained": 1.0} if before and after else _UNEXPLAINED
    known = [recorder.runs.tokenizer] if recorder.runs.tokenizer else known_tokenizers(recorder.runs)
    tokenizer = _copy_of(known[-1]) if known else None
    tokenized = [row for row in rows if row.tokens]
    if tokenized and tokenizer is None:
        return _UNEXPLAINED
    fed = _decode(tokenized, tokenizer) if tokenized else {}
    explained = set()
    if growth == 1:  # or else a row is not made of the one that it is compared with
        explained = {*filter(_is_whole, rows), *_templated(recorder, rows, tokenizer)}
        explained.update(_truncated(recorder, fed, tokenizer) if fed else ())
    may_be_chats = _may_be_chats(rows, known, tokenizer)
    details = {"share_explained": len(explained) / len(rows), "may_be_chats": may_be_chats}
    if fed:
        given = sum(len(text) for row in fed for text in row.sources)
        details["share_kept"] = growth * sum(map(len, fed.values())) / given
    return details


def _copy_of(tokenizer: Any) -> Any:
    """Since a tokenizer's attributes are in the fingerprint of the next map. A wrong one explains nothing."""
    is_usual = is_a_librarys(type(tokenizer)) and "mistral_common" not in type(tokenizer).__module__
    return copy.copy(tokenizer) if is_usual else None  # that one does not list its special tokens


def _decode(rows: list[_MappedRow], tokenizer: Any) -> dict[_MappedRow, str]:
    """Adds to each row's texts what its tokens spell. Returns that of the first column, without special tokens."""
    size = len(tokenizer)
    for row in rows:
        row.tokens = [[one for one in ids if one < size] for ids in row.tokens]
        row.texts += [decoded(tokenizer, ids) for ids in row.tokens]
    return {row: decoded(tokenizer, row.tokens[0], skip_special=True) for row in rows}


def _may_be_chats(rows: list[_MappedRow], known: list[Any], tokenizer: Any) -> bool:
    """Whether the map was given chats, or put the same marker into its texts, as a template does between turns."""
    if any(last_answer(value) for row in rows for value in row.given.values()):
        return True
    if (tokenizer is None or len(known) > 1) and any(getattr(one, "chat_template", None) for one in known):
        return True  # its tokens may have been decoded with the wrong one
    if getattr(tokenizer, "chat_template", None) and _only_joins_the_turns(tokenizer):
        return True  # so there is no marker to look for
    special = tokenizer.special_tokens_map if tokenizer is not None else {}
    endings = [special[name] for name in ("pad_token", "eos_token", "sep_token") if special.get(name)]
    markers = Counter(marker for row in rows for marker in _markers(row, endings))
    return max(markers.values(), default=0) >= MARKED_SHARE * len(rows)


def _only_joins_the_turns(tokenizer: Any) -> bool:
    chat = [{"role": "user", "content": "Question?"}, {"role": "assistant", "content": "Reply."}]
    return re.search(r"Question\?\s*Reply", _rendered(tokenizer, chat, {})[0]) is not None


def _markers(row: _MappedRow, endings: list[str]) -> set[str]:
    """The words and signs that follow a given word and were not given. A task's prefix and padding are none."""
    given = set(_WORD_OR_SIGN.findall(" ".join(row.sources).casefold()))
    found: set[str] = set()
    for text in row.texts:
        for ending in endings:
            while text.endswith(ending):
                text = text.removesuffix(ending).rstrip()
        pieces = _WORD_OR_SIGN.findall(text.casefold())
        found.update(dropwhile(lambda piece: not (piece.isalnum() and piece in given), pieces))
    return found - given


def _is_whole(row: _MappedRow) -> bool:
    wanted = [text for text in row.sources[:-1] if len(words_of(text)) >= SHORTEST_TEXT] + row.sources[-1:]
    return not any(_lost(text, row.texts) for text in wanted)


def _templated(recorder: Recorder, rows: list[_MappedRow], tokenizer: Any) -> list[_MappedRow]:
    """The chats whose last answer is whole, or lacks the very words that the tokenizer's template leaves out."""
    chats = {row: chat for row in rows if (chat := next(filter(last_answer, row.given.values()), None))}
    explained = {}
    for row, chat in chats.items():
        lost = _lost(last_answer(chat), row.texts)
        if not lost or lost == _lost(last_answer(chat), _rendered(tokenizer, chat, row.given)):
            explained[row] = lost.total()
    if chats:
        words = [(len(words_of(last_answer(chat))), explained.get(row, 0)) for row, chat in chats.items()]
        recorder.runs.note_a_stage(dropped_text.counted("chat-template", words))
    return list(explained)


def _rendered(tokenizer: Any, chat: list[Row], given: Row) -> list[str]:
    """The answer alone where the template cannot be applied, as if it left nothing out."""
    try:
        turns = given["prompt"] + chat if chat[0]["role"] == "assistant" else chat
        turns = [{name: one for name, one in turn.items() if one is not None} for turn in turns]
        options = given.get("chat_template_kwargs") or {}
        if tokenizer.chat_template:
            return [tokenizer.apply_chat_template(turns, tokenize=False, **options)]
    except Exception:  # a template is the user's own program, and may want other roles or typed content
        pass
    return [last_answer(chat)]


def _truncated(recorder: Recorder, fed: dict[_MappedRow, str], tokenizer: Any) -> list[_MappedRow]:
    """The rows whose tokens spell a whole column, or are about as many as any row has and spell an end of one."""
    special = {number: one.content for number, one in tokenizer.added_tokens_decoder.items() if one.special}
    markers = re.compile("|".join(map(re.escape, special.values())))  # which a template's text holds
    kept = {row: sum(one not in special for one in row.tokens[0]) for row in fed}
    cut = {}
    for row, text in fed.items():
        spelled, sources = _letters(text), (_letters(markers.sub("", one)) for one in row.sources)
        source = next((one for one in sources if one.startswith(spelled) or one.endswith(spelled)), None)
        if spelled and source and (source == spelled or kept[row] >= AT_THE_LIMIT * max(kept.values())):
            cut[row] = kept[row] * (len(source) - len(spelled)) // len(spelled)
    if any(cut.values()):
        counts = [(kept[row], cut.get(row, 0)) for row in fed]
        recorder.runs.note_a_stage(dropped_text.counted("tokenizer", counts))
    return list(cut)


def _lost(text: str, made: list[str]) -> Counter[str]:
    kept: Counter[str] = Counter()
    for one in made:
        kept |= Counter(words_of(one))
    return Counter(words_of(text)) - kept


def _letters(text: str) -> str:
    return "".join(words_of(text))


def _ids(value: Any) -> list[int]:
    return [one for one in _leaves(value, int) if one >= 0]


def _leaves(value: Any, kind: type) -> Iterator[Any]:
    if type(value) is kind:
        yield value
    elif isinstance(value, dict | list):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _leaves(one, kind)
