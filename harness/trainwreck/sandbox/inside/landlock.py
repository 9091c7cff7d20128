"""Has the kernel refuse writes outside some folders, for this process and all that it starts."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable

# Version 1 refuses every rename from one folder to another, even where writing is allowed.
OLDEST_USABLE = 2
FIRST_TO_GUARD_TRUNCATE = 3

# From linux/landlock.h. The system calls have these numbers on every architecture that torch supports.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # remove, make and move entries of every kind
_PR_SET_NO_NEW_PRIVS = 38


def allow_writes_only_in(paths: Iterable[str]) -> bool:
    """Whether the kernel now enforces it."""
    # Negative where the kernel lacks Landlock, or a container hides it.
    version = _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    if version < OLDEST_USABLE:
        return False
    file_rights = _WRITE_FILE | (_TRUNCATE if version >= FIRST_TO_GUARD_TRUNCATE else 0)
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", file_rights | _CHANGE_FOLDER), 8, 0)
    if ruleset < 0:
        return False
    try:
        for path in paths:
            try:
                place = os.open(path, os.O_PATH)
            except OSError:
                continue
            rights = file_rights | (_CHANGE_FOLDER if stat.S_ISDIR(os.fstat(place).st_mode) else 0)
            _call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
            os.close(place)
        ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
        return _call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def _call(*arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return ctypes.CDLL(None).syscall(*widened)
