"""What every reader produces: the numbers of a log by column, in the order of the file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from trainwreck.errors import InputError
from trainwreck.run.logs.names import RUN_COLUMNS, TAG_COLUMNS, is_evidence, is_known, spelling_of, split_run
from trainwreck.run.logs.numbers import first_unreadable, number, numbers
from trainwreck.run.logs.source import MAX_FIGURES
from trainwreck.run.model import Floats, Ints

Rows = Sequence[Sequence[Any]]
BATCH = 5000  # rows that are converted together
TELLING_CELLS = 10  # a column with an unknown name is read if one of its first cells is a number


@dataclass(frozen=True, eq=False)
class Column:
    """A figure's values, and the rows of the file that hold them."""

    rows: Ints
    values: Floats

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Bars:
    """Where the training's progress bar stood around each row of a console log. NaN where it had not."""

    before: Floats
    after: Floats
    first: int
    last: int


@dataclass
class Sheet:
    size: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # what the reader had to assume
    bars: Bars | None = None
    nans_are_measured: bool = False  # and never stand for an empty cell
    is_state: bool = False  # a trainer_state.json is a log even before its first record
    unreadable: str | None = None  # the first cell of a loss that is neither a number nor a gap
    # By run and by the figure's name in the file. Columns under the run "" belong to every run.
    parts: dict[tuple[str, str], list[Column]] = field(default_factory=dict)

    def add(self, run: str, name: str, column: Column) -> None:
        if len(column):
            self.parts.setdefault((run, name), []).append(column)
        if len(self.parts) > MAX_FIGURES:
            raise InputError(f"names more figures than the limit of {MAX_FIGURES:,}.")

    def add_rows(self, names: Sequence[str], rows: Rows, decimal: str = ".") -> None:
        self._add_block(names, rows, np.arange(self.size, self.size + len(rows)), decimal)
        self.size += len(rows)

    def add_records(self, records: Iterable[Mapping[str, Any]]) -> None:
        remaining = iter(records)
        while batch := list(islice(remaining, BATCH)):
            places_by_keys = defaultdict(list)
            for place, record in enumerate(batch):
                places_by_keys[tuple(record)].append(place)
            for keys, places in places_by_keys.items():
                rows = [tuple(batch[place].values()) for place in places]
                self._add_block(keys, rows, self.size + np.array(places), ".")
            self.size += len(batch)

    def has_evidence(self, loss_name: str | None) -> bool:
        return any(is_evidence(name) or name == loss_name for _, name in self.parts)

    def columns_by_run(self) -> dict[str, dict[str, Column]]:
        runs: dict[str, dict[str, Column]] = defaultdict(dict)
        for (run, name), parts in self.parts.items():
            rows = np.concatenate([part.rows for part in parts])
            order = np.argsort(rows, kind="stable")
            runs[run][name] = Column(rows[order], np.concatenate([part.values for part in parts])[order])
        shared = runs.pop("", {})
        return {run: shared | columns for run, columns in runs.items()} or {"": shared}

    def _add_block(self, names: Sequence[str], rows: Rows, places: Ints, decimal: str) -> None:
        """A long table names the run, or the figure of its `value`, in a column: it is split by those."""
        spellings = [spelling_of(name) for name in names]
        run_at = next((at for at, name in enumerate(spellings) if name in RUN_COLUMNS), None)
        tags = TAG_COLUMNS if "value" in spellings else ()
        tag_at = next((at for at, name in enumerate(spellings) if name in tags), None)
        if run_at is None and tag_at is None:
            self._add_columns("", names, rows, places, decimal)
            return
        groups = defaultdict(list)
        for place, row in enumerate(rows):
            run, tag = "" if run_at is None else str(row[run_at]), "" if tag_at is None else str(row[tag_at])
            groups[run, tag].append(place)
        for (run, tag), group in groups.items():
            tagged = [tag if tag and spelling_of(name) == "value" else name for name in names]
            self._add_columns(run.strip(), tagged, [rows[place] for place in group], places[group], decimal)

    def _add_columns(self, run: str, names: Sequence[str], rows: Rows, places: Ints, decimal: str) -> None:
        for name, cells in zip(names, zip(*rows, strict=False), strict=False):
            named_run, figure = split_run(name)
            if figure.upper().endswith(("__MIN", "__MAX")):
                continue
            first = islice((cell for cell in cells if cell is not None and cell != ""), TELLING_CELLS)
            has_a_number = (number(cell, decimal) is not None for cell in first)
            if is_known(figure) or is_evidence(figure) or any(has_a_number):
                found, values = numbers(cells, decimal)
                if len(found) < len(cells) and self.unreadable is None and is_evidence(figure):
                    self.unreadable = first_unreadable(cells, decimal)
                self.add(named_run or run, figure, Column(places[found], values))
