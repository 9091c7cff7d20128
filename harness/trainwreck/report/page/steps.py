"""The samples that the page carries: those of the most suspect steps, while its bytes last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainwreck.analysis.inspection import inspect_step
from trainwreck.analysis.step_samples import is_costly
from trainwreck.analysis.strict_json import strict
from trainwreck.analysis.suspect_steps import suspicions
from trainwreck.detectors.judge import Finding
from trainwreck.report.findings import finding_steps
from trainwreck.report.inspection_text import sample_facts, sample_name, step_facts
from trainwreck.report.page.embedding import embedded
from trainwreck.report.text import plain
from trainwreck.run.model import Run
from trainwreck.run.samples import Sample

MOST_STEPS = 120
FEWEST_STEPS = 16  # no step may take so many bytes that fewer than these fit
MOST_STEPS_OF_A_FINDING = 4  # so that the next finding's step still fits
SUSPECT_SIGMAS = 5
MOST_TOKENS = 4096
MOST_CHARACTERS = 4 * MOST_TOKENS
ABOUT_ROWS = ("data", "labels")  # the other families list rows only to say what the batch held
ABOUT_TOKENS = ("labels", "tokenizer")  # families of faults that can lie in one space


def step_data(run: Run, findings: Sequence[Finding], budget: int) -> list[dict[str, Any]]:
    """The steps that findings point at, then those that stand out most, in at most `budget` bytes."""
    kept = set(run.batches.steps())
    if not kept:
        return []
    ordered = sorted(findings, key=lambda finding: (not finding.is_alarm, "rows" not in finding.evidence))
    pointed_at = [
        step
        for finding in ordered
        for step in (finding.step, *finding_steps(finding)[:MOST_STEPS_OF_A_FINDING])
        if step is not None and step in kept
    ]
    allowance = budget // min(len(kept), FEWEST_STEPS)
    ranked = suspicions(run, MOST_STEPS)
    # Some step always ranks first, but a clean run has no suspects.
    is_failing = any(finding.is_alarm for finding in findings)
    steps = []
    for step in dict.fromkeys([*pointed_at, *ranked]):
        data = _step(run, int(step), allowance, findings)
        data["suspect"] = is_failing and (step in pointed_at or ranked[step] >= SUSPECT_SIGMAS)
        budget -= len(embedded(data))
        if budget < 0:
            break
        steps.append(data)
    return steps


def _step(run: Run, step: int, allowance: int, findings: Sequence[Finding]) -> dict[str, Any]:
    inspection = inspect_step(run, step)
    samples: list[dict[str, Any]] = []
    blamed = [(sample, _naming(sample, step, findings)) for sample in inspection.samples]
    for sample, naming in sorted(blamed, key=lambda pair: not pair[1]):
        data = _sample(sample, inspection.costly_above)
        if naming:
            data["namedBy"] = [{"detector": one.detector, "severity": one.severity} for one in naming]
            data["showTokens"] = any(one.family in ABOUT_TOKENS for one in naming)
        allowance -= len(embedded(data))
        if allowance < 0 and samples:
            break
        samples.append(data)
    return {
        "step": step,
        "facts": step_facts(inspection),
        "costlyAbove": inspection.costly_above,
        "samples": samples,
        "leftOut": len(inspection.samples) - len(samples),
    }


def _naming(sample: Sample, step: int, findings: Sequence[Finding]) -> list[Finding]:
    """The findings that are about this sample. One with no label holds none of the loss, so it would come last."""
    return [
        finding
        for finding in findings
        if (finding.family in ABOUT_ROWS and sample.row in _rows(finding))
        or (finding.family == "labels" and finding.step == step and sample.supervised_tokens == 0)
    ]


def _rows(finding: Finding) -> list[int]:
    given = (finding.evidence.get(key) for key in ("rows", "other_rows"))
    return [row for rows in given if isinstance(rows, list | tuple) for row in rows]  # some only count them


def _sample(sample: Sample, costly_above: float) -> dict[str, Any]:
    facts = sample_facts(sample)
    start = _costliest_window(sample, costly_above)
    tokens = sample.tokens[start : start + MOST_TOKENS]
    if len(tokens) < len(sample.tokens):
        facts.append(
            f"Only the part with the highest loss is shown: tokens {start + 1:,} to {start + len(tokens):,}."
        )
    return {
        "name": sample_name(sample),
        "share": sample.share and round(sample.share, 4),
        "facts": facts,
        "text": None if tokens or sample.text is None else plain(sample.text[:MOST_CHARACTERS]),
        "tokens": [plain(token.text) for token in tokens],
        "losses": strict([None if token.loss is None else round(token.loss, 2) for token in tokens]),
        "supervised": "".join("1" if token.supervised else "0" for token in tokens),
    }


def _costliest_window(sample: Sample, costly_above: float) -> int:
    if len(sample.tokens) <= MOST_TOKENS:
        return 0
    costly = np.cumsum([0, *(is_costly(token, costly_above) for token in sample.tokens)])
    return int(np.argmax(costly[MOST_TOKENS:] - costly[:-MOST_TOKENS]))
