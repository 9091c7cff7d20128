"""Narrows what is run: to some names, to what uses a library, or to a shard."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from trainwreck.bench.case import Case, did_you_mean
from trainwreck.errors import InputError

Item = TypeVar("Item")
_RUNS_ON = {
    "trl": ("transformers", "datasets"),
    "peft": ("transformers",),
    "transformers": ("accelerate", "tokenizers", "torch"),
    "accelerate": ("torch",),
    "bitsandbytes": ("torch",),
}


def require_known(kind: str, names: Iterable[str], known: Sequence[str]) -> None:
    """A known name that joins two others with a slash is not listed."""
    for name in names:
        if name not in known:
            listed = ", ".join(one for one in known if "/" not in one)
            raise InputError(
                f"there is no {kind} {name!r}.{did_you_mean(name, known)} Choose from: {listed}."
            )


def using(
    library: str, items: Sequence[Item], kind: str, declared: Callable[[Item], Iterable[str]]
) -> list[Item]:
    """Those that declare the library, or one that runs on it."""
    chosen = [item for item in items if library.lower() in _with_foundations(declared(item))]
    if not chosen:
        known = sorted(_with_foundations(name for item in items for name in declared(item)))
        hint = did_you_mean(library, known)
        raise InputError(f"none of these {kind} uses {library!r}.{hint} They use: {', '.join(known)}.")
    return chosen


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard takes I/N with I from 1 to N, such as 1/4, and not {text!r}")
    return int(match[1]), int(match[2])


def shard_of(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Dealt out in turn, so that every shard gets its share of the cases and of the cheaper controls."""
    return sorted(cases, key=lambda case: (case.is_control, case.id))[index - 1 :: count]


def _with_foundations(libraries: Iterable[str]) -> set[str]:
    return {each for name in libraries for each in (name, *_with_foundations(_RUNS_ON.get(name, ())))}
