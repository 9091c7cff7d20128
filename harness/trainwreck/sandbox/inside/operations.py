"""The file operations of `os`, carried out on a Shadow. Each method takes the arguments of its namesake."""

import contextlib
import errno
import fcntl
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainwreck.sandbox.inside.shadow import Shadow, failure, mode_of

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class Operations:
    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow

    def node(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        if isinstance(path, int):
            return self.shadow.node_of(_path_of(path))
        if not (name := os.fsdecode(path)):
            raise failure(errno.ENOENT)
        return self.shadow.find(name, self._start(name, dir_fd), follow)

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """A folder keeps its identity when it is copied, which `shutil.rmtree` checks."""
        node = self.node(path, dir_fd, follow)
        return node if stat.S_ISDIR(mode_of(node)) else self.shadow.current(node)

    def for_writing(self, path: Any, flags: int = os.O_RDWR | os.O_CREAT, dir_fd: int | None = None) -> str:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        node = self.node(path, dir_fd, follow=not (exclusive or flags & os.O_NOFOLLOW))
        if not mode_of(node):
            if not flags & os.O_CREAT:
                raise failure(errno.ENOENT)
            return self.shadow.entry(node, "/") if self.shadow.is_original(node) else node
        if exclusive:
            raise failure(errno.EEXIST)
        if not flags & WRITING:
            return self.shadow.current(node)
        if not posix.access(self.shadow.current(node), os.W_OK):
            raise failure(errno.EACCES)
        return self.shadow.changeable(node, keep_content=not flags & os.O_TRUNC)

    def _start(self, name: str, dir_fd: int | None) -> str:
        if name.startswith("/"):
            return "/"
        return self.shadow.node_of(posix.getcwd() if dir_fd is None else _path_of(dir_fd))

    def _entry(self, path: Any, dir_fd: int | None) -> str:
        name = os.fsdecode(path)
        return self.shadow.entry(name, self._start(name, dir_fd))

    def _new_entry(self, path: Any, dir_fd: int | None) -> str:
        name = os.fsdecode(path)
        if mode_of(self.node(name.rstrip("/") or name, dir_fd, follow=False)):
            raise failure(errno.EEXIST)
        return self._entry(path, dir_fd)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & (WRITING | os.O_CREAT):
            return posix.open(self.for_writing(path, flags, dir_fd), flags, mode)
        return posix.open(self.for_reading(path, dir_fd, not flags & os.O_NOFOLLOW), flags, mode)

    def read_with(self, function: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        """For `stat` and the like."""
        if not isinstance(path, int):
            path = self.for_reading(path, options.pop("dir_fd", None), options.get("follow_symlinks", True))
        return function(path, *args, **options)

    def change_with(self, function: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        """For `chmod` and the like. What they would do to an original link or pipe is left undone."""
        node = self.node(path, options.pop("dir_fd", None), options.get("follow_symlinks", True))
        if isinstance(path, int) and not (self.shadow.is_original(node) and mode_of(node)):
            return function(path, *args, **options)
        place = self.shadow.changeable(node)
        return None if self.shadow.is_original(place) else function(place, *args, **options)

    def create_with(self, function: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        """For `mkdir` and the like."""
        return function(self._new_entry(path, options.pop("dir_fd", None)), *args, **options)

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> os.stat_result:
        return posix.lstat(self.for_reading(path, dir_fd, follow=False))

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return _typed_as(path, posix.readlink(self.node(path, dir_fd, follow=False)))

    def listdir(self, path: Any = None) -> list[Any]:
        folder = self.shadow.current(self.node("." if path is None else path))
        return [_typed_as(path, name) for name in posix.listdir(folder)]

    def scandir(self, path: Any = None) -> "_Listing":
        path = "." if path is None else path
        folder = self.shadow.current(self.node(path))
        with posix.scandir(folder) as entries:
            return _Listing(_Entry(self, path, entry) for entry in entries)

    def chdir(self, path: Any) -> None:
        posix.chdir(self.node(path))

    def getcwd(self) -> str:
        return self.shadow.shown(posix.getcwd())

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        posix.symlink(src, self._new_entry(dst, dir_fd))

    def link(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any) -> None:
        node = self.node(src, src_dir_fd, follow=False)
        is_folder = stat.S_ISDIR(posix.lstat(node).st_mode)
        entry = self._new_entry(dst, dst_dir_fd)
        if is_folder:
            raise failure(errno.EPERM)
        if self.shadow.is_original(node):
            self.shadow.name_again(node, entry)
        else:
            posix.link(node, entry, follow_symlinks=False)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        if stat.S_ISDIR(posix.lstat(self.node(path, dir_fd, follow=False)).st_mode):
            raise failure(errno.EISDIR)
        posix.unlink(self._entry(path, dir_fd))

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        entry = self._entry(path, dir_fd)
        node = self.shadow.behind(entry)
        if node == entry:
            return posix.rmdir(entry)
        if not stat.S_ISDIR(mode_of(node)):
            raise failure(errno.ENOTDIR)
        if posix.listdir(self.shadow.current(node)):
            raise failure(errno.ENOTEMPTY)
        return posix.unlink(entry)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        old, new = self._entry(src, src_dir_fd), self._entry(dst, dst_dir_fd)
        moved, replaced = self.shadow.behind(old), self.shadow.behind(new)
        is_folder = stat.S_ISDIR(posix.lstat(moved).st_mode)
        if self.shadow.is_scratch(old) and not self.shadow.is_scratch(new):
            raise failure(errno.EXDEV)  # a stub would mean nothing there
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(posix.lstat(moved), posix.lstat(replaced)):
                return
        if is_folder and self._holds(moved, os.path.dirname(new)):
            raise failure(errno.EINVAL)
        if is_folder and mode_of(new):
            self.rmdir(dst, dir_fd=dst_dir_fd)
        elif stat.S_ISDIR(mode_of(replaced)):
            raise failure(errno.EISDIR)
        posix.rename(old, new)

    def _holds(self, folder: str, place: str) -> bool:
        """Whether `place` is where the content of `folder`, or of a folder inside it, is now."""
        content = self.shadow.current(folder)
        if content == place:
            return True
        with contextlib.suppress(OSError), posix.scandir(content) as entries:
            nodes = [
                self.shadow.behind(one.path) for one in entries if not one.is_file(follow_symlinks=False)
            ]
            return any(stat.S_ISDIR(mode_of(node)) and self._holds(node, place) for node in nodes)
        return False


class _Entry:
    """Stands in for `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, operations: Operations, folder: Any, real: os.DirEntry[str]) -> None:
        self._real, self._folder_fd = real, folder if isinstance(folder, int) else None
        self.name = _typed_as(folder, real.name)
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)
        self._operations = operations

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return posix.lstat(self._operations.for_reading(self.path, self._folder_fd, follow_symlinks))

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks) if self._real.is_symlink() else self._real.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks) if self._real.is_symlink() else self._real.is_file()

    def is_symlink(self) -> bool:
        return self._real.is_symlink() and self._is(stat.S_ISLNK, follow=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


class _Listing(Iterator[_Entry], contextlib.AbstractContextManager["_Listing"]):
    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(list(entries))

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _typed_as(path: Any, name: str) -> Any:
    is_bytes = isinstance(path, bytes | os.PathLike) and isinstance(os.fspath(path), bytes)
    return os.fsencode(name) if is_bytes else name


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")
