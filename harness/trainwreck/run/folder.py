"""Where a recording goes. Every watched process imports this at start-up, so it imports nothing heavy."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from trainwreck.errors import InputError

# `push_to_hub` skips names that start with an underscore.
DEFAULT_FOLDER = "_trainwreck"
DEFAULT_KEEP_MB = 64
MARKER = "trainwreck-recording.txt"  # so that a script that never trained still has a recording
EVENTS_SUFFIX = ".events.jsonl"
STATE_SUFFIX = ".state"
BATCHES_SUFFIX = ".batches"
ALARMS_SUFFIX = ".alarms"

_STEM = re.compile(r"-rank(\d+)-(\w+)-(\d+)-\w+" + re.escape(EVENTS_SUFFIX) + "$")
_MARKER_TEXT = """\
A trainwreck recording. Read it with `trainwreck diagnose` or `trainwreck inspect`.
It holds training text, unless it was made with --no-text.
"""


def create(folder: Path) -> Path:
    """Make the folder if need be, and keep all that it holds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).write_text(_MARKER_TEXT, encoding="utf-8")
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"cannot record into {folder}: a file is in the way") from error
    except OSError as error:
        raise InputError(f"cannot record into {folder}: {error.strerror}") from error
    return folder.resolve()


def event_files(folder: Path) -> list[Path]:
    """Folders from several nodes may have been merged, or put side by side."""
    found = [*folder.glob(f"*-rank*{EVENTS_SUFFIX}"), *folder.glob(f"*/*-rank*{EVENTS_SUFFIX}")]
    return sorted({path.name: path for path in found}.values(), key=lambda path: path.name)


class Writer(NamedTuple):
    """Who writes a file, as its name tells."""

    rank: int
    watcher: str
    pid: int

    def stem(self, time: str) -> str:
        return f"{time}-rank{self.rank}-{self.watcher}-{self.pid}-{os.urandom(3).hex()}"


def writers(folder: Path) -> dict[Path, Writer]:
    """The files of events that were written straight into this folder."""
    names = ((name, _STEM.search(name)) for name in sorted(os.listdir(folder)))  # noqa: PTH208
    return {folder / name: Writer(int(found[1]), found[2], int(found[3])) for name, found in names if found}


def stop_file(folder: Path, watcher: str) -> Path:
    """In the recording's folder, where the watchers of a job's other ranks and nodes can reach it."""
    return folder / f".stop-{watcher}"


def is_being_written(events: Path) -> bool:
    """A process holds a lock on its file of events for as long as it lives."""
    try:
        import fcntl

        with events.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (OSError, ImportError):
        return False
    return False
