"""Reads the logs that people already have. The content decides the format. See docs/logs.md."""

import os
from pathlib import Path

from trainwreck.run.logs.options import LogOptions
from trainwreck.run.model import LabelledRun

__all__ = ["LogOptions", "read_logs"]

NO_OPTIONS = LogOptions()


def read_logs(path: str | Path, options: LogOptions = NO_OPTIONS) -> list[LabelledRun]:
    """The runs in a log file, a Trainer output folder, or standard input (`-`). There is at least one.

    Raises InputError where there is none, or where the file is ambiguous and `options` do not settle it.
    """
    if path != "-" and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a bad name)
        from trainwreck.run.logs.folder import read_folder

        return read_folder(Path(path), options)
    from trainwreck.run.logs.formats import read_file

    return read_file(path, options)
