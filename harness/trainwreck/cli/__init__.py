"""The `trainwreck` command. Each command imports its machinery when it runs, to keep start-up short."""

from typing import Annotated

import typer

from trainwreck.cli.cases import cases, list_cases
from trainwreck.cli.check import check
from trainwreck.cli.compare import CompareCommand, compare, merge
from trainwreck.cli.diagnose import diagnose
from trainwreck.cli.explain import explain
from trainwreck.cli.inspect import inspect
from trainwreck.cli.new import new
from trainwreck.cli.pairs import pairs
from trainwreck.cli.peers import peers, score
from trainwreck.cli.show import show, skill
from trainwreck.cli.tasks import export, grade
from trainwreck.cli.watch import PASS_THROUGH, WatchCommand, watch
from trainwreck.cli.why import why
from trainwreck.errors import exit_on_bad_input
from trainwreck.version import __version__

app = typer.Typer(
    help="Find out why a fine-tuning run failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for runs_a_script in (watch, check, why):
    app.command(cls=WatchCommand, context_settings=PASS_THROUGH)(runs_a_script)
for reads_a_run in (diagnose, show, inspect, explain):
    app.command()(reads_a_run)
app.command(cls=CompareCommand)(compare)
app.command("list")(list_cases)
for other in (cases, export, grade, pairs, peers, score, merge, new, skill):
    app.command()(other)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"trainwreck {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    with exit_on_bad_input():
        app(prog_name="trainwreck")
