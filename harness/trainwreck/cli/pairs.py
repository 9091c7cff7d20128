"""`trainwreck pairs`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainwreck.cli.output import Json, print_json, print_text
from trainwreck.cli.running import DEFAULT_TIME_LIMIT, Out, default_jobs, exit_on_signals, tell
from trainwreck.errors import InputError

if TYPE_CHECKING:
    from trainwreck.bench.pairs.results import PairResults

DEFAULT_OUT = Path("out") / "pairs"
SOME_SKIPPED = 3


def pairs(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PAIR...]", help="Such as sft/packed, sft or accumulation. By default, all."),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="TYPE_NAME_OR_FOLDER",
            help="Test this architecture in place of the pairs: a model type, a Hub name or a folder. Repeatable.",
        ),
    ] = None,
    all_models: Annotated[bool, typer.Option("--all-models", help="Test every architecture.")] = False,
    heads: Annotated[
        list[str] | None,
        typer.Option("--head", metavar="NAME", help="Only this head, such as causal-lm. Repeatable."),
    ] = None,
    properties: Annotated[
        list[str] | None,
        typer.Option("--property", metavar="NAME", help="Only this property, such as resumed. Repeatable."),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Only the Ith of N parts of the models.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the models' finished tests, if the versions are the same.")
    ] = False,
    remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that a model brings with it.")
    ] = False,
    library: Annotated[str | None, typer.Option(metavar="NAME", help="Only what uses this library.")] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An earlier pairs.json. Fail only on what is new since."),
    ] = None,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Processes at a time. By default one a core, and 4 at most for pairs."
        ),
    ] = None,
    time_limit: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="For one run, or one test of a model.")
    ] = DEFAULT_TIME_LIMIT,
) -> None:
    """Test the installed libraries on settings that must not change the gradients or the weights.

    Exits with 0 if all agree, 1 if one does not, 2 on bad usage, 3 if none could be run or a --model was not built.
    """
    if sys.platform == "win32":
        raise InputError("the pairs are forked, which Windows cannot do; run them under WSL")

    from trainwreck.bench import machine
    from trainwreck.bench.folder import RUNS, claimed
    from trainwreck.bench.pairs.architectures import report, sweep
    from trainwreck.bench.pairs.catalogue import LIBRARIES, chosen_pairs
    from trainwreck.bench.pairs.results import FILE, PairResults, read_pairs, write_pairs
    from trainwreck.bench.pairs.running import run_pairs
    from trainwreck.bench.plan import Request
    from trainwreck.bench.selection import parse_shard
    from trainwreck.report.text import plain

    out, asked, chosen = out.expanduser(), None, []
    if models or all_models:
        if names or library or (models and all_models):
            raise InputError("give one of --model, --all-models, and pairs by name or --library")
        asked = sweep.Request(
            tuple(models or ()),
            out.absolute() / RUNS / "architectures",
            tuple(heads or ()),
            tuple(properties or ()),
            parse_shard(shard or "1/1"),
            remote_code,
            resume,
            jobs or machine.cores(),
            time_limit,
        )
    elif heads or properties or shard or resume or remote_code:
        raise InputError(
            "--head, --property, --shard, --resume and --trust-remote-code need --model or --all-models"
        )
    else:
        chosen = chosen_pairs(names or (), library)
    needed = [name for pair in chosen for name in ("datasets", LIBRARIES[pair.trainer])]
    machine.require(["torch", "accelerate", "transformers", *needed], "`trainwreck pairs`")
    old = read_pairs(baseline.expanduser()) if baseline else None
    if old and asked and not old.architectures:
        raise InputError(f"{baseline} holds no architectures. Make it with --model or --all-models")
    if (out / FILE).exists():
        read_pairs(out / FILE)  # anyone else's file of that name is refused, and so kept

    exit_on_signals("\nStopped.")
    words = asked.words() if asked else [*(names or ()), *(["--library", library] if library else [])]
    request = Request(" ".join(["trainwreck pairs", *words]), out, jobs or default_jobs(), time_limit)
    with claimed(out):
        results = PairResults(
            command=request.command,
            date=machine.today(),
            hardware=machine.hardware("cpu"),
            versions=machine.versions(),
            pairs=run_pairs(chosen, request, tell),
            architectures=sweep.sweep(asked, lambda line: tell(plain(line))) if asked else [],
        )
        write_pairs(results, out / FILE)
    if as_json:
        print_json(results.model_dump())
    else:
        print_text(
            report.report(results, old, out / FILE, bool(models)) if asked else _report(results, old, out)
        )
    if results.failures(old) or results.regressions(old):
        raise typer.Exit(1)
    ran = any(pair.verdict != "skipped" for pair in results.pairs)
    ran |= any(one.was_tested() for one in results.architectures)
    unbuilt = bool(models) and any(one.verdict == "unbuilt" for one in results.architectures)
    raise typer.Exit(0 if ran and not unbuilt else SOME_SKIPPED)


def _report(results: "PairResults", baseline: "PairResults | None", out: Path) -> str:
    from trainwreck.bench.folder import RUNS
    from trainwreck.bench.pairs.architectures.result import tally
    from trainwreck.bench.pairs.catalogue import PAIRS
    from trainwreck.report.text import plain

    lines, failures = [], results.failures(baseline)
    width = max(len(pair.id) for pair in results.pairs)
    for pair in results.pairs:
        where = f"  {pair.summary}" if pair.stage else ""
        known = "  (as in the baseline)" if pair.failed and pair not in failures else ""
        lines.append(f"{pair.id:{width}}  {pair.verdict}{where}{known}")
        lines += [f"    {plain(line)}" for line in (pair.detail or "").splitlines()]
    lines += ["", tally((pair.verdict for pair in results.pairs), ("same", "differs", "error", "skipped"))]
    if example := next((pair for pair in failures if pair.verdict == "differs"), None):
        setups = next(pair.setups for pair in PAIRS if pair.id == example.id)
        recordings = [str(out / RUNS / one / "recording") for one in dict.fromkeys(setups)]
        lines.append(f"More: trainwreck {'compare' if recordings[1:] else 'diagnose'} {' '.join(recordings)}")
    return "\n".join(lines)
