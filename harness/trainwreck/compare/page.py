"""The page that draws two runs on the same charts."""

from trainwreck.compare import text
from trainwreck.compare.result import RunComparison
from trainwreck.report.page.curves import chart_data
from trainwreck.report.page.document import POINTS, filled_template
from trainwreck.run.model import Run, Series

CHARTS = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}


def comparison_page(comparison: RunComparison, runs: list[tuple[Run, int]], names: list[str]) -> str:
    """`runs` holds the old and the new one, each with what is added to its steps."""
    found = [one for one in (comparison.first, comparison.beyond_rounding) if one]
    marks = [
        {"step": one.step, "others": [], "detector": f"{one.stage}: the runs part", "severity": "error"}
        for one in found
    ]
    charts: dict[str, dict[str, Series]] = {title: {} for title in CHARTS.values()}
    for which, (run, shift) in zip(("old", "new"), runs, strict=True):
        for name, title in CHARTS.items():
            charts[title][which] = Series(run.curve(name).steps + shift, run.curve(name).values)
    data = {"charts": chart_data(charts, POINTS, [one.step for one in found]), "marks": marks, "steps": []}
    has_text = comparison.first and comparison.first.stage == "data"
    values = {"comparison": comparison, "names": names, "words": text, "has_text": has_text}
    return filled_template("comparison.html", ["comparison.js"], data, **values)
