"""Puts a command under protection before it starts."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from trainwreck.sandbox import seccomp
from trainwreck.sandbox.inside.joining import REFUSED, UNGUARDED, confine
from trainwreck.sandbox.inside.plan import Plan, Protection
from trainwreck.sandbox.overlay import enter_overlay
from trainwreck.sandbox.writes import TARGETS


def protect(protection: Protection, plan: Plan, named: Sequence[Path]) -> tuple[list[str], int | None]:
    """Of this process. Returns what the user should know, and the descriptor on which the kernel asks, if it can."""
    calls = ["connect"] if plan.guards_network else []
    if protection == "overlay":
        if sys.platform != "linux":
            raise OSError("an overlay needs Linux")
        read_only = ", ".join(map(str, enter_overlay(plan.scratch, named)))
        gaps = [f"no overlay fits {read_only}, so writing there fails."] if read_only else []
        listener = seccomp.ask_before(calls)
    else:
        has_landlock = confine(plan)
        # The redirect makes a link for each entry of a folder, and asking about each would be slow.
        calls += [name for name in TARGETS if not (has_landlock and name.startswith("symlink"))]
        listener = seccomp.ask_before(calls)
        gaps = ["what Python writes is redirected. A write by another program, or by unknown C code, fails."]
        if listener is None and has_landlock:
            gaps += ["such a program can still change /dev/shm, and a file's permissions, times and length."]
        elif listener is None and plan.protection == "redirect":
            gaps = [f"{UNGUARDED}."]
        elif listener is None:
            raise OSError(REFUSED)
    if listener is None and plan.guards_network:
        gaps.append(
            "trackers are off, but only what Python sends is held back, since seccomp is not available."
        )
    return gaps, listener


def wake_gpu_driver() -> None:
    """The first use of CUDA after a boot loads a kernel module through a setuid program, which a trial cannot run."""
    if Path("/proc/driver/nvidia").exists() and not Path("/dev/nvidia-uvm").exists():
        if not (child := os.fork()):  # CUDA does not survive the fork that starts the command
            try:
                ctypes.CDLL("libcuda.so.1").cuInit(0)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
