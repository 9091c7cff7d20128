"""Remembers where in the user's own code things were made and called, so that a finding can point at the line."""

import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from trainwreck.recorder.process.stacks import code_line, is_users_file, short_name
from trainwreck.run.measurements.context import Place

MAX_LINES = 60
KEPT_OF_A_ROLE = 16
_NOT_THE_USERS = (str(Path(__file__).parents[2]) + os.sep, sysconfig.get_path("scripts") + os.sep)
MAX_CONFIG_BYTES = 2**16
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
# Only what looks like the name of a setting, since a line of a long string may hold a secret.
_CONFIG_KEY = re.compile(r"\s*((?:[a-z]{1,16}\d{0,2}_){0,6}[a-z]{1,16}\d{0,2})\s*[:=]")
_KEYWORD = re.compile(r"(?:^|[(,])\s*(\w+)\s*=(?!=)")
_LOSS_IS_MADE = re.compile(r"\s*(\w*loss\w*)\s*=(?!=)(?!.*\b\1\b(?<!\.loss))")


class Places:
    def __init__(self, keep_text: bool) -> None:
        self._keep_text = keep_text
        self._reached: dict[str, deque[tuple[set[int], Place]]] = {}

    def reached(self, role: str, things: Iterable[object] = ()) -> Place | None:
        """The user's code is making or using `things`, which are known again by their identity."""
        if place := here(role, self._keep_text):
            self._reached.setdefault(role, deque(maxlen=KEPT_OF_A_ROLE)).append((set(map(id, things)), place))
        return place

    def behind(self, things: Iterable[object]) -> Iterator[Place]:
        """For each role, the place of one of `things`, or else the latest."""
        wanted = set(map(id, things))
        for reached in map(list, list(self._reached.values())):
            yield next((place for known, place in reversed(reached) if known & wanted), reached[-1][1])


def here(role: str, keep_text: bool) -> Place | None:
    frame = _users_frame()
    return frame and of_frame(role, frame, keep_text)


def of_frame(role: str, frame: FrameType, keep_text: bool) -> Place | None:
    """None where the frame is a library's."""
    code = frame.f_code
    if not is_own_code(code.co_filename):
        return None
    first, last, *_ = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None), (None, None))
    return _place(role, code.co_filename, first, last or first, keep_text) if first else None


def where_the_loss_is_made(keep_text: bool) -> Place | None:
    """The last assignment to a loss before the call of `backward`, leaving out those that only rescale it."""
    if (frame := _users_frame()) is None:
        return None
    file = frame.f_code.co_filename
    call = code_line(file, frame.f_lineno)
    if "backward" not in call:  # a trainer calls it
        return None
    for line in range(frame.f_lineno - 1, max(frame.f_code.co_firstlineno, frame.f_lineno - MAX_LINES), -1):
        if (made := _LOSS_IS_MADE.match(code_line(file, line))) and made[1] in call:
            return _place("loss", file, line, line, keep_text)
    return None


def defined(role: str, function: object, keep_text: bool) -> Place | None:
    code = getattr(function, "__code__", None)
    if code is None or not is_own_code(code.co_filename):
        return None
    return _place(role, code.co_filename, code.co_firstlineno, code.co_firstlineno, keep_text)


def main_script() -> str | None:
    """None in a notebook, and for a module or an installed command."""
    main = vars(sys.modules["__main__"])
    file = main.get("__file__")
    is_a_script = isinstance(file, str) and file.endswith(".py") and main.get("__spec__") is None
    return short_name(str(file)) if is_a_script and is_own_code(file) else None


def config_files() -> Iterator[Place]:
    """The line of each key, and no value, in the config files that the command line names."""
    for file in (Path(one.rpartition("=")[2]) for one in sys.argv[1:] if one.endswith(_CONFIG_SUFFIXES)):
        if file.is_file() and file.stat().st_size < MAX_CONFIG_BYTES:
            lines = enumerate(file.read_text(errors="replace").splitlines(), 1)
            keys = {found[1]: number for number, line in lines if (found := _CONFIG_KEY.match(line))}
            yield Place(role="config", file=short_name(str(file)), line=1, arguments=keys, source=None)


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (not is_own_code(frame.f_code.co_filename) or _only_passes_on(frame)):
        frame = frame.f_back
    return frame


def _only_passes_on(frame: FrameType) -> bool:
    return "super().__init__(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=1024)
def is_own_code(file: str) -> bool:
    is_generated = file.startswith("<") and not linecache.getline(file, 1)
    return is_users_file(file) and not file.startswith(_NOT_THE_USERS) and not is_generated


def _place(role: str, file: str, first: int, last: int, keep_text: bool) -> Place:
    numbers = range(first, min(last + 1, first + MAX_LINES))
    lines = [code_line(file, number) for number in numbers]
    arguments = {
        name: number
        for number, line in zip(numbers, lines, strict=True)
        for name in _KEYWORD.findall(line if number > first else line[max(line.find("("), 0) :])
    }
    source = lines if keep_text else None
    return Place(role=role, file=short_name(file), line=first, arguments=arguments, source=source)
