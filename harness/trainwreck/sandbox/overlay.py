"""Moves this process into a private mount namespace, where an overlay takes every write to every file system."""

import contextlib
import ctypes
import itertools
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from trainwreck.sandbox.inside.scratch import Scratch
from trainwreck.sandbox.inside.shadow import DRIVER_SEGMENTS, KERNEL_FOLDERS, SHARED_MEMORY
from trainwreck.sandbox.mounts import named_sockets, read_mounts
from trainwreck.sandbox.ownership import foreign_folders, is_foreign

LARGEST_COPY = 2**24  # bytes, of a file that no overlay can cover
MOST_COPIED = 2**28  # bytes, of all such files

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 1 << 5, 1 << 12, 1 << 13, 1 << 14, 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat
_LIBC = ctypes.CDLL(None, use_errno=True)


def enter_overlay(scratch: Scratch, named: Sequence[Path]) -> list[Path]:
    """`named` are paths that the command is known to use.

    Returns what had to be made read-only instead. Raises OSError where an overlay cannot serve, and the process
    is then of no further use.
    """
    here = Path.cwd()
    was_writable = os.access(here, os.W_OK)
    ahead = [folder for path in (here, scratch.root, *named) for folder in (path, *path.parents)]
    ahead = [folder for folder in ahead if os.path.isdir(folder)]  # noqa: PTH112 (mounts what autofs holds)
    privileged = _LIBC.unshare(_NEW_MOUNTS) == 0
    if not privileged:
        if was_writable and any(map(is_foreign, itertools.islice(here.iterdir(), 1000))):
            raise OSError("the working directory holds files of another user or group")
        ahead += foreign_folders(read_mounts())
    # The overlay cannot copy a folder of another user or group, so it is given those that lead somewhere.
    modes = {folder: _mode_for_us(folder) for folder in ahead}
    if not privileged:
        _become_own_user()
    _mount(None, Path("/"), None, _RECURSIVE | _PRIVATE)
    tree = _Tree(scratch.layers, modes, privileged)
    tree.cover(Path("/"))
    tree.cover_shared_memory()
    _mount(scratch.writable, tree.inside(scratch.writable), None, _BIND | _RECURSIVE)
    for path in named_sockets():  # a socket cannot be reached through an overlay
        with contextlib.suppress(OSError):
            _mount(path, tree.inside(path), None, _BIND)
    os.chdir(tree.inside(Path("/")))
    _mount(Path(), Path("/"), None, _MOVE)
    os.chroot(".")
    os.chdir(here)
    if here in tree.rebuilt:
        raise OSError("the working directory has mounts inside")
    has_read_only_parts = any(here in path.parents for path in tree.read_only)
    if has_read_only_parts or (was_writable and not os.access(here, os.W_OK)):
        raise OSError("the working directory cannot be overlaid")
    scratch.overlay_mark.touch()
    return tree.read_only


class _Tree:
    """The new root, as it is put together."""

    def __init__(self, layers: Path, modes: dict[Path, int], privileged: bool) -> None:
        self._modes, self._privileged = modes, privileged
        self._mounts = read_mounts()
        self._unused = (layers / str(number) for number in itertools.count())
        self._left_to_copy = MOST_COPIED
        self.read_only: list[Path] = []
        self.rebuilt: list[Path] = []  # their entries are mounts, and cannot be renamed or removed
        self._root = layers / "root"
        self._root.mkdir(parents=True)
        _mount(self._root, self._root, None, _BIND)

    def inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def cover(self, path: Path) -> None:
        below = [place for place in self._mounts if path in place.parents]
        is_drivers = str(path).startswith(f"{SHARED_MEMORY}/{DRIVER_SEGMENTS}")
        if str(path) in KERNEL_FOLDERS or is_drivers or not (path.is_dir() or path.is_file()):
            _mount(path, self.inside(path), None, _BIND | _RECURSIVE)
        elif os.statvfs(path).f_flag & os.ST_RDONLY and not below:
            _mount(path, self.inside(path), None, _BIND)
        elif path.is_file():
            self._cover_file(path)
        elif self._overlay(path):
            for place in below:
                if not any(other in place.parents for other in below):
                    self._cover_if_reachable(place)
        elif below:
            self._rebuild(path)
        else:
            self._bind_read_only(path)

    def cover_shared_memory(self) -> None:
        """It is made anew, as large as the real one: drivers pin its files, which takes a true tmpfs."""
        folder = Path(SHARED_MEMORY).resolve()
        if folder.is_dir():
            room = shutil.disk_usage(folder).total
            _mount(Path("tmpfs"), self.inside(folder), "tmpfs", 0, f"size={room}")
            self._cover_entries(folder)

    def _cover_if_reachable(self, path: Path) -> None:
        """What is not mounted in the new root cannot be written either."""
        with contextlib.suppress(OSError):
            if path.resolve(strict=True) == path:  # or else a later mount hides it
                self.cover(path)

    def _overlay(self, path: Path) -> bool:
        layer = next(self._unused)
        upper, work = layer / "upper", layer / "work"
        upper.mkdir(parents=True)
        work.mkdir()
        upper.chmod(self._modes.get(path) or _mode_for_us(path))
        if not self._privileged:
            for folder in sorted(self._modes):
                if path in folder.parents:
                    (upper / folder.relative_to(path)).mkdir(parents=True, exist_ok=True)
                    (upper / folder.relative_to(path)).chmod(self._modes[folder])
        with contextlib.ExitStack() as opened:
            places = []
            for folder in (path, upper, work):  # by descriptor, since a name may hold a comma or a colon
                opened.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                places.append(f"/proc/self/fd/{descriptor}")
            layers = "lowerdir={},upperdir={},workdir={}".format(*places)
            for features in (",redirect_dir=on", ",userxattr", "") if self._privileged else (",userxattr",):
                with contextlib.suppress(OSError):
                    _mount(Path("overlay"), self.inside(path), "overlay", 0, layers + features)
                    return True
        return False

    def _rebuild(self, folder: Path) -> None:
        """An ordinary user may not overlay a folder that has mounts inside, so each entry is covered by itself."""
        self.rebuilt.append(folder)
        place = self.inside(folder)
        if folder != Path("/"):
            blank = next(self._unused)
            blank.mkdir()
            _mount(blank, place, None, _BIND)
        self._cover_entries(folder)

    def _cover_entries(self, folder: Path) -> None:
        place = self.inside(folder)
        try:
            entries = list(folder.iterdir())
        except PermissionError:
            known = [path for path in (*self._mounts, *self._modes) if folder in path.parents]
            entries = list({folder / path.relative_to(folder).parts[0] for path in known})
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_symlink():
                    (place / entry.name).symlink_to(entry.readlink())
                    continue
                (place / entry.name).mkdir() if entry.is_dir() else (place / entry.name).touch()
                self.cover(entry)
        place.chmod(self._modes.get(folder) or _mode_for_us(folder))

    def _cover_file(self, path: Path) -> None:
        size = path.stat().st_size
        if size > min(LARGEST_COPY, self._left_to_copy) or not os.access(path, os.R_OK | os.W_OK):
            self._bind_read_only(path)
        else:
            copy = next(self._unused)
            self._left_to_copy -= size
            shutil.copy2(path, copy)
            _mount(copy, self.inside(path), None, _BIND)

    def _bind_read_only(self, path: Path) -> None:
        place = self.inside(path)
        _mount(path, place, None, _BIND)
        try:
            _mount(None, place, None, _BIND | _REMOUNT | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS)
        except OSError as error:
            # Not an OSError, which callers pass over: the path would stay writable.
            raise RuntimeError(f"{path} cannot be made read-only") from error
        if os.access(path, os.W_OK):
            self.read_only.append(path)


def _mode_for_us(folder: Path) -> int:
    """A folder that we make in its place is ours, and must allow no more than the real one."""
    mode = stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU
    return mode if os.access(folder, os.W_OK) else mode & ~0o222


def _become_own_user() -> None:
    """A user namespace in which we are who we were, and may mount until the command starts."""
    user, group = os.geteuid(), os.getegid()
    if _LIBC.unshare(_NEW_USERS | _NEW_MOUNTS) != 0:
        raise OSError("user namespaces are not allowed")
    settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in settings.items():
        Path("/proc/self", name).write_text(text, encoding="ascii")


def _mount(
    source: Path | None, target: Path, kind: str | None, flags: int, options: str | None = None
) -> None:
    source_name, kind_name, data = (value and os.fsencode(value) for value in (source, kind, options))
    if _LIBC.mount(source_name, bytes(target), kind_name, ctypes.c_ulong(flags), data) != 0:
        raise OSError(f"mounting is not allowed ({os.strerror(ctypes.get_errno())})")
