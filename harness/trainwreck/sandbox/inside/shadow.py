"""A copy-on-write view of the file system that needs no privileges.

An original file or folder gets a *copy* in the scratch folder when it is first changed. The copy of a folder holds
a *stub* for each entry: a dangling symbolic link that names the original. Creating, renaming and removing are then
ordinary operations on that copy, which every process of the trial sees and the kernel keeps atomic.

A *node* is the real path of a file or folder in the view: an original, or something made in the scratch folder.
This module calls `posix`, since the functions of `os` are redirected through it.
"""

import contextlib
import errno
import functools
import hashlib
import io
import os
import posix
import stat
from collections.abc import Sequence
from os.path import basename, dirname, join

from trainwreck.sandbox.inside.scratch import Scratch

KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"  # people keep data there too
DRIVER_SEGMENTS = "cuda.shm."  # how the files in there begin through which CUDA reaches its MPS server
_STUB = "/.trainwreck-original"
_ORIGIN = ".origin"  # beside a folder's copy, a stub for the folder itself
_MOST_LINKS = 40
_io_open = io.open


def is_within(path: str, folders: Sequence[str]) -> bool:
    return f"{path}/".startswith(_prefixes(tuple(folders)))


@functools.cache
def _prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(folder.rstrip("/") + "/" for folder in folders)


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def mode_of(path: str) -> int:
    """0 where nothing is there."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


class Shadow:
    def __init__(self, scratch: Scratch, writable: Sequence[str]) -> None:
        self.copies = str(scratch.copies)
        self._scratch = (str(scratch.writable),)
        self._writable = tuple(writable)

    def is_original(self, node: str) -> bool:
        return not (is_within(node, self._writable) or _belongs_to_kernel(node))

    def is_scratch(self, node: str) -> bool:
        return is_within(node, self._scratch)

    def find(self, path: str, start: str, follow: bool = True) -> str:
        """The node at `path`, from the folder `start`. Its last part need not exist."""
        trail = ["/" if path.startswith("/") else start]
        parts, links = path.split("/")[::-1], 0
        while parts:
            name = parts.pop()
            if name in ("", "."):
                continue
            if name == "..":
                trail = trail[:-1] or [self.node_of(dirname(trail[0]))]
                continue
            node = self.behind(join(self.current(trail[-1]), name))
            if _belongs_to_kernel(node) and node != "/dev":
                return join(node, *parts[::-1])  # its links, such as /dev/stdout, are not paths
            mode = mode_of(node)
            if stat.S_ISLNK(mode) and (follow or parts):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                target = posix.readlink(node)
                trail = ["/"] if target.startswith("/") else trail
                parts += target.split("/")[::-1]
            elif parts and not stat.S_ISDIR(mode):
                raise failure(errno.ENOTDIR if mode else errno.ENOENT)
            else:
                trail.append(node)
        return trail[-1]

    def behind(self, entry: str) -> str:
        """The original that a stub names. Any other entry is its own node."""
        if self.is_scratch(entry):
            with contextlib.suppress(OSError):
                if (target := posix.readlink(entry)).startswith(_STUB + "/"):
                    return target.removeprefix(_STUB)
        return entry

    def node_of(self, real: str) -> str:
        """For a path that the kernel gave: the copy of a folder counts as that folder."""
        if dirname(real) == self.copies and mode_of(real + _ORIGIN):
            return self.behind(real + _ORIGIN)
        return real

    def shown(self, node: str) -> str:
        """What the script calls a folder that it made."""
        if not node.startswith(self.copies + "/"):
            return node
        copy, _, rest = node.removeprefix(self.copies + "/").partition("/")
        return join(self.node_of(join(self.copies, copy)), rest).rstrip("/") or "/"

    def current(self, node: str) -> str:
        """Where the content of a node is now."""
        if not self.is_original(node) or not (mode := mode_of(copy := self._copy_path(node))):
            return node
        return posix.readlink(copy) if stat.S_ISLNK(mode) else copy

    def changeable(self, node: str, keep_content: bool = True) -> str:
        """Where the content of a node may be changed."""
        mode = mode_of(node)
        if not self.is_original(node) or (mode and not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)):
            return node  # writing to a pipe or a device changes no file
        copy = self._copy_path(node)
        if not mode_of(copy):
            if stat.S_ISDIR(mode):
                self._copy_folder(node, copy)
            else:
                _copy_file(node, copy, keep_content)
        return self.current(node)

    def entry(self, path: str, start: str) -> str:
        """Where the name `path` may be created, renamed or removed."""
        folder, name = os.path.split(path.rstrip("/") or path)
        if name in ("", ".", ".."):
            raise failure(errno.EINVAL if path else errno.ENOENT)
        return join(self.changeable(self.find(join(folder, "."), start)), name)

    def name_again(self, node: str, entry: str) -> None:
        """A hard link."""
        if not self.is_scratch(entry):
            raise failure(errno.EXDEV)
        posix.symlink(_STUB + node, entry)

    def _copy_path(self, node: str) -> str:
        return f"{self.copies}/{_name_of_copy(node)}"

    def _copy_folder(self, node: str, copy: str) -> None:
        if not posix.access(node, os.W_OK):
            raise failure(errno.EACCES)
        names = posix.listdir(node)
        draft = _draft_of(copy)
        posix.mkdir(draft)
        for name in names:
            posix.symlink(_STUB + join(node, name), join(draft, name))
        posix.symlink(_STUB + node, draft + _ORIGIN)
        # A rename could replace the copy of another process, once that is empty. A link cannot.
        with contextlib.suppress(FileExistsError):
            posix.symlink(draft, copy)


# An original does not change, and every import asks this of each folder on its way.
@functools.lru_cache(2**16)
def _name_of_copy(node: str) -> str:
    identity, name = node, basename(node)[-40:]  # libraries choose a format by the suffix
    with contextlib.suppress(OSError):
        status = posix.lstat(node)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            identity, name = f"{status.st_dev}:{status.st_ino}", "linked"
    return f"{hashlib.blake2b(os.fsencode(identity), digest_size=10).hexdigest()}-{name}"


def _copy_file(node: str, copy: str, keep_content: bool) -> None:
    status, draft = posix.stat(node), _draft_of(copy)
    with _io_open(draft, "xb") as new:
        if keep_content:
            with _io_open(node, "rb") as old:
                while block := old.read(2**22):
                    new.write(block)
    posix.chmod(draft, stat.S_IMODE(status.st_mode))
    posix.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
    with contextlib.suppress(FileExistsError):  # another process was first
        posix.link(draft, copy)
    posix.unlink(draft)


def _draft_of(copy: str) -> str:
    return f"{copy}.{os.urandom(6).hex()}"


def _belongs_to_kernel(path: str) -> bool:
    return is_within(path, KERNEL_FOLDERS) and not is_within(path, (SHARED_MEMORY,))
