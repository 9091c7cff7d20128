"""Finds the tokenizer of a script that never hands it to a trainer."""

import gc
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from trainwreck.recorder.patching import around

# By recorder, since one that is made between two watches is heard by neither.
_recent: WeakKeyDictionary[Any, deque[Any]] = WeakKeyDictionary()
_base_class: list[type] = []


def tap_tokenizers(module: ModuleType) -> None:
    _base_class.append(module.PreTrainedTokenizerBase)
    around(module.PreTrainedTokenizerBase, "__init__", _created)


def _created(recorder: Any, original: Callable[..., Any], tokenizer: Any, *args: Any, **kwargs: Any) -> None:
    original(tokenizer, *args, **kwargs)
    _recent.setdefault(recorder, deque(maxlen=3)).append(tokenizer)


def tokenizer_for(recorder: Any, vocab_size: int | None) -> Any:
    """The tokenizer that fills the model's vocabulary best, and the newest of equals."""
    candidates = list(_recent.get(recorder, ())) or _already_alive()
    fitting = [
        tokenizer for tokenizer in reversed(candidates) if not vocab_size or len(tokenizer) <= vocab_size
    ]
    return max(fitting, key=len if vocab_size else lambda _: 0, default=None)


def _already_alive() -> list[Any]:
    classes = list(_base_class)
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return [found for found in gc.get_referrers(*classes) if type(found) in classes] if classes else []
