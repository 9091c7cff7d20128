"""Under the redirect, judges each call that would really change a file.

It covers what Landlock cannot: permissions, owners and times, the files in /dev/shm, and kernels without it.
"""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from trainwreck.sandbox.inside.operations import WRITING
from trainwreck.sandbox.inside.plan import Plan
from trainwreck.sandbox.inside.shadow import DRIVER_SEGMENTS, KERNEL_FOLDERS, SHARED_MEMORY, is_within
from trainwreck.sandbox.seccomp import FLAGS_OF, Call

_HERE, _NO_FOLLOW, _LONGEST_PATH = -100, 0x100, 4096


class Target(NamedTuple):
    """The places among a call's arguments that name one file."""

    folder: int | None
    path: int | None
    follows: bool = False
    creates: bool = False
    flags: int | None = None  # they may say not to follow


_NEW, _NEW_AT = Target(None, 0, creates=True), Target(0, 1, creates=True)
_SECOND, _SECOND_AT = Target(None, 1, creates=True), Target(2, 3, creates=True)
TARGETS = {
    name: targets
    for names, targets in {
        "open creat": [_NEW._replace(follows=True)],
        "openat": [_NEW_AT._replace(follows=True)],
        "mkdir mknod": [_NEW],
        "mkdirat mknodat": [_NEW_AT],
        "symlink": [_SECOND],
        "symlinkat": [Target(1, 2, creates=True)],
        "rename link": [Target(None, 0), _SECOND],
        "renameat renameat2 linkat": [Target(0, 1), _SECOND_AT],
        "unlink rmdir lchown lsetxattr lremovexattr": [Target(None, 0)],
        "unlinkat": [Target(0, 1)],
        "truncate chmod chown utime utimes setxattr removexattr": [Target(None, 0, follows=True)],
        "fchmod fchown fsetxattr fremovexattr": [Target(0, None)],
        "fchmodat futimesat": [Target(0, 1, follows=True)],
        "fchmodat2 utimensat": [Target(0, 1, follows=True, flags=3)],
        "fchownat": [Target(0, 1, follows=True, flags=4)],
    }.items()
    for name in names.split()
}


class Writes:
    def __init__(self, plan: Plan) -> None:
        streams = [os.path.realpath(path) for path in ("/dev/stdout", "/dev/stderr")]
        self._open = [*plan.writable, *KERNEL_FOLDERS, *streams]
        self._earlier = {path.name for path in Path(SHARED_MEMORY).glob("*")}
        self._made: set[Path] = set()

    def error_for(self, call: Call) -> int:
        return 0 if all(self._allows(call, target) for target in TARGETS[call.name]) else errno.EACCES

    def tidy_up(self) -> None:
        for path in list(self._made):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def _allows(self, call: Call, target: Target) -> bool:
        path = _resolved(call, target)
        if path.startswith(f"{SHARED_MEMORY}/") and not is_within(path, self._open[:1]):
            top = Path(SHARED_MEMORY, Path(path).relative_to(SHARED_MEMORY).parts[0])
            if top.name not in self._earlier or top.name.startswith(DRIVER_SEGMENTS):
                if _creates(call, target) and str(top) == path and not os.path.lexists(top):
                    self._made.add(top)
                elif call.name.startswith("unlink") and str(top) == path:
                    self._made.discard(top)  # the name may be someone else's next
                return True
        elif is_within(path, self._open) or path.endswith(" (deleted)"):
            return True
        # The rest changes nothing, and so gets the answer that the program expects.
        if not os.path.lexists(path):
            return not _creates(call, target)
        only_reads = call.name in FLAGS_OF and not call.integer(FLAGS_OF[call.name]) & WRITING
        return only_reads or call.name.startswith("mkdir")


def _creates(call: Call, target: Target) -> bool:
    return bool(call.integer(FLAGS_OF[call.name]) & os.O_CREAT) if call.name in FLAGS_OF else target.creates


def _resolved(call: Call, target: Target) -> str:
    folder = _HERE if target.folder is None else call.integer(target.folder)
    start = call.process / ("cwd" if folder == _HERE else f"fd/{folder}")
    name = ""
    if target.path is not None and call.arguments[target.path]:
        name = os.fsdecode(call.memory(target.path, _LONGEST_PATH).partition(b"\0")[0])
    for own, theirs in (("/proc/self/", f"{call.process}/"), ("/dev/fd/", f"{call.process}/fd/")):
        name = theirs + name.removeprefix(own) if name.startswith(own) else name
    path = start / name
    follows = target.follows and not (target.flags and call.integer(target.flags) & _NO_FOLLOW)
    if follows or not name or path.name == "..":
        return os.path.realpath(path)
    return str(Path(os.path.realpath(path.parent), path.name))
