"""One process's files in a recording. Nothing is buffered, so `kill -9` loses nothing that was written."""

import contextlib
import errno
import fcntl
import os
import secrets
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainwreck.errors import InputError
from trainwreck.recorder.process.active import warn
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.store.batches import BatchStore, write_whole
from trainwreck.recorder.store.space import TOO_FULL, allowance
from trainwreck.run import folder, format
from trainwreck.run.folder import (
    ALARMS_SUFFIX,
    BATCHES_SUFFIX,
    EVENTS_SUFFIX,
    STATE_SUFFIX,
    Writer,
    open_private,
)

LOOK_AT_THE_DISK_SECONDS = 1.0
_LOOK_AT_THE_DISK_BYTES = 2**16  # of events

_open = weakref.WeakSet["ProcessFiles"]()


def _until_a_write_fails(write: Callable[..., None]) -> Callable[..., None]:
    def guarded(files: "ProcessFiles", *arguments: Any) -> None:
        try:
            if not files.failed:
                write(files, *arguments)
        except OSError as error:
            files.give_up(error)

    return guarded


class ProcessFiles:
    """After a failed write, or once the disk is nearly full, it warns once and writes nothing more."""

    def __init__(self, options: Options, rank: int) -> None:
        self.folder = Path(options.out)
        self.failed = False
        self._state: Any = None
        self._also_in = options.also_in
        self._size = 0  # of all but the batches
        self._allowance, self._next_look = allowance(self.folder), 0.0
        stem = Writer(rank, options.watcher, os.getpid()).stem(time.strftime("%Y%m%dT%H%M%S", time.gmtime()))
        self._batches = BatchStore(self.folder / (stem + BATCHES_SUFFIX), int(options.keep_mb * 2**20))
        try:
            self._take(format.STATE_HEADER_BYTES)
            if not self.folder.exists():  # on another node, or the script has cleared its output
                folder.create(self.folder)
            # The header is claimed now, so that there is still room to say why recording stopped.
            self._state = open_private(self.folder / (stem + STATE_SUFFIX), "xb")
            self._write_header({})
            self._events = open_private(self.folder / (stem + EVENTS_SUFFIX), "ab")  # from any thread
            _open.add(self)
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(self._events, fcntl.LOCK_EX)
            for suffix in (STATE_SUFFIX, EVENTS_SUFFIX, BATCHES_SUFFIX, ALARMS_SUFFIX):
                self._link(stem + suffix)
        except OSError as error:
            self.give_up(error)
        except InputError as error:
            self.give_up(OSError(errno.EIO, getattr(error.__cause__, "strerror", None)))
        self.event({"event": "process", "format": format.VERSION})

    @_until_a_write_fails
    def event(self, *records: dict[str, Any]) -> None:
        lines = b"".join(map(format.to_line, records))
        self._take(len(lines))
        write_whole(self._events, lines)

    @_until_a_write_fails
    def batch(self, record: dict[str, Any], priority: float) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_AT_THE_DISK_SECONDS
            self._allowance = allowance(self.folder)
            self._batches.limit(self._allowance / 2)
        self._batches.keep(format.to_line(record), priority)

    @_until_a_write_fails
    def last_batch(self, record: dict[str, Any]) -> None:
        """Overwrite the note of what the model is about to be fed."""
        if len(line := format.to_line(record)) < self._allowance:
            os.pwrite(self._state.fileno(), line, format.STATE_HEADER_BYTES)

    @_until_a_write_fails
    def shared(self, name: str, content: bytes) -> None:
        """Write a file that is named after its content, that every rank may write, and that a run can do without."""
        if len(content) < self._allowance / 2:
            unfinished = self.folder / f".{name}.{secrets.token_hex(4)}"
            with open_private(unfinished, "xb") as file:
                write_whole(file, content)
            unfinished.replace(self.folder / name)
            self._link(name)

    def _take(self, size: int) -> None:
        """Half of the allowance is for events, and half for batches."""
        is_due = self._size // _LOOK_AT_THE_DISK_BYTES != (self._size + size) // _LOOK_AT_THE_DISK_BYTES
        self._size += size
        if is_due or self._size > self._allowance / 2:
            self._allowance = allowance(self.folder)
        if self._size > self._allowance / 2:
            raise OSError(errno.ENOSPC, TOO_FULL)

    def _link(self, name: str) -> None:
        if self._also_in:
            link = Path(self._also_in) / name
            with contextlib.suppress(OSError):  # the recording itself is whole
                try:
                    link.hardlink_to(self.folder / name)
                except OSError:  # it is on another disk, or is yet to be made
                    link.symlink_to(self.folder / name)

    def _write_header(self, header: dict[str, Any]) -> None:
        line = format.to_line(header).rjust(format.STATE_HEADER_BYTES)
        os.pwrite(self._state.fileno(), line, 0)

    def give_up(self, error: OSError) -> None:
        self.failed = True
        warn(f"cannot write to {self.folder} ({error.strerror}), so recording stops here. The run goes on.")
        if self._state is not None:
            with contextlib.suppress(OSError):
                self._write_header({"write_error": error.strerror})


def _leave_to_parent() -> None:
    """A data worker that outlives its parent must not hold the lock that says that the parent is alive."""
    for files in _open:
        files.failed = True
        files._events.close()


os.register_at_fork(after_in_child=_leave_to_parent)
