"""Keeps of a library's message what the library wrote itself. What it filled in may be a path, a URL or a key."""

import functools
import itertools
import linecache
import re

from trainwreck.run.literals import OMITTED, is_figure

_WORD = re.compile(r"\w+")
_BETWEEN_WORDS = re.compile(r"""\\[nt]|\b[rf]{1,2}(?=["'])""")  # in source, and not in the message
_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))
_SHAPE = r"\(?torch\.Size\(\[[\d, ]*\]\)[),.]*"
_PIECE = re.compile(rf"{_SHAPE}|\S+")
_NUMBER = re.compile(r"[(=]{0,2}-?(\d[\d.]*(?:e-?\d+)?)[%),.:]{0,2}")
_MARKS = re.compile(r"\W{5}")


def own_words(message: str, files: tuple[str, ...]) -> str:
    """A word stays if it stands beside the same neighbour in one of the library's `files`. So do shapes and figures."""
    pieces = _PIECE.findall(message)
    words = [(at, word) for at, piece in enumerate(pieces) for word in _WORD.findall(piece)]
    is_own = [False] * len(words)
    for index, ((_, one), (_, other)) in enumerate(itertools.pairwise(words)):
        if any(f" {one} {other} ".encode() in _words_of(file) for file in files):
            is_own[index] = is_own[index + 1] = True
    own = {at for at, _ in words} - {at for (at, _), known in zip(words, is_own, strict=True) if not known}
    own -= {at for at in own if _MARKS.search(pieces[at])}

    def stays(at: int, piece: str) -> bool:
        if at in own or re.fullmatch(_SHAPE, piece):
            return True
        number = _NUMBER.fullmatch(piece)
        return bool(
            number and is_figure(number[1]) and at - 1 in own and (at + 1 in own or piece == pieces[-1])
        )

    kept = (piece if stays(at, piece) else OMITTED for at, piece in enumerate(pieces))
    return " ".join(piece for piece, _ in itertools.groupby(kept)) if own else ""


@functools.lru_cache(maxsize=16)
def _words_of(file: str) -> bytes:
    """With one space between them. A regular expression would take longer than several of a small model's steps."""
    source = _BETWEEN_WORDS.sub(" ", "".join(linecache.getlines(file)))
    return b" ".join([b"", *source.encode("ascii", "replace").translate(_ONLY_WORDS).split(), b""])
