"""Phrases that several findings share."""

from collections.abc import Iterable

MAX_LISTED = 8


def listed(noun: str, numbers: Iterable[int]) -> str:
    """`row 3`, `rows 3 and 7`, `rows 3 to 20`, or `rows 1, 4, ... and 12 more`."""
    ordered = sorted(set(numbers))
    if len(ordered) == 1:
        return f"{noun} {ordered[0]}"
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"{noun}s {ordered[0]} to {ordered[-1]}"
    words = [str(number) for number in ordered]
    if len(words) > MAX_LISTED:
        words = [*words[:MAX_LISTED], f"{len(words) - MAX_LISTED:,} more"]
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def quoted(text: str, limit: int = 70) -> str:
    return repr(shortened(text, limit))


def some_of(names: list[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (" and more" if len(names) > limit else "")


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."
