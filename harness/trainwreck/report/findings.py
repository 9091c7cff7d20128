"""A finding as text. Watched processes import this, so it needs only the standard library."""

from typing import TYPE_CHECKING

from trainwreck.analysis.next_step import next_step
from trainwreck.report.style import PLAIN, Style
from trainwreck.report.text import plain

if TYPE_CHECKING:
    from trainwreck.detectors.judge import Finding


def finding_text(finding: "Finding", command: str | None = None, style: Style = PLAIN, run: str = "") -> str:
    """`run` names the finding's run, where there are several."""
    scope = ", ".join(filter(None, [finding_scope(finding), run]))
    severity = style.paint(finding.severity, finding.severity)
    lines = [f"{severity}  {style.paint(finding.detector, 'bold')}  ({scope})"]
    body = [*finding.message.split("\n"), *finding_pointers(finding)]
    if finding.fix:
        body += f"Fix: {finding.fix}".split("\n")
    lines += [style.fill(plain(line), "  ") for line in body if line.strip()]
    if following := next_step(finding, command):
        lines.append(f"  Next: {plain(following)}")  # a command that is wrapped cannot be pasted
    return "\n".join([*lines, style.fill(f"More: trainwreck explain {finding.detector}", "  ")])


def finding_scope(finding: "Finding") -> str:
    """`labels, from step 1, rank 0`, or `data, from step 6, clearest at step 21`."""
    parts: list[str] = [finding.family or finding.kind]
    if steps := finding_steps(finding):
        parts.append(f"from step {steps[0]}")
        if steps[0] != finding.step:
            parts.append(f"clearest at step {finding.step}")
    if finding.rank is not None:
        parts.append(f"rank {finding.rank}")
    return ", ".join(parts)


def finding_steps(finding: "Finding") -> list[int]:
    """In order: the step that the finding points at, and the others at which it saw the same."""
    if finding.step is None:
        return []
    others = (step for key in ("other_steps", "spike_steps") for step in finding.evidence.get(key) or ())
    return sorted({int(finding.step), *map(int, others)})


def finding_pointers(finding: "Finding") -> list[str]:
    """The line of the user's code and the argument to change, where they are known."""
    lines = []
    if at := finding.location:
        code = f": {at.text}" if at.text else ""
        lines.append(f"{'Called at' if at.is_only_the_call else 'At'}: {at.file}:{at.line}{code}")
    return lines + ([f"Setting: {finding.setting}"] if finding.setting else [])
