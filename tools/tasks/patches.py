"""A solver's work as a patch against the task's project, made and applied by git."""

import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from trainwreck.bench.tasks.submission import own_files
from trainwreck.errors import InputError


def patch_between(project: Path, edited: Path, with_deletions: bool) -> bytes:
    """Of the files that the grader takes."""
    with TemporaryDirectory() as name:
        before, after = Path(name, "a"), Path(name, "b")
        _copy_own(project, before)
        if not with_deletions:
            _copy_own(project, after)
        _copy_own(edited, after)
        return _git(
            Path(name), "diff", "--no-index", "--no-prefix", "--no-renames", "--binary", "a", "b"
        ).stdout


def apply(patch: Path, project: Path) -> None:
    if (
        patch.stat().st_size
        and (done := _git(project, "apply", "--whitespace=nowarn", str(patch.absolute()))).returncode
    ):
        raise InputError(f"{patch} does not fit the task as it is now: {done.stderr.decode().strip()}")


def _copy_own(project: Path, copy: Path) -> None:
    copy.mkdir(exist_ok=True)
    for name in own_files(project):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(project / name, copy / name)


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    """With no repository above it and no config, either of which would change what it does."""
    alone = {"GIT_CEILING_DIRECTORIES": str(folder.resolve().parent), "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(
        ["git", *words], cwd=folder, env=os.environ | alone, capture_output=True, check=False
    )
