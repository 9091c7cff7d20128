"""The generated parts of docs/tasks.md and docs/solvers.md."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from tools.tasks.committed import CHECKS, Graded, Solver
from trainwreck.bench.case import LiesIn
from trainwreck.bench.report import markdown
from trainwreck.bench.report.wording import NOT_MEASURED

Score = Callable[[Sequence[Graded]], list[bool]]
_Z_OF_95 = 1.96


def repaired(grades: Sequence[Graded]) -> list[bool]:
    return [bool(one.reward) for one in grades if one.mode == "complaint"]


def pairs(grades: Sequence[Graded]) -> list[tuple[Graded, Graded]]:
    """The faulty project, then its twin."""
    by_task = {one.task: one for one in grades}
    return [
        (one, by_task[one.twin]) for one in grades if not one.healthy and one.twin in by_task and one.twin
    ]


def judged_rightly(grades: Sequence[Graded]) -> list[bool]:
    return [all(one.called_healthy == one.healthy for one in pair) for pair in pairs(grades)]


def judged_and_repaired(grades: Sequence[Graded]) -> list[bool]:
    return [all(one.reward for one in pair) for pair in pairs(grades)]


def false_alarms(grades: Sequence[Graded]) -> list[bool]:
    return [one.called_healthy is False for one in grades if one.healthy]


SCORES: dict[str, Score] = {
    "Pairs judged rightly": judged_rightly,
    "Pairs judged rightly and repaired": judged_and_repaired,
    "Healthy twins called faulty": false_alarms,
    "Complaints repaired": repaired,
}


def interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    middle = (hits + _Z_OF_95**2 / 2) / (count + _Z_OF_95**2)
    half = _Z_OF_95 * math.sqrt(hits * (count - hits) / count + _Z_OF_95**2 / 4) / (count + _Z_OF_95**2)
    return max(0.0, middle - half), min(1.0, middle + half)


def scoreboard_block(solvers: Sequence[Solver]) -> str:
    totals = [
        [one.about.title, *(_with_interval(score(one.grades)) for score in SCORES.values())]
        for one in solvers
    ]
    parts = [
        markdown.table(["Solver", *SCORES], totals),
        "In brackets is Wilson's 95% interval. From `nox -s tasks -- --solvers`.",
        "## By where the fault lies",
    ]
    for title, score in SCORES.items():
        places = [place for place in get_args(LiesIn) if any(score(_lying_in(one, place)) for one in solvers)]
        rows = [
            [one.about.title, *(_count(score(_lying_in(one, place))) for place in places)] for one in solvers
        ]
        parts.append(markdown.table([title, *places], rows))
    cases = sorted({(one.case, one.lies_in or "") for solver in solvers for one in solver.grades})
    each = [
        [f"[{case}](../cases/{case}/README.md)", place, *(_on_one_case(solver, case) for solver in solvers)]
        for case, place in cases
    ]
    methods = [
        [
            f"`{one.name}`",
            one.about.title,
            " ".join(one.about.method.split()),
            "yes" if one.about.model_written else "no",
        ]
        for one in solvers
    ]
    return "\n\n".join(
        [
            *parts,
            "## The solvers",
            markdown.table(["Folder", "Solver", "Method", "Patches and verdicts are model-written"], methods),
            "## Each case",
            "A cell gives the audit, and then the complaint. `judged` means right verdicts, and no repair.",
            markdown.table(["Case", "Lies in", *(f"`{one.name}`" for one in solvers)], each),
        ]
    )


def solvers_sentence(solvers: Sequence[Solver]) -> str:
    rows = [
        [one.about.title, _count(judged_rightly(one.grades)), _count(repaired(one.grades))] for one in solvers
    ]
    return (
        "The cases also export as [tasks for language models](docs/tasks.md). In a pair, a faulty project and "
        "a healthy one have the same code. [The solvers' scores](docs/solvers.md) have the method and the "
        "uncertainty.\n\n" + markdown.table(["Solver", "Pairs judged rightly", "Complaints repaired"], rows)
    )


def checks_block(checkout: Path) -> str:
    checks = json.loads((checkout / CHECKS).read_bytes())
    tasks = checks["tasks"].values()
    by_kind: dict[tuple[int, str], list[bool]] = defaultdict(list)
    for task in tasks:
        for name, tried in task["trials"].items():
            by_kind[tried["earns"], name.partition(":")[0]].append(tried["reward"] == tried["earns"])
    rows = [
        [kind.capitalize(), str(earns), _count(right)]
        for (earns, kind), right in sorted(by_kind.items(), reverse=True)
    ]
    longest = max(tried["seconds"] for task in tasks for tried in task["trials"].values())
    return (
        f"{len({task['case'] for task in tasks})} cases export as {len(tasks)} tasks, and "
        f"{sum(task['healthy'] for task in tasks)} of the cases have a twin.\n\n"
        f"{markdown.table(['Handed in', 'Must earn', 'Did so'], rows)}\n\n"
        f"The longest grading took {longest:.0f} s, without the libraries' import. "
        f"From `nox -s tasks` on {checks['hardware']}."
    )


def _lying_in(solver: Solver, place: str) -> list[Graded]:
    return [one for one in solver.grades if one.lies_in == place]


def _count(results: Sequence[bool]) -> str:
    return f"{sum(results)} of {len(results)}" if results else NOT_MEASURED


def _with_interval(results: Sequence[bool]) -> str:
    if not results:
        return NOT_MEASURED
    low, high = interval(sum(results), len(results))
    return f"{_count(results)} ({low:.0%} to {high:.0%})"


def _on_one_case(solver: Solver, case: str) -> str:
    grades = [one for one in solver.grades if one.case == case]
    audit = NOT_MEASURED
    for faulty, twin in pairs(grades):
        slips = ["missed"] * (faulty.called_healthy is not False) + ["false alarm"] * (
            twin.called_healthy is not True
        )
        audit = " and ".join(slips) or ("repaired" if faulty.reward and twin.reward else "judged")
    complaint = next(("repaired" if done else "failed" for done in repaired(grades)), NOT_MEASURED)
    return f"{audit}; {complaint}"
