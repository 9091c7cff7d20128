"""One process's files in a recording. Nothing is buffered, so `kill -9` loses nothing that was written."""

import contextlib
import fcntl
import os
import secrets
import time
import weakref
from pathlib import Path
from typing import Any

from trainwreck.recorder.active import warn
from trainwreck.recorder.options import Options
from trainwreck.recorder.store.batches import BatchStore
from trainwreck.run import format
from trainwreck.run.folder import BATCHES_SUFFIX, EVENTS_SUFFIX, STATE_SUFFIX, Writer

_open: weakref.WeakSet["ProcessFiles"] = weakref.WeakSet()


class ProcessFiles:
    """After a failed write, on a full disk say, it warns once and writes nothing more."""

    def __init__(self, options: Options, rank: int) -> None:
        self.folder = Path(options.out)
        self.failed = False
        self._state: Any = None
        stem = Writer(rank, options.watcher, os.getpid()).stem(time.strftime("%Y%m%dT%H%M%S", time.gmtime()))
        self._batches = BatchStore(self.folder / (stem + BATCHES_SUFFIX), int(options.keep_mb * 2**20))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The header is claimed now, so that there is still room to say why recording stopped.
            self._state = (self.folder / (stem + STATE_SUFFIX)).open("xb", buffering=0)
            self._write_header({})
            self._events = (self.folder / (stem + EVENTS_SUFFIX)).open("ab", buffering=0)  # from any thread
            _open.add(self)
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(self._events, fcntl.LOCK_EX)
        except OSError as error:
            self._fail(error)
        self.event({"event": "process", "format": format.VERSION})

    def event(self, record: dict[str, Any]) -> None:
        self._write(lambda: _write_whole(self._events, format.to_line(record)))

    def batch(self, record: dict[str, Any], suspicion: float) -> None:
        self._write(lambda: self._batches.keep(format.to_line(record), suspicion))

    def last_batch(self, record: dict[str, Any]) -> None:
        """Overwrite the note of what the model is about to be fed."""
        self._write(
            lambda: os.pwrite(self._state.fileno(), format.to_line(record), format.STATE_HEADER_BYTES)
        )

    def shared(self, name: str, content: bytes) -> None:
        """Write a file that is named after its content, and that every rank may write."""

        def write() -> None:
            unfinished = self.folder / f".{name}.{secrets.token_hex(4)}"
            unfinished.write_bytes(content)
            unfinished.replace(self.folder / name)

        self._write(write)

    def _write(self, write: Any) -> None:
        if not self.failed:
            try:
                write()
            except OSError as error:
                self._fail(error)

    def _write_header(self, header: dict[str, Any]) -> None:
        line = format.to_line(header).rjust(format.STATE_HEADER_BYTES)
        os.pwrite(self._state.fileno(), line, 0)

    def _fail(self, error: OSError) -> None:
        self.failed = True
        warn(f"cannot write to {self.folder} ({error.strerror}), so recording stops here. The run goes on.")
        if self._state is not None:
            try:
                self._write_header({"write_error": error.strerror})
            except OSError:
                return


def _leave_to_parent() -> None:
    """A data worker that outlives its parent must not hold the lock that says that the parent is alive."""
    for files in _open:
        files.failed = True
        files._events.close()


os.register_at_fork(after_in_child=_leave_to_parent)


def _write_whole(file: Any, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
