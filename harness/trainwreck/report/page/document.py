"""Puts the page together."""

import base64
import hashlib
import json
import shlex
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from trainwreck.analysis.diagnosis import Diagnosis
from trainwreck.analysis.jobs import earlier_sentence
from trainwreck.analysis.next_step import next_step
from trainwreck.analysis.settings import settings_of
from trainwreck.analysis.strict_json import strict
from trainwreck.detectors.judge import Finding
from trainwreck.report.diagnosis_text import run_extent, run_name, verdict_sentence
from trainwreck.report.findings import finding_pointers, finding_scope, finding_steps
from trainwreck.report.page.curves import chart_data, layer_data, run_charts
from trainwreck.report.page.embedding import embedded, prose
from trainwreck.report.page.steps import step_data
from trainwreck.report.text import plain
from trainwreck.report.unchecked import check_counts, fold_unchecked, inapplicable
from trainwreck.run.model import Run
from trainwreck.version import __version__

# Shared among the runs. A point takes up to 20 bytes and a cell up to 11, so a page stays under 5 MB.
POINTS = 60_000
CELLS = 50_000
SAMPLE_BYTES = 2_500_000
LONGEST_EVIDENCE = 600
QUOTED_STEPS = ("step_before", "peak_step")  # a thinned curve keeps the figures that a finding gives there
MOST_MODELS = 3  # in the title
MOST_MARKS = 12  # of one finding
SHARED_SCRIPTS = ("words.js", "dom.js", "scales.js", "chart.js", "zoom.js")


def render_page(diagnosis: Diagnosis, runs: Sequence[Run], path: str | None) -> str:
    """`path` is what was diagnosed. A page without text has none."""
    data: list[dict[str, Any]] = []
    models = []  # a recording's folder is mostly called the same, so its models name it
    for verdict, run in zip(diagnosis.runs, runs, strict=False):
        findings = [finding for finding in diagnosis.findings if finding.run == verdict.run]
        inspect = shlex.join(["trainwreck", "inspect", *filter(None, [path]), "--run", str(verdict.run)])
        data.append(_run_data(run, findings, len(runs)) | {"inspect": inspect})
        if run.ranks:
            models.append(str(settings_of(run).get("model.name") or verdict.label))
    samples = (sample for run in data for step in run["steps"] for sample in step["samples"])
    return filled_template(
        "page.html",
        ["layers.js", "samples.js", "main.js"],
        data,
        has_text=any(sample["text"] or sample["tokens"] for sample in samples),
        title=", ".join(list(dict.fromkeys(models))[:MOST_MODELS]) or path or "Report without text",
        folder=path if models else None,
        diagnosis=diagnosis,
        summary=verdict_sentence(diagnosis),
        earlier=earlier_sentence(diagnosis.earlier_runs),
        gaps=fold_unchecked(diagnosis),
        counts=check_counts(diagnosis),
        absent=inapplicable(diagnosis),
    )


def filled_template(template: str, scripts: Sequence[str], data: Any, **values: Any) -> str:
    """The template extends `frame.html`, and the scripts read `data`."""
    script = "\n".join(map(_asset, [*SHARED_SCRIPTS, *scripts]))
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.loader = FunctionLoader(_asset)
    environment.filters |= {
        "plain": plain,
        "prose": prose,
        "scope": finding_scope,
        "pointers": finding_pointers,
        "next_step": next_step,
        "run_name": run_name,
        "extent": run_extent,
        "evidence": _evidence,
    }
    return environment.get_template(template).render(
        **values,
        version=__version__,
        data=embedded(data),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _run_data(run: Run, findings: Sequence[Finding], runs: int) -> dict[str, Any]:
    steps = step_data(run, findings, SAMPLE_BYTES // runs)
    marks = [
        {
            "step": int(finding.step),
            "others": [step for step in finding_steps(finding)[:MOST_MARKS] if step != finding.step],
            "detector": finding.detector,
            "severity": finding.severity,
        }
        for finding in findings
        if finding.step is not None
    ]
    named = [step for finding in findings for step in finding_steps(finding)[:MOST_MARKS]]
    named += [one.evidence[key] for one in findings for key in QUOTED_STEPS if key in one.evidence]
    named += [entry["step"] for entry in (*marks, *steps)]
    return {
        "recorded": bool(run.ranks),
        "marks": marks,
        "charts": chart_data(run_charts(run), POINTS // runs, keep=named),
        "layers": layer_data(run.layer_gradients, CELLS // runs),
        "steps": steps,
    }


def _evidence(value: Any) -> str:
    value = strict(value)
    text = f"{value:.6g}" if isinstance(value, float) else value
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    return plain(text if len(text) <= LONGEST_EVIDENCE else f"{text[:LONGEST_EVIDENCE]}…")


def _asset(name: str) -> str:
    return (files("trainwreck.report.page") / "assets" / name).read_text(encoding="utf-8")
