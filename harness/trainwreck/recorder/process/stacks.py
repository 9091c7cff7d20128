"""Reads a thread's Python stack: where it is, and whether it is still inside the training loop."""

import dis
import functools
import linecache
import os
import re
import sysconfig
import traceback
from pathlib import Path
from types import CodeType, FrameType

from trainwreck.run.literals import code_lines
from trainwreck.run.records.pauses import Frame

Position = tuple[CodeType, int]  # an instruction. It holds no frame, which would keep the model alive
MAX_FRAMES = 80

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OUR_PACKAGE = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("recorder", "sandbox", "why"))
_OF_A_LIBRARY = re.compile(
    r"-packages/"
    r"|/src/(transformers|accelerate|peft|diffusers)/"  # installed from a clone, with `pip install -e`
    r"|(^|/)(unsloth_compiled_cache|torchinductor_[^/]*|transformers_modules)/"  # written anew by the library
)
# Their loops hand out tasks, cells or tests. A training loop lies within one of those.
_DISPATCHERS = tuple(
    os.sep + name.replace("/", os.sep)
    for name in (
        *("multiprocessing/", "multiprocess/", "concurrent/futures/", "asyncio/", "threading.py", "joblib/"),
        *("IPython/", "marimo/", "_pyrepl/", "code.py", "_pytest/"),
    )
)
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}

_code_by_file: dict[str, tuple[list[str], list[str]]] = {}  # with the lines that it was made from


def positions(frame: FrameType | None) -> list[Position]:
    """Outermost first."""
    found = []
    while frame is not None:
        found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return found[::-1]


def shared_depth(step: list[Position], now: list[Position]) -> int:
    """How many of the outer frames are the calls that took the step."""
    for depth, ((code, then), (other, offset)) in enumerate(zip(step, now, strict=False)):
        if code is not other:
            return depth
        if then != offset:
            return depth + 1
    return min(len(step), len(now))


def has_returned(step: list[Position], now: list[Position]) -> bool:
    """Whether the thread, task or notebook cell that took the step is over."""
    task = _task_depth(step)
    calls_then, calls_now = ([code for code, _ in stack[: task + 1]] for stack in (step, now))
    return task < len(step) and calls_then != calls_now


def is_in_loop(step: list[Position], now: list[Position]) -> bool:
    """Whether the code can come round to the step again."""
    return not has_returned(step, now) and any(
        step[depth][0] is now[depth][0] and _leads_to(*now[depth], step[depth][1])
        for depth in range(_task_depth(step), min(len(step), len(now)))
        if depth < max(shared_depth(step, now), _task_depth(step) + 1)
    )


def _task_depth(stack: list[Position]) -> int:
    for depth in range(len(stack), 0, -1):
        file = stack[depth - 1][0].co_filename
        if any(name in file for name in _DISPATCHERS) and not is_users_file(file):
            return depth
    return 0


@functools.lru_cache(maxsize=256)
def _leads_to(code: CodeType, start: int, goal: int) -> bool:
    instructions = list(dis.get_instructions(code))
    following: dict[int, list[int]] = {instruction.offset: [] for instruction in instructions}
    for instruction, after in zip(instructions, [*instructions[1:], None], strict=True):
        if instruction.opcode in dis.hasjrel:
            following[instruction.offset].append(instruction.argval)
        if after and instruction.opname not in _ENDS | _ALWAYS_JUMPS:
            following[instruction.offset].append(after.offset)
    # A frame's offset may lie in the cache that follows an instruction.
    start, goal = (max((o for o in following if o <= offset), default=0) for offset in (start, goal))
    reached, todo = set(), list(following[start])
    while todo:
        if (offset := todo.pop()) not in reached:
            reached.add(offset)
            todo += following.get(offset, ())
    return goal in reached


def described(frame: FrameType | None, shared: int, keep_text: bool) -> list[Frame]:
    """Outermost first, without our own frames. The first `shared` are the calls that took the step."""
    frames = [frame for frame, _ in traceback.walk_stack(frame)] if frame else []
    stack = [
        _described(frame, depth < shared, keep_text)
        for depth, frame in enumerate(reversed(frames))
        if not frame.f_code.co_filename.startswith(_OUR_PACKAGE)
    ]
    return stack if len(stack) <= MAX_FRAMES else stack[: MAX_FRAMES // 2] + stack[-MAX_FRAMES // 2 :]


def _described(frame: FrameType, took_step: bool, keep_text: bool) -> Frame:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    is_users = is_users_file(file)
    source = code_line(file, line) if keep_text and is_users else ""
    return Frame(
        file=short_name(file),
        line=line,
        function=frame.f_code.co_name,
        is_users=is_users,
        took_step=took_step,
        source=source or None,
    )


def code_line(file: str, number: int) -> str:
    """Without its strings and comments. No other text of the user's source may be stored."""
    lines = linecache.getlines(file)
    known = _code_by_file.get(file)
    if known is None or known[0] is not lines:
        known = _code_by_file[file] = lines, code_lines("".join(lines))
    return known[1][number - 1] if 0 < number <= len(known[1]) else ""


def is_users_file(file: str) -> bool:
    is_pythons_or_ours = file.startswith((_STANDARD_LIBRARY, *_OUR_PACKAGE, "<frozen"))
    return not is_pythons_or_ours and not _OF_A_LIBRARY.search(file)


def short_name(file: str) -> str:
    """A recording holds no absolute path."""
    if f"-packages{os.sep}" in file:
        return file.rpartition(f"-packages{os.sep}")[2]
    if file.startswith(_STANDARD_LIBRARY):
        return file.removeprefix(_STANDARD_LIBRARY)
    try:
        return _within(os.getcwd(), file)  # noqa: PTH109  # a Path takes ten times as long
    except OSError:
        return Path(file).name


@functools.lru_cache(maxsize=256)
def _within(folder: str, file: str) -> str:
    path = Path(folder, file)
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else path.name
