"""Makes this Python process part of a trial, before its script starts."""

import _thread
import errno
import functools
import mmap
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainwreck.recorder.process.options import BOOT_FOLDER, ENVIRONMENT_VARIABLE, Options
from trainwreck.sandbox.inside import landlock
from trainwreck.sandbox.inside.downloads import keep_downloads
from trainwreck.sandbox.inside.importing import redirect_imports, start_rewritten_script
from trainwreck.sandbox.inside.native import redirect_native_openers
from trainwreck.sandbox.inside.network.clients import guard_requests
from trainwreck.sandbox.inside.network.destinations import Destinations
from trainwreck.sandbox.inside.network.sockets import guard_sockets
from trainwreck.sandbox.inside.network.trackers import switch_trackers_off
from trainwreck.sandbox.inside.plan import Plan
from trainwreck.sandbox.inside.redirect import redirect_files
from trainwreck.sandbox.inside.replacing import Replacement, replace_everywhere
from trainwreck.sandbox.inside.scratch import Scratch
from trainwreck.sandbox.inside.shadow import KERNEL_FOLDERS, Shadow
from trainwreck.sandbox.inside.uploads import skip_uploads

# Each process that has joined maps this file, so that others can be told from it in /proc.
BADGE = BOOT_FOLDER / "sitecustomize.py"
SECONDS_PAST_THE_LIMIT = 15  # in which the command that started the trial ends it, if it can
UNGUARDED = (
    "this system cannot stop a program that the script starts, or a library's own C code, from changing your files. "
    "That takes Linux 5.5 or newer, with seccomp or Landlock"
)
REFUSED = f"{UNGUARDED}. To hold back only what Python writes, pass --protection redirect"
_JANITOR = """
import os, pathlib, sys
if not os.fork():
    sys.path.insert(0, sys.argv[1])
    from trainwreck.sandbox.inside.carrier import carrying
    from trainwreck.sandbox.inside.scratch import Scratch
    scratch = Scratch(pathlib.Path(sys.argv[2]))
    with carrying(scratch):
        scratch.discard_once_unused(wait=True)
"""

_held: list[object] = []  # for as long as the process lives


def join(entry: str) -> None:
    """Protect the user's files and trackers from this process, and tell it in its environment how to record."""
    plan = Plan.from_path_entry(entry)
    if not plan.scratch.overlay_mark.exists():
        plan = _redirect(plan)
    scratch = plan.scratch
    out = str(scratch.recording)
    if not scratch.first_node_mark.exists() and plan.mailbox and Path(plan.mailbox).is_dir():
        out = plan.mailbox
    _move_where_rename_cannot()
    skip_uploads()
    keep_downloads(scratch)
    if plan.guards_network:
        destinations = Destinations(plan, entry)
        guard_sockets(destinations)
        guard_requests(destinations)
        switch_trackers_off(scratch, destinations.note_held)
    with BADGE.open("rb") as badge:
        _held.append(mmap.mmap(badge.fileno(), 0, access=mmap.ACCESS_READ))
    # Not a `threading.Thread`, which a script that joins all its threads would wait for.
    _thread.start_new_thread(_end_after, (plan.time_limit + SECONDS_PAST_THE_LIMIT,))
    options = replace(Options.from_json(plan.options), out=out, stop_file=str(scratch.stop_file))
    os.environ[ENVIRONMENT_VARIABLE] = options.to_json()


def confine(plan: Plan) -> bool:
    """Have the kernel refuse what is not redirected, if it can."""
    streams = [path for path in ("/dev/stdout", "/dev/stderr") if Path(path).is_file()]
    return landlock.allow_writes_only_in([*plan.writable, *KERNEL_FOLDERS, *streams])


def _redirect(plan: Plan) -> Plan:
    root = plan.scratch.root
    if not root.exists() and not os.access(root.parent, os.W_OK):  # another node, with other folders
        plan = replace(plan, scratch_folder=str(Path("/tmp").resolve() / root.name))
    scratch = plan.scratch
    is_new = not scratch.root.exists()
    if _is_confined(scratch):
        scratch.hold()
    else:
        scratch.claim()
        if is_new:
            _start_janitor(scratch)
        if not confine(plan):
            if plan.protection != "redirect":
                raise OSError(f"on {socket.gethostname()}, {REFUSED}")
            if is_new:
                print(f"trainwreck: warning: on {socket.gethostname()}, {UNGUARDED}.", file=sys.stderr)
    os.environ.update(scratch.variables_for_programs)
    tempfile.tempdir = None
    operations = redirect_files(Shadow(scratch, plan.writable))
    start_rewritten_script(operations)
    redirect_native_openers(operations)
    redirect_imports(operations)
    return plan


def _is_confined(scratch: Scratch) -> bool:
    try:
        os.close(os.open(scratch.lock, os.O_WRONLY))
    except OSError as error:
        return isinstance(error, PermissionError) and os.access(scratch.lock, os.W_OK)
    return False


def _start_janitor(scratch: Scratch) -> None:
    """On another node, nobody else would keep downloads or remove the scratch folder. The janitor outlives a kill."""
    command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(BOOT_FOLDER.parents[2]), str(scratch.root)]
    nowhere = subprocess.DEVNULL
    subprocess.run(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)


def _move_where_rename_cannot() -> None:
    """The kernel renames nothing from one overlay to another, nor an old folder for an ordinary user."""
    for rename in (os.rename, os.replace):
        replace_everywhere({rename: Replacement(rename, functools.partial(_rename_or_move, rename), "os")})


def _rename_or_move(rename: Callable[..., None], src: Any, dst: Any, **folders: int | None) -> None:
    try:
        return rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    source, target = (
        Path(os.fsdecode(path)) if folder is None else Path(f"/proc/self/fd/{folder}", os.fsdecode(path))
        for path, folder in ((src, folders.get("src_dir_fd")), (dst, folders.get("dst_dir_fd")))
    )
    with tempfile.TemporaryDirectory(dir=target.parent) as beside:
        draft = Path(beside, "draft")
        is_folder = source.is_dir() and not source.is_symlink()
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        rename(draft, target)
    return shutil.rmtree(source) if is_folder else source.unlink()


def _end_after(seconds: float) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the script's
    time.sleep(seconds)
    os.kill(os.getpid(), signal.SIGKILL)
