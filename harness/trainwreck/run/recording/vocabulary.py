"""Turns token ids back into text, from the vocabulary that the recorder stored."""

import codecs
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

# Byte-level vocabularies spell each byte as one character: printable ones as themselves, the rest from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass
class Vocabulary:
    spelling: str  # how pieces mark a space
    literal: set[int]  # added and special tokens, which are spelled as they are
    pieces: list[str]

    def __post_init__(self) -> None:
        self._known = functools.cache(self._bytes)
        self._leading = " " if self.spelling in ("metaspace", "wordpiece") else ""  # no part of the text

    def texts(self, ids: Sequence[int]) -> list[str]:
        """A character that is split over tokens goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        texts = [decoder.decode(self._known(token), final=i == len(ids) - 1) for i, token in enumerate(ids)]
        return [first.removeprefix(self._leading) for first in texts[:1]] + texts[1:]

    def text(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._known, ids)).decode(errors="replace").removeprefix(self._leading)

    def _bytes(self, token: int) -> bytes:
        if not 0 <= token < len(self.pieces):
            return f"<{token}>".encode()
        piece = self.pieces[token]
        if self.spelling == "metaspace":
            byte = _BYTE_PIECE.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode(errors="replace")
        if self.spelling == "wordpiece":
            piece = piece.removeprefix("##") if piece.startswith("##") else f" {piece}"
        elif self.spelling != "plain" and token not in self.literal and all(c in _BYTE_OF for c in piece):
            spelled = bytes(_BYTE_OF[character] for character in piece)
            return spelled.replace(b"</w>", b" ") if self.spelling == "word-end" else spelled
        return piece.encode(errors="replace")
