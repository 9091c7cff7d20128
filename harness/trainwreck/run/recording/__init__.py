"""Reads a recording into Runs. docs/recording.md describes the format."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from trainwreck.run.folder import DEFAULT_FOLDER, MARKER, event_files

if TYPE_CHECKING:
    from trainwreck.run.model import Run

__all__ = ["DEFAULT_FOLDER", "is_recording", "read_recording"]


def is_recording(path: str | Path) -> bool:
    folder = Path(path)
    marked = (os.path.exists(one / MARKER) for one in (folder, folder / DEFAULT_FOLDER))  # noqa: PTH110
    return folder.is_dir() and (any(marked) or bool(event_files(folder)))


def read_recording(folder: str | Path) -> "list[Run]":
    """Every run in the folder, in the order in which they began."""
    from trainwreck.run.recording.reader import RecordingReader

    return [labelled.run for labelled in RecordingReader(Path(folder)).read_labelled()]
