"""trainer_state.json, other JSON documents that hold records, and JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from trainwreck.errors import InputError
from trainwreck.run.logs.console import PRINTED_DICT, parse_printed
from trainwreck.run.logs.names import is_evidence, spelling_of
from trainwreck.run.logs.numbers import number
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Sheet
from trainwreck.run.logs.source import MAX_NESTING

SETTINGS = ("max_steps", "warmup_steps", "logging_steps", "learning_rate", "vocab_size")
WRAPPERS = frozenset({"metrics", "logs", "log", "data", "scalars", "values"})  # keys that add no meaning
TENSORBOARD_ROW = ("wall_time", "step", "value")
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels."


def parse(text: str) -> Any:
    """The JSON value of `text`, or None."""
    try:
        return json.loads(text)
    except RecursionError as error:
        raise InputError(TOO_DEEP) from error
    except ValueError:
        return None


def settings_in(document: Any) -> dict[str, float]:
    """The settings among a JSON object's keys. Trainer marks an unset one with -1, 0 or a ratio."""
    if not isinstance(document, dict):
        return {}
    values = {name: number(document.get(name)) or 0 for name in SETTINGS}
    return {
        name: value if name == "learning_rate" else int(value)
        for name, value in values.items()
        if 0 < value < 2**53 and (value >= 1 or name == "learning_rate")
    }


def read_document(document: Any) -> Sheet:
    sheet = Sheet(settings=settings_in(document))
    if isinstance(document, dict) and isinstance(document.get("log_history"), list):
        sheet.add_records(_flattened(document["log_history"]))
        sheet.is_state = True
        return sheet
    for value in _containers(document):
        if isinstance(value, dict):
            _add_lists(sheet, value)
        elif all(isinstance(row, list) and len(row) == len(TENSORBOARD_ROW) for row in value):
            sheet.add_rows(TENSORBOARD_ROW, value)
        elif any(isinstance(row, dict) for row in value):
            sheet.add_records(_flattened(value))
        if sheet.has_evidence(None):
            break
    return sheet


def read_json_lines(text: TextIO, options: LogOptions) -> Sheet:
    sheet, lines = Sheet(), (line for line in text if line.lstrip().startswith('{"'))
    sheet.add_records(_flattened(parse(line) or _mended(line) for line in lines))
    return sheet


def _mended(line: str) -> Any:
    """A line that is not quite JSON: Python's own `nan`, or a comma too many."""
    printed = PRINTED_DICT.search(line)
    return printed and parse_printed(printed[0])


def notebook_outputs(document: Any) -> list[Any] | None:
    """None where it is no notebook. Prose and code only quote or imagine a run."""
    if not isinstance(document, dict) or not isinstance(cells := document.get("cells"), list):
        return None
    return [cell.get("outputs") for cell in cells if isinstance(cell, dict)]


def text_in(document: Any) -> str:
    """All the strings of a document, such as the output that a notebook or a Kaggle log wraps in JSON."""
    pieces = []
    for value in _containers(document):
        items = value.values() if isinstance(value, dict) else value
        pieces.append("".join(item for item in items if isinstance(item, str)))
    return "\n".join(pieces)


def _containers(value: Any, depth: int = 1) -> Iterator[dict[str, Any] | list[Any]]:
    """Every object and list of a document, outermost first."""
    if not isinstance(value, dict | list):
        return
    if depth > MAX_NESTING:
        raise InputError(TOO_DEEP)
    yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from _containers(inner, depth + 1)


def _add_lists(sheet: Sheet, document: dict[str, Any]) -> None:
    """A history such as {"step": [1, 2], "loss": [2.5, 2.4]}. Only lists of one length line up."""
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list):  # a W&B table, or pandas' `split`
        fitting = [row for row in rows if isinstance(row, list) and len(row) == len(names)]
        sheet.add_rows(list(map(str, names)), fitting)
        return
    # By default pandas writes each column as an object, keyed by the row's number.
    lists = {
        name: list(value.values()) if isinstance(value, dict) else value
        for name, value in document.items()
        if value and (isinstance(value, list) or (isinstance(value, dict) and all(map(str.isdigit, value))))
    }
    figures = (value for name, value in lists.items() if is_evidence(name) and number(value[0]) is not None)
    length = max(map(len, figures), default=0)
    aligned = {name: value for name, value in lists.items() if len(value) == length}
    sheet.add_rows(list(aligned), list(zip(*aligned.values(), strict=True)))


def _flattened(records: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for record in records:
        if isinstance(record, dict):
            yield dict(_leaves(record, "", 1)) if dict in map(type, record.values()) else record


def _leaves(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise InputError(TOO_DEEP)
    for key, value in record.items():
        if isinstance(value, dict):
            inner = prefix if spelling_of(key) in WRAPPERS else f"{prefix}{key}/"
            yield from _leaves(value, inner, depth + 1)
        else:
            yield prefix + key, value
