"""Quotes what a job printed. Results are passed around, so they name no folder of this machine."""

import sys
from pathlib import Path

from trainwreck.bench.job import LOG

_TAIL_CHARACTERS = 3000
_REASON_CHARACTERS = 300


def explained(folder: Path, error: str, script: Path | None = None) -> str:
    ending = last_line(folder, script)
    return f"{error}; its log ends: {ending}" if ending else error


def last_line(folder: Path, script: Path | None = None) -> str:
    return log_tail(folder, script).rpartition("\n")[2][:_REASON_CHARACTERS]


def log_tail(folder: Path, script: Path | None = None) -> str:
    log = folder / LOG
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    return anonymous(text.strip(), folder, script)[-_TAIL_CHARACTERS:]


def anonymous(text: str, folder: Path, script: Path | None = None) -> str:
    places = {
        folder: "<run>",
        **({script.parent: "<case>"} if script else {}),
        Path(__file__).resolve().parents[1]: "<trainwreck>",
        Path(sys.prefix): "<python>",
        Path(sys.base_prefix): "<python>",
        Path.home(): "~",
    }
    for place, name in places.items():
        if place.name:  # not the root, which is the home of some containers
            text = text.replace(str(place), name)
    return text
