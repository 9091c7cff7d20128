"""Sends this process's file operations to a Shadow, and refuses a change that would go round it."""

import contextlib
import errno
import functools
import io
import os
import posix
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainwreck.sandbox.inside.operations import WRITING, Operations
from trainwreck.sandbox.inside.replacing import Replacement, around, replace_everywhere
from trainwreck.sandbox.inside.shadow import Shadow

REFUSAL = "trainwreck refused this write, since it could not be redirected"

_READERS = ("stat", "access", "statvfs", "pathconf", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_OTHERS = ("open", "lstat", "readlink", "listdir", "scandir", "chdir", "getcwd", "symlink", "link", "unlink")
# An audit event, and the arguments that name what it changes.
_AUDITED = {"os.rename": (0, 1), "os.link": (0, 1), "os.symlink": (1,)} | {
    f"os.{name}": (0,) for name in (*_CHANGERS, "mkdir", "remove", "rmdir")
}

_thread = threading.local()


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    """What happens in here has been through the Shadow."""
    before, _thread.redirected = getattr(_thread, "redirected", False), True
    try:
        yield
    finally:
        _thread.redirected = before


def redirect_files(shadow: Shadow) -> Operations:
    operations = Operations(shadow)
    calls: dict[str, Callable[..., Any]] = {name: getattr(operations, name) for name in _OTHERS}
    calls |= {"remove": operations.unlink, "rmdir": operations.rmdir}
    calls |= {"rename": operations.rename, "replace": operations.rename}
    calls["lchown"] = functools.partial(operations.change_with, posix.chown, follow_symlinks=False)
    calls["fchown"] = functools.partial(operations.change_with, posix.chown)
    calls["fchmod"] = functools.partial(operations.change_with, posix.chmod)
    for names, method in (
        (_READERS, operations.read_with),
        (_CHANGERS, operations.change_with),
        (_CREATORS, operations.create_with),
    ):
        calls |= {name: functools.partial(method, getattr(os, name)) for name in names if hasattr(os, name)}
    replacements = {
        getattr(os, name): Replacement(getattr(os, name), functools.partial(_as_asked, call), "os")
        for name, call in calls.items()
    }
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update(new for original, new in replacements.items() if original in able)
    replacements[io.open] = Replacement(io.open, functools.partial(_open, io.open), "io")
    replace_everywhere(replacements)
    around(subprocess.Popen, "__init__", functools.partial(_start_child, operations))
    sys.addaudithook(functools.partial(_refuse_the_rest, shadow))
    return operations


def _as_asked(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An error names the script's path, and not the one in the scratch folder."""
    try:
        with redirected():
            return call(*args, **kwargs)
    except OSError as error:
        path = args[0] if args else None
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        raise OSError(error.errno, error.strerror, name) from None


def _open(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(file, int) and kwargs.get("opener") is None and len(args) < 7:
        kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    with redirected():
        return original(file, *args, **kwargs)


def _start_child(operations: Operations, start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Its working directory may be one that the script has made."""
    if kwargs.get("cwd") is not None:
        with contextlib.suppress(OSError):
            kwargs["cwd"] = operations.node(kwargs["cwd"])
    start(*args, **kwargs)


def _refuse_the_rest(shadow: Shadow, event: str, arguments: tuple[Any, ...]) -> None:
    """For `io.FileIO`, `posix` and the like. It holds even where the kernel has no Landlock."""
    if event == "open":
        changed = arguments[:1] if arguments[2] & (WRITING | os.O_CREAT) else ()
    elif event in _AUDITED:
        changed = tuple(arguments[place] for place in _AUDITED[event])
    else:
        return
    if getattr(_thread, "redirected", False):
        return
    for path in changed:
        if not isinstance(path, int):
            name = os.path.join(posix.getcwd(), os.fsdecode(path))
            if shadow.is_original(_really(name)):
                raise PermissionError(errno.EACCES, REFUSAL, path)


def _really(path: str) -> str:
    """Where the kernel would take a path. `os.path.realpath` answers for the Shadow."""
    for _ in range(40):
        parts = path.split("/")
        for end in range(2, len(parts) + 1):
            with contextlib.suppress(OSError):
                target = posix.readlink("/".join(parts[:end]))
                path = os.path.join("/".join(parts[: end - 1]) or "/", target, *parts[end:])
                break
        else:
            break
    return os.path.normpath(path)
