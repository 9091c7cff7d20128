"""What one tool says of one kept run, and how soon it could have logged it."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from trainwreck.bench.job import RECORDING, explained, read_receipt
from trainwreck.bench.peers.message_log import read_message_log
from trainwreck.bench.peers.tool import Message, Tool
from trainwreck.bench.results import ToolStatus
from trainwreck.bench.trainer_logs import STATE, kept_logs
from trainwreck.run.model import Run
from trainwreck.run.recording import read_recording


class CouldNotRun(Exception):
    def __init__(self, status: ToolStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class ToolOutput:
    messages: list[tuple[Message, int | None]]  # each with the first step at which it could be given
    reading_seconds: float
    stopped: bool  # the tool ended the run


@dataclass(frozen=True)
class _Evidence:
    """One training run, which can be shown to the tool as it stood after any step."""

    last_step: int
    read_until: Callable[[int], Iterable[Message]]


def tool_output(tool: Tool, recorded: Path, own: Path, fault_step: int | None) -> ToolOutput:
    """`recorded` is the folder of the run under our recorder, and `own` that of the run under the tool."""
    messages, stopped = _live_messages(own) if tool.trains else ([], False)
    seconds = 0.0
    try:
        for evidence in _evidence(tool, own if tool.overrides("attach") else recorded, recorded, stopped):
            started = time.process_time()
            found = list(evidence.read_until(evidence.last_step))
            seconds += time.process_time() - started
            steps = _first_steps(evidence, found, fault_step) if fault_step else {}
            messages += [(message, steps.get(message.kind)) for message in found]
    except CouldNotRun:
        raise
    except Exception as error:
        raise CouldNotRun("error", f"{type(error).__name__}: {error}") from error
    return ToolOutput(messages, seconds, stopped)


def _live_messages(folder: Path) -> tuple[list[tuple[Message, int | None]], bool]:
    receipt, logged = read_receipt(folder), read_message_log(folder)
    if receipt is None:
        raise CouldNotRun("not-applicable", "the case was not run under it")
    if reason := next((entry.text for entry in logged if entry.role == "cannot"), None):
        raise CouldNotRun("not-applicable", reason)
    stopped = any(entry.role == "stop" for entry in logged)
    if receipt.error and not stopped:
        raise CouldNotRun("error", explained(folder, receipt.error))
    return [(Message(entry.kind, entry.text), entry.step) for entry in logged], stopped


def _evidence(tool: Tool, logged: Path, recorded: Path, stopped: bool) -> Iterator[_Evidence]:
    if tool.overrides("read_log"):
        logs = kept_logs(logged)
        if not logs and not stopped:
            raise CouldNotRun("not-applicable", "the script keeps no log")
        for log in logs:
            state = json.loads(log.read_bytes())
            last_step = max((entry["step"] for entry in state["log_history"]), default=0)
            yield _Evidence(last_step, partial(_read_log, tool, state["log_history"]))
    if tool.overrides("read_recording"):
        for run in read_recording(recorded / RECORDING):
            yield _Evidence(run.last_step, partial(_read_recording, tool, run))


def _read_log(tool: Tool, history: list[dict[str, float]], step: int) -> list[Message]:
    """From a copy that holds the log alone, so that no path tells the tool which arm this is."""
    with TemporaryDirectory() as folder:
        so_far = {"global_step": step, "log_history": [entry for entry in history if entry["step"] <= step]}
        Path(folder, STATE).write_text(json.dumps(so_far), encoding="utf-8")
        return list(tool.read_log(Path(folder, STATE)))


def _read_recording(tool: Tool, run: Run, step: int) -> Iterable[Message]:
    return tool.read_recording(run if step == run.last_step else run.until(step))


def _first_steps(evidence: _Evidence, found: list[Message], fault_step: int) -> dict[str, int]:
    steps = dict.fromkeys((message.kind for message in found), evidence.last_step)
    waiting = set(steps)
    for step in range(fault_step, evidence.last_step):
        if not waiting:
            break
        with suppress(Exception):  # a tool may refuse a log of a few steps
            given = waiting & {message.kind for message in evidence.read_until(step)}
            steps |= dict.fromkeys(given, step)
            waiting -= given
    return steps
