"""A comparison of two results, for a terminal and for a pull request."""

from collections import Counter

from trainwreck.bench.comparison import Comparison
from trainwreck.bench.report import markdown
from trainwreck.bench.results import GENERATOR, Results
from trainwreck.report.text import counted, plain

_NAMES_SHOWN = 5


def comparison_text(comparison: Comparison) -> str:
    lines = [
        f"{change.weight:<12} {change.case}: {change.what}" + (f" ({change.detail})" if change.detail else "")
        for change in comparison.changes
    ]
    lines += [f"{'version':<12} {name}: {old}, now {new}" for name, old, new in _versions(comparison)]
    lines += [_scope(comparison), _headline(comparison)]
    return "\n".join(map(plain, lines))


def comparison_markdown(comparison: Comparison) -> str:
    changes = [
        [
            f"**{change.weight}**" if change.weight == "regression" else change.weight,
            markdown.quoted(change.case),
            change.what,
            markdown.quoted(change.detail),
        ]
        for change in comparison.changes
    ]
    versions = [list(map(markdown.quoted, row)) for row in _versions(comparison)]
    runs = [["Old", *_run(comparison.old)], ["New", *_run(comparison.new)]]
    parts = [
        f"<!-- {GENERATOR} -->\n### trainwreck: {_headline(comparison)}",
        markdown.inert(_scope(comparison)),
        markdown.table(["", "Case", "Change", "Detail"], changes) if changes else None,
        markdown.table(["Version of", "Old", "New"], versions) if versions else None,
        markdown.table(["", "Suite", "Command", "Hardware"], runs),
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def _headline(comparison: Comparison) -> str:
    weights = Counter(change.weight for change in comparison.changes)
    text = counted(weights["regression"], "regression") if comparison.regressed else "No regression"
    return (
        f"{text}, {counted(weights['improvement'], 'improvement')}." if weights["improvement"] else f"{text}."
    )


def _scope(comparison: Comparison) -> str:
    text = f"Compared: {len(comparison.compared)} of the cases and controls."
    if unlike := comparison.unlike_revisions:
        text += (
            f" For {unlike} of them an edit to the script would not show, because the two results are from"
            " releases of trainwreck that compute revisions differently."
        )
    if absent := comparison.not_run:
        more = f" and {len(absent) - _NAMES_SHOWN} more" if len(absent) > _NAMES_SHOWN else ""
        text += f" Only in the old results: {', '.join(absent[:_NAMES_SHOWN])}{more}."
    return text


def _versions(comparison: Comparison) -> list[list[str]]:
    return [[name, old or "none", new or "none"] for name, (old, new) in sorted(comparison.versions.items())]


def _run(results: Results) -> list[str]:
    return list(
        map(markdown.quoted, (results.suite, results.environment.command, results.environment.hardware))
    )
