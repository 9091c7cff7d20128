"""The answer of `trainwreck why`, for the terminal."""

from trainwreck.report.style import PLAIN, Style
from trainwreck.report.text import counted, figure, plain
from trainwreck.why.advice import Edit
from trainwreck.why.answer import Answer, Tried
from trainwreck.why.changes import CHANGES
from trainwreck.why.course import Course

_COLOURS = {"explained": "clean", "unexplained": "findings", "no-symptom": "clean"}


def why_text(answer: Answer, style: Style = PLAIN) -> str:
    blocks = [
        [*_symptoms(answer, style), *_table(answer, style)],
        _not_tried(answer, style),
        _causes(answer, style),
        [style.fill(plain(note)) for note in (*answer.notes, answer.shortfall) if note],
        [f"{style.paint(answer.verdict, _COLOURS[answer.verdict])}: {_conclusion(answer)}"],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def change_name(change: str, factor: float | None) -> str:
    if factor is None or factor == 1:
        return change
    if factor == 0:
        return "untrained"
    return f"{change} /{1 / factor:,.0f}" if factor < 1 else f"{change} x{factor:,.0f}"


def course_text(course: Course) -> str:
    return f"{figure(course.start)} to {figure(course.end)}"


def _symptoms(answer: Answer, style: Style) -> list[str]:
    shown = [] if answer.verdict == "no-symptom" else answer.symptoms[:1]
    return [style.fill(plain(symptom.message)) for symptom in shown]


def _table(answer: Answer, style: Style) -> list[str]:
    if not answer.experiments or answer.verdict == "no-symptom":
        return []
    again = f"and {course_text(answer.repeat)} when run again" if answer.repeat else ""
    rows = [_row(one) for one in answer.experiments]
    rows.append(("", "as it is", course_text(answer.plain), again))
    widths = [max(len(row[column]) for row in rows) for column in (1, 2)]
    return [
        f"{style.paint(mark.ljust(7), 'clean' if mark == 'helps' else 'dim')}   "
        f"{name.ljust(widths[0])}   {course.ljust(widths[1])}   {plain(remark)}".rstrip()
        for mark, name, course, remark in rows
    ]


def _row(tried: Tried) -> tuple[str, str, str, str]:
    mark = "helps" if tried.helped else "no help"
    return mark, change_name(tried.change, tried.factor), course_text(tried.course), _remark(tried)


def _remark(tried: Tried) -> str:
    if not tried.helped:
        others = len(tried.factors_tried) - 1
        return f"{tried.reason}" + (f", and no cure at {counted(others, 'other rate')}" if others > 0 else "")
    left = f" (but still {', '.join(tried.alarms)})" if tried.alarms else ""
    return ", and ".join(map(_edit, tried.edits)) + left


def _edit(edit: Edit) -> str:
    return f"{edit.fix} at {edit.location.file}:{edit.location.line}" if edit.location else edit.fix


def _not_tried(answer: Answer, style: Style) -> list[str]:
    if answer.verdict == "no-symptom":
        return []
    by_reason: dict[str, list[str]] = {}
    for one in answer.not_tried:
        if one.applicable or answer.verdict == "unexplained":
            by_reason.setdefault(one.reason, []).append(one.change)
    lines = [f"Not tried: {', '.join(names)}, as {why.rstrip('.')}." for why, names in by_reason.items()]
    return [style.fill(plain(line)) for line in lines]


def _causes(answer: Answer, style: Style) -> list[str]:
    causes = [one for one in answer.findings if one.kind == "cause" and one.is_alarm]
    lines = [
        style.fill(plain(f"{one.detector}: {one.message.partition(chr(10))[0]}"), "  ") for one in causes
    ]
    return ["Also found, which `trainwreck check` shows in full:", *lines] if lines else []


def _conclusion(answer: Answer) -> str:
    if answer.verdict == "explained":
        return f"{answer.experiments[0].change} removes the symptom, and the model learns."
    if answer.verdict == "no-symptom":
        return _nothing_seen(answer)
    if answer.repeat:
        return "the symptom came in one run and not in the next, so no change gets the credit."
    if not answer.experiments:
        return "no change could be tried, so nothing is ruled out."
    ruled_out = [CHANGES[one.change].rules_out for one in answer.experiments if one.symptom_stays]
    still_open = [CHANGES[one.change].rules_out for one in answer.experiments if not one.symptom_stays]
    sentences = [
        f"no change was shown to help in {counted(answer.plain.steps, 'step')}.",
        ruled_out and f"The symptom stays, so the cause is not just {_either(ruled_out)}.",
        still_open and f"The cause may still be {_either(still_open)}: raise --steps to tell.",
        "Look at the labels and the loss next, with `trainwreck inspect`, or at a run that worked, with "
        "`trainwreck compare`.",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _nothing_seen(answer: Answer) -> str:
    seen = answer.plain
    if answer.shortfall:
        return "too little was seen to tell."
    course = f"the {seen.curve} goes from {course_text(seen)} in {counted(seen.steps, 'step')}"
    noisy = ", too noisily to show a trend" if answer.symptoms else ""
    return f"{course}{noisy}. If the trouble begins later, raise --steps."
