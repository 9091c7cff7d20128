"""The cells and sentences that every view of the results shares."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import get_args

from trainwreck.bench.case import BROKEN, LiesIn
from trainwreck.bench.results import OUR_TOOL, CaseResult, Environment, Results
from trainwreck.report.text import counted

NOT_MEASURED = "-"
BIAS = "The detectors were developed on these cases and controls."
_HARMS = {
    "model": "The harm is to the model, and a longer run does not undo it.",
    "transient": "The harm is transient: it fades as training goes on.",
    "log": "The harm is to the logged figures, and not to the model.",
}
_OF_A_CONTROL = {"reproduced": "learns", "not-reproduced": "does not learn"}
_OF_A_FIXED_BUG = {"fixed-upstream": "gone", "not-reproduced": "is back"}


Table = tuple[list[str], list[list[str]]]  # the headings and the rows


class Cell(str):
    """Text that is shown as good or as bad news, where a view has colours."""

    is_good: bool


def marked(text: str, is_good: bool) -> Cell:
    cell = Cell(text)
    cell.is_good = is_good
    return cell


def tone(text: str) -> str:
    return ("good" if text.is_good else "bad") if isinstance(text, Cell) else ""


def score_table(cases: Sequence[CaseResult]) -> Table:
    """A row for each case, which starts with its id. Admission shows where it was judged."""
    headings = ["Case", "Reproduced", "Fixed", "Caught", "Cause named", "Found by", "Delay", "False alarms"]
    rows = [[case.id, *_outcome_cells(case), *_tool_cells(case)] for case in cases]
    optional = {
        "First try": [case.first_try.result if case.first_try else NOT_MEASURED for case in cases],
        "Admitted": [admitted_cell(case) for case in cases],
    }
    for heading, cells in optional.items():
        if set(cells) - {NOT_MEASURED}:
            headings.append(heading)
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    return headings, rows


def control_table(controls: Sequence[CaseResult]) -> Table:
    rows = [[control.id, _outcome_cells(control)[0], _tool_cells(control)[-1]] for control in controls]
    return ["Control", "Learns", "False alarms"], rows


def score_tables(results: Results) -> list[Table]:
    """The table of the cases and that of the controls, where there are any."""
    return [table for table in (score_table(results.cases), control_table(results.controls)) if table[1]]


def place_table(cases: Sequence[CaseResult], scored: Mapping[str, CaseResult] | None = None) -> Table:
    """The scores by where the fault lies. `scored` has the result that counts for each id, where that is another."""
    if scored is None:
        cases = [case for case in cases if case.bites]
        scored = {case.id: case for case in cases}
    rows = []
    for place in get_args(LiesIn):
        if not (here := [case for case in cases if case.lies_in == place]):
            continue
        scores = [scored[case.id].tools[OUR_TOOL] for case in here if case.id in scored]
        tries = [case.first_try.result for case in here if case.first_try]
        first = f"{tries.count('named')} of {len(tries)}" if tries else NOT_MEASURED
        caught, named = sum(bool(one.caught) for one in scores), sum(bool(one.cause_named) for one in scores)
        rows.append([f"`{place}`", first, f"{caught} of {len(here)}", f"{named} of {len(here)}"])
    return ["The fault lies in", "Cause named on the first try", "Caught", "Cause named"], rows


def arm_table(case: CaseResult) -> Table:
    rows = []
    for name, arm in case.arms.items():
        runs = case.finished(name)
        met = f"{sum(bool(run.met) for run in runs)}/{len(runs)}" if runs else NOT_MEASURED
        alarms = Counter(detector for run in runs for detector in run.alarms)
        found = [f"`{kind}`" + (f" ({n}/{len(runs)})" if n < len(runs) else "") for kind, n in alarms.items()]
        findings = ", ".join(found) or ("none" if runs else NOT_MEASURED)
        rows.append([f"`{name}`", arm.about, summary([run.outcome for run in runs]), met, findings])
    return ["Arm", "What it does", "Outcome", "Meets the bound", "Findings"], rows


def figure_table(case: CaseResult) -> Table:
    """A row for each figure that the script wrote besides its outcome."""
    rows = []
    for name in dict.fromkeys(name for run in case.runs for name in run.figures):
        by_arm = [
            [run.figures[name] for run in case.finished(arm) if name in run.figures] for arm in case.arms
        ]
        rows.append([name.replace("_", " "), *map(summary, by_arm)])
    return ["Figure", *(f"`{arm}`" for arm in case.arms)], rows


def outcome_sentence(case: CaseResult) -> str:
    over = f" Each cell gives the median of {case.seeds} seeds, then their range." if case.seeds > 1 else ""
    text = f"Outcome: {case.measure.rstrip('.')}. A healthy run has {case.bound}.{over}"
    if case.is_gone:
        releases = ", ".join(case.bites_on)
        text += f" The bug reproduces on `{releases}`, so on these releases every arm should be healthy."
    return text


def admitted_cell(case: CaseResult) -> str:
    return yes_no(case.admission.admitted if case.admission else None)


def admission_sentence(case: CaseResult) -> str | None:
    if (admission := case.admission) is None:
        return None
    if not admission.admitted:
        return f"Not admitted: {admission.reason}."
    return (
        f"Admitted: every arm behaves as declared on {case.seeds} seeds of {case.seeds}, and the gap between "
        f"`broken` and `fixed` ({number(admission.gap)}) is wider than the spread within them "
        f"({number(admission.spread)})."
    )


def labels_sentence(case: CaseResult) -> str | None:
    sentences = []
    if case.harm:
        sentences.append(_HARMS[case.harm])
    if case.reported is not None:
        told = "a run that failed" if case.reported else "the mechanism, and of no run that failed"
        sentences.append(f"The source tells of {told}.")
    if tried := case.first_try:
        sentences.append(f"First try: {tried.result}, with the detectors of commit `{tried.commit[:7]}`.")
    return " ".join(sentences) or None


def totals_sentence(results: Results) -> str:
    sentences = []
    if biting := [case for case in results.cases if case.has_fault]:
        sentences.append(f"Reproduced and fixed: {_as_declared(biting, 'case')}.")
    if gone := [case for case in results.cases if case.is_gone]:
        sentences.append(f"Fixed upstream, and gone here: {_as_declared(gone, 'bug')}.")
    if results.controls:
        sentences.append(f"Healthy and learning: {_as_declared(results.controls, 'control')}.")
    if ours := results.tools.get(OUR_TOOL):
        if ours.cases:
            sentences.append(f"Caught: {ours.caught} of {ours.cases}.")
            sentences.append(f"Cause named: {ours.cause_named} of {ours.cases}.")
        if ours.clean_runs:
            sentences.append(
                f"False alarms: {ours.false_alarms} in {counted(ours.clean_runs, 'healthy run')}."
            )
        if ours.median_delay is not None:
            sentences.append(f"Median delay: {steps(ours.median_delay)}.")
    return " ".join(sentences) or "No case was run."


def status_word(case: CaseResult) -> str:
    """A control and a fixed bug reproduce no failure, so their statuses read otherwise."""
    words = _OF_A_CONTROL if case.is_control else _OF_A_FIXED_BUG if case.is_gone else {}
    if case.is_gone and case.status == "not-reproduced" and case.as_declared(BROKEN) == case.seeds:
        return case.status  # it is another arm that failed
    return words.get(case.status, case.status)


def steps(count: float) -> str:
    return f"{count:g} {'step' if count == 1 else 'steps'}"


def cost_sentence(environment: Environment) -> str:
    text = f"Wall time {environment.seconds:.0f} s, peak memory {environment.peak_memory_mb / 1000:.1f} GB"
    kept = environment.reused_runs
    return f"{text}, with {counted(kept, 'run')} kept from before." if kept else f"{text}."


def provenance_sentence(environment: Environment) -> str:
    shown = ("torch", "transformers", "trl", "peft")
    versions = [f"{name} {version}" for name, version in environment.versions.items() if name in shown]
    return f"From `{environment.command}` on {environment.hardware}; {', '.join(versions)}."


def number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _as_declared(cases: Sequence[CaseResult], noun: str) -> str:
    others = Counter(status_word(case) for case in cases if not case.behaved)
    text = f"{len(cases) - others.total()} of {counted(len(cases), noun)}"
    return f"{text} ({', '.join(f'{status}: {n}' for status, n in others.items())})" if others else text


def summary(values: Sequence[float | None]) -> str:
    finite = [value for value in values if value is not None]
    if not finite:
        return number(None) if values else NOT_MEASURED
    low, high = number(min(finite)), number(max(finite))
    text = low if low == high else f"{number(median(finite))} ({low} to {high})"
    return text if len(finite) == len(values) else f"{text}; {len(values) - len(finite)} not finite"


def _outcome_cells(case: CaseResult) -> list[str]:
    if not case.ran:
        return [marked(case.status, False), NOT_MEASURED]
    counts = [case.as_declared(arm) for arm in (BROKEN, case.healthy_arm) if arm in case.arms]
    texts = [f"{count}/{case.seeds}" for count in counts]
    if case.is_gone:
        texts[0] = "gone" if counts[0] == case.seeds else "is back"
    return [marked(text, count == case.seeds) for text, count in zip(texts, counts, strict=True)]


def _tool_cells(case: CaseResult) -> list[str]:
    score = case.tools[OUR_TOOL]
    false_alarms = marked(f"{score.false_alarms}/{score.clean_runs}", not score.false_alarms)
    return [
        yes_no(score.caught),
        yes_no(score.cause_named),
        ", ".join(score.found_by) or NOT_MEASURED,
        NOT_MEASURED if score.delay is None else f"{score.delay:g}",
        false_alarms if score.status == "ran" else NOT_MEASURED,
    ]


def yes_no(answer: bool | None) -> str:
    return NOT_MEASURED if answer is None else marked("yes" if answer else "no", answer)
