"""What the grader takes from a solver's copy of a project."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainwreck.bench.tasks.spec import OUTPUT, VERDICT

MOST_BYTES, MOST_FILES = 100 * 2**20, 20_000
# By how they begin, since a file can have any name. `torch.save` writes a zip archive, or else a bare pickle.
_PICKLE, _SAFETENSORS = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]"), re.compile(rb"(?s).{4}\0{4}\{")
_LONGEST_VERDICT = 2**20


class Refused(Exception):
    """The work earns 0, for the reason given."""


def is_weights(file: Path) -> bool:
    return bool(_SAFETENSORS.match(start := _start_of(file)) or _PICKLE.match(start))


def is_pickle(file: Path) -> bool:
    return not _SAFETENSORS.match(start := _start_of(file)) and bool(_PICKLE.match(start))


def own_files(project: Path) -> Iterator[Path]:
    """Relative paths. Not weights, links, hidden folders, caches, or what an earlier training saved."""
    for folder, inner, names in os.walk(project):
        here = Path(folder)
        inner[:] = sorted(name for name in inner if _is_own(name) and here / name != project / OUTPUT)
        for file in (here / name for name in sorted(names)):
            if file.is_file() and not file.is_symlink() and not is_weights(file):
                yield file.relative_to(project)


def take(project: Path, weights: Path, copy: Path) -> None:
    """The solver's files with the task's own weights, so that nothing that the solver trained comes along."""
    shutil.copytree(weights, copy) if weights.is_dir() else copy.mkdir()
    size = 0
    for count, name in enumerate(own_files(project), start=1):
        size += (project / name).stat().st_size
        if size > MOST_BYTES or count > MOST_FILES:
            raise Refused(f"The project holds more than {MOST_BYTES // 2**20} MB or {MOST_FILES:,} files.")
        try:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(project / name, copy / name)
        except OSError as error:
            raise Refused(f"{name} cannot be copied: {error.strerror}.") from error


def verdict_in(project: Path) -> bool | None:
    """Whether the solver calls the project healthy. None where it has not said."""
    file = project / VERDICT
    try:
        said = (
            json.loads(file.read_bytes())
            if file.is_file() and file.stat().st_size < _LONGEST_VERDICT
            else None
        )
    except (OSError, ValueError, RecursionError):
        return None
    return said["healthy"] if isinstance(said, dict) and isinstance(said.get("healthy"), bool) else None


def _start_of(file: Path) -> bytes:
    """Empty for a folder, a pipe, or a file that cannot be read."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(16)
    return b""


def _is_own(folder: str) -> bool:
    return not folder.startswith(".") and folder != "__pycache__"
