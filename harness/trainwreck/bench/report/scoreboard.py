"""The tables that set the tools side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

from trainwreck.bench.case import LiesIn
from trainwreck.bench.peers.registry import EVIDENCE, evidence_of
from trainwreck.bench.report.markdown import quoted
from trainwreck.bench.report.wording import NOT_MEASURED, Table, marked
from trainwreck.bench.results import OUR_LOG_READER, OUR_TOOL, CaseResult, Results, ToolScore

BIAS = "Our detectors were developed on these cases and controls, and the other tools were not."
LEGEND = (
    "`cause`: caught, and the cause named. `caught`: an alarm that `fixed` does not get. `miss`: neither. "
    "`quiet`: a healthy run with no alarm. `!`: a false alarm on the healthy arm. "
    "`n/a` and `error`: the tool could not run, which is no miss."
)
TIME = (
    "Time is the CPU time of the healthy runs under the tool, over that with nothing attached; for a tool that "
    "only reads, its time on one run's log. A run is changed where its outcome or a curve differs from the plain one."
)
_LISTED = 4


def has_scoreboard(results: Results) -> bool:
    return len(results.tools) > 1


def ranked(results: Results) -> list[str]:
    """By the evidence that they get. In each group ours is first, since it does not compete on equal terms."""

    def place(tool: str) -> tuple[int, bool, int, str]:
        is_ours = tool in (OUR_TOOL, OUR_LOG_READER)
        return EVIDENCE.index(evidence_of(tool)), not is_ours, -results.tools[tool].caught, tool.lower()

    return sorted(results.tools, key=place)


def totals_table(results: Results) -> Table:
    headings = ["Tool", "Evidence", "Caught", "Cause named", "Median delay", "False alarms"]
    headings += ["Could not run", "Time", "Changed the run"]
    rows = []
    for tool in ranked(results):
        totals = results.tools[tool]
        scores = [case.tools[tool] for case in results.everything if tool in case.tools]
        changes = [score.changed_run for score in scores if score.changed_run is not None]
        rows.append(
            [
                tool,
                evidence_of(tool),
                f"{totals.caught} of {totals.cases}",
                f"{totals.cause_named} of {totals.cases}",
                NOT_MEASURED if totals.median_delay is None else f"{totals.median_delay:g}",
                f"{totals.false_alarms} in {totals.clean_runs}",
                f"{sum(score.status != 'ran' for score in scores)} of {len(scores)}",
                _time(scores),
                f"{sum(changes)} of {len(changes)}" if changes else NOT_MEASURED,
            ]
        )
    return headings, rows


def place_table(results: Results, places: Mapping[str, str | None]) -> Table:
    """The cases that each tool caught, by where the fault lies. `places` has that for each id."""

    def caught(tool: str, place: str) -> str:
        cases = [case for case in results.cases if case.bites and places.get(case.id) == place]
        scores = [score for case in cases if (score := case.tools.get(tool)) and score.status == "ran"]
        return f"{sum(bool(score.caught) for score in scores)} of {len(scores)}" if scores else NOT_MEASURED

    rows = [[tool, *(caught(tool, place) for place in get_args(LiesIn))] for tool in ranked(results)]
    return ["Caught, where the fault lies in the", *get_args(LiesIn)], rows


def matrix(results: Results) -> Table:
    """A row for each case and control, which starts with its id."""
    tools = ranked(results)
    rows = [[case.id, *(_cell(case, tool) for tool in tools)] for case in results.everything]
    return ["Case", *tools], rows


def reasons_table(results: Results) -> Table:
    """Why a tool could not run. A reason that many cases share gives their number alone."""
    ids = defaultdict(list)
    for tool in ranked(results):
        for case in results.everything:
            if (score := case.tools.get(tool)) and score.reason:
                ids[tool, score.reason].append(case.id)
    rows = [
        [
            tool,
            ", ".join(names) if len(names) <= _LISTED else f"{len(names)} cases and controls",
            quoted(reason),
        ]
        for (tool, reason), names in ids.items()
    ]
    return ["Tool", "Could not run on", "Because"], rows


def alarms_table(case: CaseResult) -> Table:
    rows = [
        [tool, alarm.arm, alarm.kind, alarm.text, alarm.cause or ""]
        for tool, score in case.tools.items()
        for alarm in score.alarms
    ]
    return ["Tool", "Arm", "Alarm", "It said", "Taken as the cause"], rows


def _cell(case: CaseResult, tool: str) -> str:
    score = case.tools.get(tool)
    if score is None or score.status != "ran":
        return "error" if score and score.status == "error" else "n/a"
    if not case.bites:
        return marked("!", False) if score.false_alarms else "quiet"
    mark = " !" if score.false_alarms else ""
    if not score.caught:
        return f"miss{mark}"
    return marked(f"cause{mark}" if score.cause_named else f"caught{mark}", True)


def _time(scores: Sequence[ToolScore]) -> str:
    if plain := sum(score.plain_seconds or 0 for score in scores):
        return f"{sum(score.seconds or 0 for score in scores if score.plain_seconds) / plain:.2f}x"
    read = [score.seconds / score.clean_runs for score in scores if score.seconds and score.clean_runs]
    return f"{1000 * sum(read) / len(read):.1f} ms" if read else NOT_MEASURED
