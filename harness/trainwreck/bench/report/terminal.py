"""The table that ends a run of the bench."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainwreck.bench.report import scoreboard, wording
from trainwreck.bench.results import Results
from trainwreck.report.text import plain

_COLOURS = {"good": "green", "bad": "bold red", "": ""}
_UNLIMITED_WIDTH = 1000


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    """The first column is never cut: it holds ids, which people copy."""
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, no_wrap=index == 0, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell), _COLOURS[wording.tone(cell)]) for cell in row))
    console.print(table)


def print_scoreboard(results: Results) -> None:
    print_table(*scoreboard.totals_table(results))
    print(f"\n{scoreboard.BIAS}")


def print_results(results: Results, out: Path) -> None:
    for headings, rows in wording.score_tables(results):
        two_lines = [heading.replace(" ", "\n") if Console().is_terminal else heading for heading in headings]
        print_table(two_lines, rows)
        print()
    headings, places = wording.place_table(results.cases)
    if len(places) > 1:
        print_table(headings, [[cell.strip("`") for cell in row] for row in places])
        print()
    if scoreboard.has_scoreboard(results):
        print_scoreboard(results)
    lines = []
    for case in results.everything:
        if case.reason:
            lines.append(f"{case.id}: {wording.status_word(case)}: {case.reason}")
            lines += [f"  log: {out / failure.log}" for failure in case.failures]
        elif case.admission and not case.admission.admitted:
            lines.append(f"{case.id}: {wording.admission_sentence(case)}")
        if kinds := case.false_alarms():
            arms = dict.fromkeys(f"`{run.arm}`" for run in case.clean_runs() if run.alarms)
            lines.append(f"{case.id}: false alarm on {' and '.join(arms)}: {', '.join(kinds)}")
    lines += [wording.totals_sentence(results), wording.cost_sentence(results.environment)]
    lines.append(f"Report: {out / 'index.html'}")
    Console(soft_wrap=True).print(Text("\n".join(map(plain, lines))))
