"""Hears which data files the script reads, by itself or through the datasets library."""

import os
import re
import sys
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from trainwreck.recorder.process import active
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.places import is_own_code
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.data.files import MOST_FILES, TEXT_SUFFIXES

_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow", ".feather", ".xlsx", ".npy", ".npz", ".bin", ".pkl")
# These open what the script tells them to. Any other package reads for itself: a config, say, or a vocabulary.
_READERS = re.compile(
    r"(codecs|fileinput|gzip|pathlib|IPython|fsspec|jsonlines|numpy|pandas|polars|pyarrow|smart_open"
    r"|trainwreck\.sandbox)\b"
)


def install(*_: object) -> None:
    """An audit hook, since replacing `open` would change the fingerprint of a `map` whose function calls it."""
    sys.addaudithook(_audited)


def _audited(event: str, arguments: tuple[Any, ...], active: ModuleType = active) -> None:
    """It outlives this module's globals, as Python shuts down, and what it raises fails the script's call."""
    if event == "open" and (recorder := active.recorder) is not None:
        recorder.guard("data-files", _opened, recorder, arguments, sys._getframe().f_back)


def _opened(recorder: Recorder, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    path, _, flags = arguments
    if not isinstance(path, str | os.PathLike) or flags & os.O_ACCMODE != os.O_RDONLY:
        return
    name = os.fsdecode(path)
    if name.lower().endswith(_SUFFIXES) and _is_for_the_script(caller):
        recorder.runs.data_files.add(Path(name))


def _is_for_the_script(frame: FrameType | None) -> bool:
    while frame is not None and _READERS.match(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return frame is not None and is_own_code(frame.f_code.co_filename)


def built(recorder: Recorder, call: Arguments) -> Listening:
    """A data set that is in the cache is loaded without a look at its files."""
    yield
    builder = call.args[0]
    if builder.repo_id:
        recorder.runs.data_files.from_the_hub.add(builder.repo_id)
    for paths in (builder.config.data_files or {}).values():
        for path in paths[:MOST_FILES]:
            recorder.runs.data_files.add(Path(path))


def loaded_from_disk(recorder: Recorder, call: Arguments) -> Listening:
    for file in (yield).cache_files[:MOST_FILES]:
        recorder.runs.data_files.add(Path(file["filename"]))
