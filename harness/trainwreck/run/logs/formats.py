"""Tells a file's format from its content, and hands it to that format's reader."""

from pathlib import Path

from trainwreck.errors import InputError
from trainwreck.run.logs.assemble import assemble
from trainwreck.run.logs.console import read_console
from trainwreck.run.logs.json_logs import notebook_outputs, parse, read_document, read_json_lines, text_in
from trainwreck.run.logs.labelled import read_labelled_lines
from trainwreck.run.logs.mlflow import SQLITE_MARK, is_database, read_database
from trainwreck.run.logs.names import is_evidence
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Sheet
from trainwreck.run.logs.source import HEAD_BYTES, as_text, naming, read_bytes
from trainwreck.run.logs.table import read_table
from trainwreck.run.logs.wandb import read_wandb
from trainwreck.run.model import LabelledRun, Run

NO_LOG = (
    "is not a training log: no record of a loss was found. trainwreck reads trainer_state.json, Trainer's "
    "console output, lines such as `step 10 | loss 2.3`, JSON Lines, "
    "TensorBoard event files, and tables in text."
)
NO_OUTPUT = "is a notebook whose cells have no output with a loss. Run it, and save it with its outputs."
BEGINS_LATE = (
    f"has no record of a loss in its first {HEAD_BYTES // 2**20} MiB, which is the limit. "
    "If it is a training log, cut off its start."
)
EVENT_FILE_MARK = b"brain.Event:"  # the version string in the first record
PACKED_FILE_MARKS = (b"PK\x03\x04", b"\x1f\x8b")
CONVINCING, PLENTY = 3, 50  # records
STANDARD_INPUT = "standard input"
UNNAMED = "", "value"  # a figure of every run


def read_file(path: str | Path, options: LogOptions) -> list[LabelledRun]:
    source = STANDARD_INPUT if path == "-" else Path(path).name
    with naming(STANDARD_INPUT if path == "-" else path):
        if path != "-" and is_database(Path(path)):
            return read_database(Path(path), options)
        sheet = read_wandb(Path(path)) if source.endswith(".wandb") else _read(read_bytes(path), options)
        if is_evidence(source) and UNNAMED in sheet.parts and "." not in source:  # as MLflow names a file
            sheet.parts["", source] = sheet.parts.pop(UNNAMED)
        if runs := assemble(sheet, source, options):
            return runs
        if sheet.is_state:  # saved before the first record: a log, but one with nothing to judge
            return [LabelledRun(f"{source} (no loss was logged)", Run({}, settings=sheet.settings))]
        raise InputError(NO_LOG)


def _read(data: bytes, options: LogOptions) -> Sheet:
    if EVENT_FILE_MARK in data[:64] and b"\0" in data[:8]:
        from trainwreck.run.logs.events import read_events

        return read_events([data])
    if data.startswith(PACKED_FILE_MARKS):
        raise InputError("is an archive or a workbook. Unpack it, or save the sheet as CSV.")
    if data.startswith(SQLITE_MARK):
        raise InputError("is a SQLite database, which cannot be read from a pipe. Name the file.")
    start = as_text(data).read(4096).lstrip()
    if not start and len(data) < 4096:
        raise InputError("is empty.")
    if start.startswith(("{", "[")) and (document := parse(as_text(data).read())) is not None:
        outputs = notebook_outputs(document)
        sheet = read_document(document := document if outputs is None else outputs)
        if sheet.is_state or sheet.has_evidence(options.loss) or UNNAMED in sheet.parts:
            return sheet
        if (wrapped := _read_text(text_in(document).encode(errors="replace"), options)).size:
            return wrapped
        if outputs is not None:
            raise InputError(NO_OUTPUT)
    # A single line of JSON Lines is also a document.
    return _read_text(data, options)


def _read_text(data: bytes, options: LogOptions) -> Sheet:
    """The head alone is tried on each reader, so that a large file that is no log is refused quickly."""
    readers = [read_json_lines, read_console, read_table, read_labelled_lines]
    best, most, chosen, refusal = Sheet(), 0, None, None
    for reader in [read_table] if options.columns else readers:
        # A stray dict, such as a printed configuration, must not hide the table or the lines below it.
        if most >= (PLENTY if reader is read_labelled_lines else CONVINCING):
            continue
        try:
            sheet = reader(as_text(data[:HEAD_BYTES]), options)
        except InputError as error:
            refusal = refusal or error
            continue
        if (count := _records(sheet, options)) > (2 * most if most >= CONVINCING else most):
            best, most, chosen = sheet, count, reader
    is_long = len(data) > HEAD_BYTES
    if chosen is None and (refusal or is_long):
        raise refusal or InputError(BEGINS_LATE)
    return chosen(as_text(data), options) if chosen and is_long else best


def _records(sheet: Sheet, options: LogOptions) -> int:
    """How many records of a loss, or of a figure that stands for one, a reader found."""
    wanted = (options.loss, "Value", "value", "VALUE")
    found = (parts for (_, name), parts in sheet.parts.items() if is_evidence(name) or name in wanted)
    return max((sum(map(len, parts)) for parts in found), default=0)
