"""One screen on a run: the model, the data, the settings, the curves, a sample, the weights and the findings."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trainwreck.analysis.diagnosis import Diagnosis
from trainwreck.analysis.settings import at_default, settings_of
from trainwreck.analysis.tables.database import Database
from trainwreck.report.diagnosis_text import run_extent, run_name, verdict_sentence
from trainwreck.report.show.sample import sample_lines
from trainwreck.report.table import aligned, cell
from trainwreck.report.text import counted, figure
from trainwreck.run.measurements.context import LibraryWarning
from trainwreck.run.measurements.dataset import DatasetCounts
from trainwreck.run.model import LabelledRun, Run, Series
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.data import NEXT_DATA_SET, Data
from trainwreck.run.redaction import HIDDEN

Summary = dict[str, list[str]]  # lines, by their heading

MAX_BYTES = 3600  # which leaves room for the lines below it, within 4 KB
CURVE_PARTS, MOST_FINDINGS, MOST_NAMES, MOST_GAPS = 6, 4, 3, 3
_CURVES = ("loss", "eval_loss", "reward", "grad_norm", "learning_rate")
_NO_SCORE = re.compile("^eval_loss$|runtime|per_second|_time$|num_tokens|entropy")
_SHAPE = ("config.num_hidden_layers", "config.hidden_size", "vocab_size", "precision", "attention", "device")
# Where the defaults are not known: in a plain loop, a log, or an older recording.
_USUALLY_SET = re.compile(
    r"optimizer|micro_batches|param_groups\[0\]\.(initial_lr|lr|weight_decay|momentum)|peft_config\.(r|lora_alpha)"
    r"|learning_rate|lr_scheduler_type|warmup_steps|max_steps|max_length|(per_device_train_)?batch_size|gradient_accumulation_steps"
)
_OF_NO_CONSEQUENCE = re.compile(
    r"disable_tqdm|log\w+|save_\w+|use_cpu|dataloader_pin_memory|peft_config\.peft_\w+"
    r"|generation_config\.(bos_token_id|pad_token_id|use_cache|output_\w+)"
)


def summarise(runs: Mapping[int, LabelledRun], diagnosis: Diagnosis) -> Summary:
    """Of the run with the first finding, or else of the last."""
    findings = [
        f"{one.severity} {one.detector}: {cell(one.message.partition(chr(10))[0], 220)}"
        for one in diagnosis.findings[:MOST_FINDINGS]
    ]
    findings.append(f"{diagnosis.verdict}: {verdict_sentence(diagnosis)}")
    if not runs:
        return {"Findings": findings}
    number = next((one.run for one in diagnosis.findings if one.is_alarm), diagnosis.runs[-1].run)
    run, tables = runs[number].run, Database([runs[number]], lambda: diagnosis)
    settings = settings_of(run)
    sections = {
        "Run": _which_run(runs, number, diagnosis),
        "Model": _model(settings, tables),
        "Data": [*_stages(run), *_data(settings, tables), *_counted_rows(run)],
        "Settings": _settings(settings, at_default(run)),
        "Curves": _curves(run),
        "Sample": sample_lines(run),
        "Weights": _weights(settings, tables),
        "Warnings": _warnings(run),
        "Findings": findings,
        "Not seen": _not_seen(run, settings, [one.run for one in runs.values()]),
    }
    summary = {heading: list(lines) for heading, lines in sections.items()}
    return _within_limit({heading: lines for heading, lines in summary.items() if lines})


def summary_text(summary: Summary) -> str:
    rows = [("" if at else heading, line) for heading in summary for at, line in enumerate(summary[heading])]
    return "\n".join(aligned(rows))


def _within_limit(summary: Summary) -> Summary:
    """Escapes and other scripts take several bytes for a character, so the longest line gives way."""
    while len(summary_text(summary).encode(errors="backslashreplace")) > MAX_BYTES:
        lines = max(summary.values(), key=lambda lines: max(len(ascii(line)) for line in lines))
        index = max(range(len(lines)), key=lambda index: len(ascii(lines[index])))
        lines[index] = cell(lines[index], len(lines[index]) * 2 // 3)
    return summary


def _which_run(runs: Mapping[int, LabelledRun], number: int, diagnosis: Diagnosis) -> Iterator[str]:
    yield cell(f"{run_name(diagnosis.run(number))}, {run_extent(diagnosis.run(number))}")
    if len(runs) > 1:
        yield f"One of {len(runs)} runs: --run N shows another."
    for other in list(runs)[-MOST_NAMES - 1 :]:
        if other != number and (loss := runs[other].run.curve("loss")):
            yield f"The loss of run {other}: {_course(loss)}"


def _curves(run: Run) -> list[str]:
    logged = run.logged if run.ranks else run.curves
    metrics = [name for name in logged if name.startswith("eval_") and not _NO_SCORE.search(name)]
    curves = {name: run.curve(name) for name in _CURVES} | {
        name: logged[name] for name in metrics[:MOST_NAMES]
    }
    return [f"{cell(name, 40)}: {_course(curve)}" for name, curve in curves.items() if curve]


def _model(settings: dict[str, Any], tables: Database) -> Iterator[str]:
    if name := settings.get("model.name"):
        revision = settings.get("model.revision")
        yield cell(name) + (f", revision {cell(revision)[:12]}" if revision else "")
    sizes = tables.query(
        "SELECT sum(size), dtype FROM tensors WHERE phase = 'start' OR step IS NULL GROUP BY dtype"
    ).rows
    if sizes and not settings.get("sharded"):
        total = settings.get("model.parameters") or sum(size for size, _ in sizes)
        dtypes = [dtype for _, dtype in sizes]
        packed = ", counting packed 4-bit pairs as one" * ("uint8" in dtypes)
        yield f"{total:,} parameters, in {cell(' and '.join(dtypes))}{packed}"
    if known := [f"{name.removeprefix('config.')}={settings[name]}" for name in _SHAPE if settings.get(name)]:
        yield cell(", ".join(known), 200)


def _data(settings: dict[str, Any], tables: Database) -> Iterator[str]:
    if size := settings.get("data.rows"):
        yield f"The training set has {counted(size, 'row')}."
    for name, what in (("data.names", "From the Hub"), ("data.files", "Files that the script read")):
        if (sources := settings.get(name, HIDDEN)) != HIDDEN:
            yield f"{what}: {cell(sources, 200)}"
    train = "FROM samples WHERE phase = 'train'"
    ((count, distinct, mean, longest, supervised, most_labels, unlabelled, targets),) = tables.query(
        "SELECT count(*), count(DISTINCT row), avg(length), max(length), 1.0 * sum(supervised) / sum(length), "
        f"max(supervised), sum(supervised = 0), count(target) {train}"
    ).rows
    moves = f"SELECT min(step) FROM stages WHERE stage = '{NEXT_DATA_SET}'"
    if (moved_on := tables.query(moves).rows[0][0]) is not None:
        distinct = 0  # each data set counts its rows from 0
        yield f"From step {moved_on:,}, other data sets are trained on too."
    if count:
        rows = f", from {counted(distinct, 'row')}{' before packing' * bool(settings.get('packing'))}"
        yield f"{counted(count, 'sample')} recorded{rows if distinct else ''}."
    if longest:
        share = f" {supervised:.0%} of the tokens are labels." if most_labels not in (None, 1) else ""
        yield f"Length: {mean:.0f} tokens on average, and {longest:,} at most.{share}"
    if unlabelled:
        yield f"{counted(unlabelled, 'sample')} without any label."
    # By rows where they are known, since every epoch repeats every target.
    unit, noun = ("DISTINCT row", "rows") if distinct else ("*", "samples")
    with_a_target = f"{train} AND target IS NOT NULL"
    among = tables.query(f"SELECT count({unit}) {with_a_target}").rows[0][0] if targets else 0
    if among:
        commonest = (
            f"SELECT target, count({unit}) AS times {with_a_target} GROUP BY target ORDER BY times DESC"
        )
        ((target, times),) = tables.query(commonest, limit=1).rows
        repeated = f"The commonest target is in {times:,} of {among:,} {noun}: {cell(target, 160)}"
        if times > 1:
            yield repeated


def _stages(run: Run) -> list[str]:
    """Only those that lost or changed something."""
    changes = []
    for one in run.events_of(Data):
        if one.file and one.rank == run.ranks[0].rank and one.rows_in and one.rows_out is not None:
            stage, rows = f"{one.name} at {one.file}:{one.line}", counted(one.rows_in, "row")
            if one.rows_in != one.rows_out:
                changes.append(f"{stage} turned {rows} into {one.rows_out:,}")
            elif cut := one.details.get("rows_cut"):
                changes.append(f"{stage} cut {one.about}{cut:,} of {rows}")
    return [cell("; ".join(changes[:MOST_NAMES]) + ".", 300)] if changes else []


def _counted_rows(run: Run) -> Iterator[str]:
    for counts in run.events_of(DatasetCounts)[-1:]:
        is_sample = counts.scope == "sampled" or counts.one_in > 1
        scope = "a sample of" if is_sample else "all" if counts.scope == "all" else "the"
        facts = {
            "have no label": counts.without_labels,
            "more are duplicates": counts.duplicates,
            "reach the greatest length in the middle of their labels": counts.cut,
            "share one answer": counts.commonest.rows if counts.commonest else 0,
        }
        if found := [f"{count:,} {what}" for what, count in facts.items() if count]:
            fed = (" fed" + " to rank 0" * (len(run.ranks) > 1)) * (counts.scope == "fed")
            noun = "sequences" if run.settings.get("objective") else "rows"
            yield f"Of {scope} {counts.rows:,} different {noun}{fed}: {'; '.join(found)}."
        if counts.repeated_batches:
            yield f"{counts.repeated_batches:,} of {counts.batches:,} batches repeat one that came shortly before."


def _settings(settings: dict[str, Any], is_default: dict[str, bool]) -> Iterator[str]:
    has_arguments = any("." not in name for name in is_default)
    shown = [
        f"{name}={cell(value, 60) or None}"
        for name, value in sorted(settings.items())
        if (is_default.get(name) is False or (not has_arguments and _USUALLY_SET.fullmatch(name)))
        and not _OF_NO_CONSEQUENCE.fullmatch(name)
        and (value or not name.endswith("_checkpointing"))  # the model may have it on all the same
    ]
    if shown:
        yield cell("Not the defaults: " * has_arguments + ", ".join(shown), 900)


def _course(curve: Series) -> str:
    """The first value, then the mean of each part, and what stands out."""
    first, rest = curve.values[0], curve.values[1:]
    if len(rest) and math.isfinite(first) and (rest == first).all():
        return f"{figure(first)} throughout"
    with np.errstate(invalid="ignore", over="ignore"):
        means = [part.mean() for part in np.array_split(rest, CURVE_PARTS) if len(part)]
    text = " -> ".join(figure(float(value)) for value in (first, *means))
    finite = np.isfinite(curve.values)
    if not finite.all():
        return f"{text} (not finite from step {curve.steps[finite.argmin()]:,})"
    if len(rest) <= CURVE_PARTS:
        return text
    return f"{text} (highest {figure(curve.values.max())}, at step {curve.steps[curve.values.argmax()]:,})"


def _warnings(run: Run) -> Iterator[str]:
    """Of each, only the library's own words were kept. One that is mostly gaps, as a table is, says nothing."""
    heard = dict.fromkeys(f"{one.library}: {one.message}" for one in run.events_of(LibraryWarning))
    readable = [warning for warning in heard if HIDDEN not in warning and warning.count("...") <= MOST_GAPS]
    yield from (cell(warning, 160) for warning in readable[:MOST_NAMES])


def _not_seen(run: Run, settings: dict[str, Any], runs: list[Run]) -> Iterator[str]:
    """What a recording of the training cannot show, however clean it is."""
    if not run.ranks or not run.last_step:
        return
    phases = {batch.phase for one in runs for batch in one.events_of(Batch)}
    if not len(run.ranks[0].samples):
        yield "The samples: the model was not called with one batch of tensors."
    if phases <= {"train"} and not any(one.curve("eval_loss") for one in runs):
        yield "Whether the model is any good: no evaluation and no call of generate was recorded."
    if "config.num_hidden_layers" in settings or "generation_config.eos_token_id" in settings:
        yield "Whether the libraries mishandle this architecture: trainwreck pairs --model NAME_OR_FOLDER"


def _weights(settings: dict[str, Any], tables: Database) -> Iterator[str]:
    if trainable := settings.get("trainable"):
        yield cell("Trainable: " + ", ".join(f"{count:,} in {dtype}" for dtype, count in trainable.items()))
    moved = tables.query(
        "SELECT name, max(moved), max(step) FROM tensors WHERE phase = 'step' AND trainable GROUP BY name"
    ).rows
    if not moved:
        return
    last = max(step for *_, step in moved)
    still = [name for name, distance, _ in moved if distance == 0]
    broken = [name for name, distance, _ in moved if not math.isfinite(float(distance))]
    yield f"By step {last:,}, {len(moved) - len(still)} of {len(moved)} sampled trainable tensors had moved."
    for what, names in (("No sampled value changed in", still), ("Not finite", broken)):
        if names:
            more = f" and {len(names) - MOST_NAMES} more" * (len(names) > MOST_NAMES)
            yield f"{what}: {cell(', '.join(names[:MOST_NAMES]), 240)}{more}"
