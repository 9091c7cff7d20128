"""The datasets library: the calls that make one data set of another, and rows read without the user's code."""

import math
import random
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainwreck.recorder.integrations import stages
from trainwreck.recorder.integrations.transformers.unheard_maps import Row, read_back
from trainwreck.recorder.process.libraries import Library
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder

ROWS_READ_BACK, BYTES_READ_BACK = 64, 2**23
_NEITHER_TEXT_NOR_TOKENS = re.compile(r"float|double|binary|Array\dD")  # in the name of an Arrow type


class Datasets(Library):
    def stored_rows(self, dataset: Any, rows: Sequence[int]) -> list[Any] | None:
        if not isinstance(dataset, sys.modules["datasets"].Dataset):
            return None
        return [table.to_pylist()[0] for table in _tables(dataset, rows)]

    def gives_rows_as_stored(self, dataset: Any) -> bool | None:
        if type(dataset) is not sys.modules["datasets"].Dataset:
            return None
        return dataset.format["type"] != "custom"

    def stream_split(self, dataset: Any) -> tuple[str, int] | None:
        if isinstance(dataset, sys.modules["datasets"].IterableDataset) and dataset._distributed is not None:
            return "split_dataset_by_node", dataset._distributed.world_size
        return None


def mapped(recorder: Recorder, call: Arguments, name: str = "map") -> Listening:
    given, function = call.args[0], call["function"]
    if stages.this_thread.map or not len(given):  # `filter` is a map too
        return
    with stages.mapping(recorder, has_workers=bool(call["num_proc"])) as running:
        result = yield
    details: dict[str, Any] = {
        "function": getattr(getattr(function, "func", function), "__name__", "function")
    }
    if name == "map" and call["batched"] and not call["input_columns"]:
        details |= {
            "columns": len(given.column_names),
            "batches": _batches(len(given), call["batch_size"], call["num_proc"] or 1),
            "share_of_bytes": _bytes(result) / max(_bytes(given), 1),
        }
    if name == "map" and not running.was_heard:
        rows = _some_rows(given), _some_rows(result)
        details |= recorder.aside("dropped-text", read_back, recorder, *rows, len(result) / len(given)) or {}
    stage = stages.stage_here(name, len(given), **details)
    recorder.runs.note_a_stage(replace(stage, rows_out=len(result)))


def filtered(recorder: Recorder, call: Arguments) -> Listening:
    return mapped(recorder, call, "filter")


def _tables(dataset: Any, rows: Sequence[int]) -> list[Any]:
    if dataset._indices is not None:
        rows = [dataset._indices.column(0)[row].as_py() for row in rows]
    return [dataset.data.fast_slice(row, 1) for row in rows]


def _some_rows(dataset: Any) -> list[Row]:
    """Their text and tokens, unless those are too large to read in a moment."""
    columns = [one.name for one in dataset.data.schema if not _NEITHER_TEXT_NOR_TOKENS.search(str(one.type))]
    # The same rows of a data set and of what a map made of it, where they are as many.
    rows = random.Random(0).sample(range(len(dataset)), min(ROWS_READ_BACK, len(dataset)))
    tables = [one.select(columns) for one in _tables(dataset, rows)]
    if sum(table.nbytes for table in tables) > BYTES_READ_BACK:
        return []
    return [table.to_pylist()[0] if columns else {} for table in tables]


def _batches(rows: int, batch_size: int | None, processes: int) -> int:
    shards = [rows // processes + (index < rows % processes) for index in range(min(processes, rows))]
    return sum(math.ceil(shard / batch_size) if batch_size and batch_size > 0 else 1 for shard in shards)


def _bytes(dataset: Any) -> float:
    """A selection shares the table of all the rows."""
    return float(dataset.data.nbytes * len(dataset) / max(dataset.data.num_rows, 1))
