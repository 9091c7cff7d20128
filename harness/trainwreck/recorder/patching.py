"""Wraps a library's function so that the recorder hears of its calls."""

import functools
from collections.abc import Callable
from typing import Any

from trainwreck.recorder import attach


def around(owner: Any, name: str, listener: Callable[..., Any]) -> None:
    """While recording, `owner.name(...)` runs as `listener(recorder, original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if attach.current is None:
            return original(*args, **kwargs)
        return listener(attach.current, original, *args, **kwargs)

    setattr(owner, name, wrapper)
