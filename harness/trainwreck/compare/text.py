"""A comparison of two runs, for the terminal. The page uses the same words."""

from trainwreck.compare.result import Difference, RunComparison
from trainwreck.report.style import PLAIN, Style
from trainwreck.report.table import aligned, setting_text
from trainwreck.report.text import counted, figure, plain

_STAGE_NAMES = {"weights": "starting weights", "forward": "forward pass"}  # where they are not as in the JSON
_HELD_OUT = {
    "better": "The new run is better, beyond noise.",
    "worse": "The new run is worse, beyond noise.",
    "alike": "That is within the noise.",
    "mixed": "That is a mean over several evaluation sets, which do not agree on the better run.",
    "other-rows": "The batches have other tokens or labels, so these cannot be compared.",
    "unknown": "Too little is known of its batches to say which run is better.",
}
TONES = {"same": "clean", "differs": "findings"}


def verdict_sentence(comparison: RunComparison) -> str:
    if first := comparison.first:
        return f"The runs part {place(first)}."
    if comparison.method == "distributions":
        alike = "alike" if comparison.verdict == "same" else "not alike"
        return f"The runs' figures are {alike} on the whole."
    if comparison.steps is None:
        return "The runs share no step."
    agree = f"The runs agree from step {comparison.steps[0]:,} to step {comparison.steps[1]:,}"
    return f"{agree}." if comparison.verdict == "same" else f"{agree}, and end differently."


def place(difference: Difference) -> str:
    return f"at step {difference.step:,}, in the {_STAGE_NAMES.get(difference.stage, difference.stage)}"


def outcome_sentences(comparison: RunComparison) -> list[str]:
    """Whether the change helped."""
    found = comparison.findings
    groups = {
        "Findings that are gone": found.gone,
        "New findings": found.new,
        "Findings in both runs": found.remaining,
        "Findings of the old run that could not be checked in the new": found.not_checked,
    }
    sentences = [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]
    if held := comparison.held_out:
        losses = (
            f"{figure(held.old)} at step {held.steps[0]:,} of the old run, and "
            f"{figure(held.new)} at step {held.steps[1]:,} of the new"
        )
        rows = f" on the same {counted(held.batches, 'batch', 'batches')}" if held.batches else ""
        sentences.append(f"The held-out loss{rows} is {losses}. {_HELD_OUT[held.verdict]}")
    return sentences


def tables(comparison: RunComparison) -> dict[str, list[list[str]]]:
    """The rows of each, with its headings first."""
    settings = [
        [plain(one.name), setting_text(one.old), setting_text(one.new)] for one in comparison.settings
    ]
    medians = [
        [one.name, figure(one.old), figure(one.new), "differs" if one.differs else "alike"]
        for one in comparison.distributions
    ]
    found = {"settings": [["Setting", "old", "new"], *settings]} if settings else {}
    return found | ({"distributions": [["Median", "old", "new", ""], *medians]} if medians else {})


def comparison_text(comparison: RunComparison, style: Style = PLAIN) -> str:
    verdict = style.paint(comparison.verdict, TONES[comparison.verdict])
    blocks = [[f"{verdict}  {verdict_sentence(comparison)}", *_details(comparison.first, style)]]
    if later := comparison.beyond_rounding:
        blocks.append([f"Beyond rounding, they part {place(later)}.", *_details(later, style)])
    blocks.append(list(map(style.fill, outcome_sentences(comparison))))
    if not comparison.settings:
        blocks.append(["No recorded setting differs."])
    for headings, *rows in map(aligned, tables(comparison).values()):
        blocks.append([style.paint(headings, "bold"), *rows])
    blocks.append([style.fill(plain(note)) for note in comparison.notes])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _details(difference: Difference | None, style: Style) -> list[str]:
    return [style.fill(plain(line), "  ") for line in difference.message.split("\n")] if difference else []
