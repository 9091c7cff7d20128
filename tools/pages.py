"""The generated parts of a checkout: whole pages, a block in some others, and the plots.

They show only what results/ holds, so a new case makes none of them stale.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from tools.committed import PEERS, REGRESSIONS, STACKS, read_stacks
from tools.gates import buggy_release_block
from tools.headline import (
    Stacks,
    bias_sentence,
    first_try_sentence,
    headline_rows,
    place_table,
    suite_size_sentence,
)
from tools.indexes import detectors_page, symptoms_page
from tools.stack_tables import stack_matrix, stack_outcomes, stack_versions
from tools.tasks.committed import CHECKS, read_solvers
from tools.tasks.tables import checks_block, scoreboard_block, solvers_sentence
from trainwreck.bench.case import Declaration, load_cases, shelves
from trainwreck.bench.peers.registry import LIVE, LOG, WITH_A_REFERENCE, evidence_of
from trainwreck.bench.report import markdown, scoreboard, wording
from trainwreck.bench.report.plot import arms_svg, plotted_digest
from trainwreck.bench.results import CaseResult, Environment, Results, read_results
from trainwreck.detectors import EVERY_DETECTOR
from trainwreck.errors import InputError
from trainwreck.report.text import counted

OPENS, CLOSES = "<!-- results -->", "<!-- /results -->"
_BLOCK = re.compile(f"{OPENS}.*?{CLOSES}", re.DOTALL)
_LEGENDS = {
    "Cases": "*Reproduced* and *Fixed* count the seeds on which the failure appears, and on which the fix removes it. "
    "*Found by* lists the commands that get this score alone. A caught case has none if it was last measured by "
    "release 0.1.0, whose `watch` probed every model; CI holds today's two commands to its score, on one seed. "
    "*Delay* is in optimizer steps. "
    "[Adding a case](adding-a-case.md#saying-how-much-is-known) explains the labels.",
    "Healthy controls": "These runs look guilty and are sound, so any alarm on them is false.",
}
_GENERATED = "<!-- Written by `nox -s baseline`. Edits here are lost. -->"


def write_docs(results: Results, checkout: Path) -> None:
    for path, text in _pages(results, checkout).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    for case in results.everything:
        (checkout / _folder(case) / "arms.svg").write_text(arms_svg(case) + "\n", encoding="utf-8")


def stale_docs(results: Results, checkout: Path) -> list[Path]:
    """The pages and plots that do not show `results`."""
    stale = [path for path, text in _pages(results, checkout).items() if _text(path) != text]
    plots = {checkout / _folder(case) / "arms.svg": case for case in results.everything}
    return stale + [plot for plot, case in plots.items() if plotted_digest(case) not in _text(plot)]


def page_with(path: Path, block: str) -> str:
    """The page's text with `block` between its markers."""
    text = _text(path)
    if not _BLOCK.search(text):
        raise InputError(f"{path} needs the lines {OPENS} and {CLOSES}, between which its results go")
    return _BLOCK.sub(lambda _: f"{OPENS}\n{block}\n{CLOSES}", text, count=1)


def suite_sentence(measured: Iterable[Results], baseline: Results) -> str:
    """The scoreboard and the stacks are slow to run, so they are renewed less often than the baseline."""
    suites = list(dict.fromkeys(results.suite for results in measured))
    apart = "" if suites == [baseline.suite] else f", while the baseline is of suite {baseline.suite}"
    return f"Measured on suite {' and '.join(suites)}{apart}."


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _folder(case: CaseResult) -> str:
    return f"{'controls' if case.is_control else 'cases'}/{case.id}"


def _link(case: CaseResult) -> str:
    return f"[{case.id}](../{_folder(case)}/README.md)"


def _pages(results: Results, checkout: Path) -> dict[Path, str]:
    peers = read_results(checkout / PEERS) if (checkout / PEERS).exists() else None
    stacks = read_stacks(checkout / STACKS)
    on_buggy = read_stacks(checkout / REGRESSIONS)
    blocks = {checkout / "README.md": _summary_block(results, stacks | on_buggy)}
    if stacks:
        blocks[checkout / "docs" / "stacks.md"] = _stacks_block(stacks, results)
    if solvers := read_solvers(checkout):
        blocks[checkout / "docs" / "solvers.md"] = scoreboard_block(solvers)
        blocks[checkout / "README.md"] += f"\n\n{solvers_sentence(solvers)}"
    if (checkout / CHECKS).exists():
        blocks[checkout / "docs" / "tasks.md"] = checks_block(checkout)
    for case in results.everything:
        environment = case.environment or results.environment
        block = _case_block(case, environment)
        if case.id in on_buggy:
            block = f"{buggy_release_block(on_buggy[case.id])}\n\nOn the pinned releases:\n\n{block}"
        elif case.bites_on and (outcomes := stack_outcomes(stacks, case.id))[1]:
            source = f"That is from `nox -s stacks`. {suite_sentence(stacks.values(), results)}"
            block = f"{markdown.table(*outcomes)}\n\n{source} On the pinned releases:\n\n{block}"
        blocks[checkout / _folder(case) / "README.md"] = block
    declared = load_cases([case.id for case in results.everything], shelves(checkout))
    symptoms = {
        case.id: case.declared.symptoms for case in declared if isinstance(case.declared, Declaration)
    }
    whole = {
        "results.md": _results_page(results, stacks | on_buggy),
        "symptoms.md": symptoms_page(results.cases, symptoms),
        "detectors.md": detectors_page(EVERY_DETECTOR, results.cases),
    }
    if peers:
        whole["scoreboard.md"] = _scoreboard_page(peers, results)
    pages = {checkout / "docs" / name: f"{page}\n\n{_GENERATED}\n" for name, page in whole.items()}
    return pages | {path: page_with(path, block) for path, block in blocks.items()}


def _summary_block(results: Results, stacks: Stacks) -> str:
    """Only what the detectors were not developed on: the other scores flatter them."""
    return (
        f"{suite_size_sentence(results, stacks)}\n\n{first_try_sentence(results)} "
        "[The results](docs/results.md) have each case, and [the scoreboard](docs/scoreboard.md) has other tools."
    )


def _with_evidence(results: Results, evidence: str) -> Results:
    """Only the tools that get this evidence."""
    tools = {name: totals for name, totals in results.tools.items() if evidence_of(name) == evidence}
    return results.model_copy(update={"tools": tools})


def _seeds(results: Results) -> str:
    return counted(min(case.seeds for case in results.everything), "seed")


def _seeds_sentence(results: Results) -> str:
    return f"Each tool is scored on {_seeds(results)}."


def _scoreboard_page(peers: Results, baseline: Results) -> str:
    parts = [
        "# Scoreboard",
        "Which diagnostic catches which failure? `nox -s peers` runs each tool on the benchmark's cases.",
        f"Tools are grouped by the evidence that they get. {scoreboard.BIAS} [Other tools](peers.md) has the settings.",
        "These counts compare the tools, and [the results](results.md) have our own score. They count fewer cases than "
        "the results do: only those that were in the suite when the tools ran, and that reproduce on the pinned "
        "releases.",
        scoreboard.TIME,
        scoreboard.LEGEND,
    ]
    for title, results in (
        ("Tools that watch the live run", _with_evidence(peers, LIVE)),
        ("Tools that read the log alone", _with_evidence(baseline, LOG)),
        ("A short trial of a tool that needs a healthy run too", _with_evidence(peers, WITH_A_REFERENCE)),
    ):
        if results.tools:
            parts += [f"## {title}", *_scoreboard_section(results, baseline)]
    return "\n\n".join(parts)


def _scoreboard_section(results: Results, baseline: Results) -> list[str]:
    headings, rows = scoreboard.matrix(results)
    cells = [row for row in rows if any(cell != "n/a" for cell in row[1:])]
    versions = ", ".join(
        f"{name} {found}" for name, found in results.environment.versions.items() if name in results.tools
    )
    reasons = scoreboard.reasons_table(results)
    return [
        markdown.table(*scoreboard.totals_table(results)),
        markdown.table(*scoreboard.place_table(results, {case.id: case.lies_in for case in baseline.cases})),
        f"{suite_sentence([results], baseline)} {_seeds_sentence(results)} "
        f"{wording.provenance_sentence(results.environment)} Tools: {versions}.",
        markdown.table(headings, _linked(results.everything, cells)),
        *([markdown.table(*reasons)] if reasons[1] else []),
    ]


def _stacks_block(stacks: dict[str, Results], baseline: Results) -> str:
    headings, rows = stack_matrix(stacks)
    everything = [case for results in stacks.values() for case in results.everything]
    environments = [
        case.environment or results.environment for results in stacks.values() for case in results.everything
    ]
    hardware = "; ".join(dict.fromkeys(environment.hardware for environment in environments))
    parts = [markdown.table(*stack_versions(stacks)), markdown.table(headings, _linked(everything, rows))]
    parts.append(f"From `nox -s stacks` on {hardware}. {suite_sentence(stacks.values(), baseline)}")
    for name, results in stacks.items():
        if renewed := [case.id for case in results.everything if case.environment]:
            parts.append(
                f"On {name}, these were run again since, and the rest were not: {', '.join(renewed)}."
            )
    return "\n\n".join(parts)


def _linked(cases: Iterable[CaseResult], rows: list[list[str]]) -> list[list[str]]:
    """`rows` start with an id."""
    links = {case.id: _link(case) for case in cases}
    return [[links.get(name, name), *cells] for name, *cells in rows]


def _totals_table(results: Results, stacks: Stacks) -> str:
    return markdown.table(["Measure", "Result"], headline_rows(results, stacks))


def _results_page(results: Results, stacks: Stacks) -> str:
    scores = f"{bias_sentence(results)} [The benchmark](benchmark.md#scoring) defines each score."
    origin = f"Suite {results.suite}. {wording.provenance_sentence(results.environment)}"
    if renewed := sum(bool(case.environment) for case in results.everything):
        origin += f" Of the cases and controls, {renewed} had a run of their own, which their pages name."
    lead = (
        "How often do the detectors catch a reported failure, and name its cause? Each case below links to its "
        "symptom and its fix. `nox -s cases -- ID` runs one on your machine."
    )
    parts = ["# Results", lead, _totals_table(results, stacks), scores, origin]
    if (places := place_table(results, stacks))[1]:
        parts += ["## By where the fault lies", markdown.table(*places)]
    for title, cases, (headings, rows) in (
        ("Cases", results.cases, wording.score_table(results.cases)),
        ("Healthy controls", results.controls, wording.control_table(results.controls)),
    ):
        about = ["Family", "Lies in", "Fidelity", "Harm", "Reported"] if title == "Cases" else ["Run"]
        linked = [
            [_link(case), *row[1:], *([case.title] if case.is_control else _labels(case))]
            for case, row in zip(cases, rows, strict=True)
        ]
        if linked:
            parts += [
                f"## {title}",
                _LEGENDS[title],
                markdown.table([*headings, *about], linked),
            ]
    return "\n\n".join(parts)


def _labels(case: CaseResult) -> list[str]:
    labels = (case.family, case.lies_in, case.fidelity, case.harm)
    return [*(label or "" for label in labels), wording.yes_no(case.reported)]


def _case_block(case: CaseResult, environment: Environment) -> str:
    figures = wording.figure_table(case)
    models = [f"{repository} at revision `{revision[:12]}`." for repository, revision in case.models.items()]
    parts = [
        "![The curves of each arm on the first seed, and each seed's outcome against the bound](arms.svg)",
        markdown.inert(wording.outcome_sentence(case)),
        markdown.table(*wording.arm_table(case)),
        markdown.table(*figures) if figures[1] else None,
        wording.admission_sentence(case),
        wording.labels_sentence(case),
        " ".join([wording.provenance_sentence(environment), *models]),
    ]
    return "\n\n".join(part for part in parts if part)
