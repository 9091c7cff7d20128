"""The tokens that `generate` stops on, and those that a tokenizer ends a text with."""

import re
import weakref
from typing import Any

_MARKER = re.compile(r"<\|.+\|>|<end_of_\w+>")  # some tokenizers do not call their turn markers special
_REPLY = "Reply."

_turn_ends: weakref.WeakKeyDictionary[Any, tuple[Any, int | None]] = weakref.WeakKeyDictionary()


def as_ids(value: Any) -> list[int]:
    """`eos_token_id` may be None, an id, a list or a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [int(one) for one in (value if isinstance(value, list | tuple) else [value]) if one is not None]


def stop_ids(model: Any) -> list[int]:
    return as_ids(getattr(getattr(model, "generation_config", None), "eos_token_id", None))


def possible_terminators(tokenizer: Any) -> dict[int, str]:
    """The special tokens that have no other job. They are the tokenizer's settings, and no part of the data."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    others = {getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "bos", "unk", "mask")}
    others.discard(tokenizer.eos_token_id)
    return {
        number: token.content
        for number, token in added.items()
        if number not in others and (token.special or _MARKER.fullmatch(token.content))
    }


def end_of_turn(tokenizer: Any) -> int | None:
    """The token that the chat template puts after a reply."""
    template = getattr(tokenizer, "chat_template", None)
    if not template:
        return None
    if _turn_ends.get(tokenizer, (None,))[0] != template:
        _turn_ends[tokenizer] = template, _render_end_of_turn(tokenizer)
    return _turn_ends[tokenizer][1]


def _render_end_of_turn(tokenizer: Any) -> int | None:
    chat = [{"role": "user", "content": "Question?"}, {"role": "assistant", "content": _REPLY}]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_REPLY)[2].lstrip()
    except Exception:  # a template is the user's own program, and may want other roles or typed content
        return None
    fitting = {n: text for n, text in possible_terminators(tokenizer).items() if after.startswith(text)}
    return max(fitting, key=lambda number: len(fitting[number]), default=None)
