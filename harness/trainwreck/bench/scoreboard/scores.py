"""Adds other tools' scores to the results of a run, from the folders that it left. It trains nothing."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import groupby, islice
from pathlib import Path

from trainwreck.bench.case import BROKEN
from trainwreck.bench.folder import run_folder
from trainwreck.bench.job import OUTCOME, OUTPUT, anonymous, read_receipt
from trainwreck.bench.peers.registry import PLAIN, installed_version
from trainwreck.bench.peers.tool import Tool
from trainwreck.bench.results import OUR_TOOL, CaseResult, Results, ToolAlarm, ToolScore
from trainwreck.bench.scoreboard.tool_output import CouldNotRun, tool_output
from trainwreck.bench.scoring import Alarm, assembled, score_case

_TEXT_CHARACTERS = 200
_EXAMPLES = 5


def with_tools(results: Results, tools: Mapping[str, Tool], out: Path) -> Results:
    """Adds to the cases of `results`, and sums them anew. Scores that they hold for other tools are kept."""
    for case in results.everything:
        case.tools |= {name: _score(case, name, tool, out) for name, tool in tools.items()}
        if case.tools[OUR_TOOL].status == "ran":
            _add_cost(case.tools[OUR_TOOL], case, None, out)
    for tool in tools.values():
        if tool.package and (version := installed_version(tool)):
            results.environment.versions[tool.package] = version
    return assembled(results.environment, results.everything)


def _score(case: CaseResult, name: str, tool: Tool, out: Path) -> ToolScore:
    if installed_version(tool) is None:
        return ToolScore.blank("not-applicable", f"{tool.package} is not installed")
    if not case.ran:
        return ToolScore.blank("not-applicable", "the case itself did not run")
    healthy = case.finished(case.healthy_arm)
    broken = [] if tool.trains and case.is_gone else case.finished(BROKEN)  # not trained under the tool
    outputs, alarms, by_kind = {}, {}, dict[tuple[str, str], ToolAlarm]()
    for run in (*broken, *healthy):
        recorded, own = (run_folder(out, case.id, run.arm, run.seed, under) for under in (None, name))
        try:
            outputs[run.arm, run.seed] = output = tool_output(tool, recorded, own, run.fault_step)
        except CouldNotRun as failure:
            return ToolScore.blank(failure.status, _quoted(str(failure), own))
        alarms[run.arm, run.seed] = found = list[Alarm]()
        for message, step in output.messages:
            delay = max(step - run.fault_step, 0) if step and run.fault_step else None
            found.append(Alarm(message.kind, cause := tool.cause(message), delay))
            kind, text = _quoted(message.kind, own), _quoted(message.text, own)
            by_kind.setdefault(
                (run.arm, message.kind), ToolAlarm(arm=run.arm, kind=kind, cause=cause, text=text)
            )
    for run in broken:  # a warning that the sound run gets too must not hide the cause that a later one names
        routine = {alarm.kind for alarm in alarms[case.healthy_arm, run.seed]}
        alarms[BROKEN, run.seed].sort(key=lambda alarm: alarm.kind in routine)

    score = score_case(case, alarms)
    score.alarms = _examples(by_kind)
    on_healthy = [outputs[run.arm, run.seed] for run in healthy]
    if any(output.stopped for output in on_healthy):
        score.changed_run = True
    elif tool.trains:
        _add_cost(score, case, name, out)
    else:
        score.seconds = round(sum(output.reading_seconds for output in on_healthy), 4)
    return score


def _examples(alarms: Mapping[tuple[str, str], ToolAlarm]) -> list[ToolAlarm]:
    """A few for each arm, and first those that only one arm has."""
    arms = Counter(kind for _, kind in alarms)
    ordered = sorted(alarms.values(), key=lambda alarm: (alarm.arm, arms[alarm.kind]))
    return [
        alarm
        for _, of_arm in groupby(ordered, lambda alarm: alarm.arm)
        for alarm in islice(of_arm, _EXAMPLES)
    ]


def _add_cost(score: ToolScore, case: CaseResult, tool: str | None, out: Path) -> None:
    """The healthy arm under the tool, against the same with nothing attached, where that was run."""
    seconds, plain_seconds, outcomes = 0.0, 0.0, []
    for run in case.finished(case.healthy_arm):
        own, plain = (run_folder(out, case.id, run.arm, run.seed, under) for under in (tool, PLAIN))
        receipt, plain_receipt = read_receipt(own), read_receipt(plain)
        if receipt is None or plain_receipt is None or plain_receipt.error:
            return
        seconds += receipt.cpu_seconds
        plain_seconds += plain_receipt.cpu_seconds
        outcomes.append((_outcome(own), _outcome(plain)))
    score.seconds, score.plain_seconds = round(seconds, 1), round(plain_seconds, 1)
    if all(own for own, _ in outcomes):  # a tool that starts the script itself may end it before there is one
        score.changed_run = any(own != plain for own, plain in outcomes)


def _outcome(folder: Path) -> tuple[object, object] | None:
    file = folder / OUTPUT / OUTCOME
    if not file.exists():
        return None
    written = json.loads(file.read_bytes())
    return written["outcome"], written.get("curves")


def _quoted(text: str, folder: Path) -> str:
    return anonymous(text, folder)[:_TEXT_CHARACTERS]
