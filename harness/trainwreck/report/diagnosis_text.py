"""A diagnosis for the terminal: the findings, then what we could not see, then the verdict."""

from collections import Counter

from trainwreck.analysis.diagnosis import Diagnosis, RunVerdict
from trainwreck.analysis.jobs import earlier_sentence
from trainwreck.report.findings import finding_text
from trainwreck.report.style import PLAIN, Style
from trainwreck.report.text import counted, plain
from trainwreck.report.unchecked import check_counts, fold_unchecked


def diagnosis_text(diagnosis: Diagnosis, style: Style = PLAIN, *, counts: bool = True) -> str:
    several = len(diagnosis.runs) > 1
    names = {run.run: _short_name(run) for run in diagnosis.runs if several}
    blocks = [
        finding_text(one, diagnosis.command, style, names.get(one.run, "")) for one in diagnosis.findings
    ]
    if several:
        blocks.append("\n".join(_run_line(run, style) for run in diagnosis.runs))
    elif diagnosis.runs and (remarks := diagnosis.runs[0].remarks):
        blocks.append(style.fill(f"How the log was read: {plain('; '.join(remarks))}."))
    blocks.append("\n".join(style.fill(f"Bug in trainwreck: {plain(fault)}") for fault in diagnosis.faults))
    blocks.append("\n".join(_coverage(diagnosis, style, counts)))
    blocks.append(style.fill(earlier_sentence(diagnosis.earlier_runs) or ""))
    blocks.append(f"{style.paint(diagnosis.verdict, diagnosis.verdict)}: {verdict_sentence(diagnosis)}")
    return "\n\n".join(block for block in blocks if block)


def verdict_sentence(diagnosis: Diagnosis) -> str:
    """What follows the verdict: `1 error and 2 warnings in 400 steps on 2 ranks.`"""
    runs = diagnosis.runs
    if not runs:
        return "no training was seen."
    extent = run_extent(runs[0]) if len(runs) == 1 else _several(runs)
    if diagnosis.verdict == "undecided" and diagnosis.passed:
        return f"no warning or error in {extent}, but too much went unseen to call it clean."
    if diagnosis.verdict == "undecided":
        return f"no detector had enough evidence in {extent}."
    tally = Counter(finding.severity for finding in diagnosis.findings)
    if diagnosis.verdict == "findings":
        found = [counted(tally[kind], kind) for kind in ("error", "warning", "note") if tally[kind]]
        return f"{', '.join(found)} in {extent}."
    undecided = [run for run in runs if run.verdict == "undecided"]
    caveat = f" {_several(undecided)} had too little evidence." if undecided else ""
    return f"no warning or error in {extent}.{caveat}"


def _several(runs: list[RunVerdict]) -> str:
    kinds = Counter("saved model" if run.source == "model" else "run" for run in runs)
    return " and ".join(counted(count, kind) for kind, count in kinds.items())


def run_name(run: RunVerdict) -> str:
    if run.source == "model":
        return plain(run.label)
    number = f"run {run.run}"
    return number if run.label in ("", number) else f"{number}: {plain(run.label)}"


def _short_name(run: RunVerdict) -> str:
    return run_name(run).removesuffix(plain(f" ({'; '.join(run.remarks)})"))


def run_extent(run: RunVerdict) -> str:
    if run.source == "model":
        return "a saved model"
    steps = counted(run.last_step, "step")
    return f"{steps} on {run.ranks} ranks" if run.ranks and run.ranks > 1 else steps


def _run_line(run: RunVerdict, style: Style) -> str:
    verdict = style.paint(run.verdict.ljust(len("undecided")), run.verdict)
    return f"{verdict}  {run_name(run)} ({run_extent(run)})"


def _coverage(diagnosis: Diagnosis, style: Style, counts: bool) -> list[str]:
    lines = [style.fill(f"{gap.what}: {gap.reason}", "  ") for gap in fold_unchecked(diagnosis)]
    if lines:
        lines.insert(0, "Could not see:")
    if counts and (sentence := check_counts(diagnosis)):
        lines.append(style.paint(f"{sentence} --json and --html name them.", "dim"))
    return lines
