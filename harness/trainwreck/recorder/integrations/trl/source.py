"""The data set that the user gave a trl trainer, heard before it is filtered, shuffled or packed."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainwreck.recorder.batches.row_index import Tokens
from trainwreck.recorder.integrations.inventory import PREPARATION, SCORING
from trainwreck.recorder.process.patching import Arguments, Listening, wrap_in_every_subclass
from trainwreck.recorder.process.recorder import Recorder

TOKEN_COLUMNS = ("input_ids", "chosen_ids", "chosen_input_ids")
CHUNK_ROWS = 1000


@dataclass
class Source:
    dataset: Any
    formatter: Callable[..., Any] | None = None
    tokenized: Any = None  # the same rows in the same order, where the recorder saw trl tokenize them

    def token_chunks(self, tokenizer: Any, text_column: str) -> Iterator[tuple[Tokens, Tokens]]:
        if self.tokenized is not None:
            return self._from_arrow()
        # A copy, since this is read on another thread than the script's.
        return self._tokenize_again(copy.deepcopy(tokenizer), text_column)

    def _from_arrow(self) -> Iterator[tuple[Tokens, Tokens]]:
        column = next(name for name in TOKEN_COLUMNS if name in self.tokenized.column_names)
        for table in self.tokenized.with_format("arrow", columns=[column]).iter(CHUNK_ROWS):
            rows = table[column].combine_chunks()
            yield rows.flatten().to_numpy(), rows.value_lengths().to_numpy()

    def _tokenize_again(self, tokenizer: Any, text_column: str) -> Iterator[tuple[Tokens, Tokens]]:
        """For a trainer that was built before it was watched."""
        for start in range(0, len(self.dataset), CHUNK_ROWS):
            chunk = self.dataset.select(range(start, min(start + CHUNK_ROWS, len(self.dataset))))
            rows = [_tokens_of(row, tokenizer, text_column) for row in chunk.with_format(None)]
            yield np.concatenate(rows), np.array([len(row) for row in rows])


sources = weakref.WeakKeyDictionary[Any, Source]()  # by trainer


class _InPreparation(threading.local):
    source: Source | None = None
    aligned: Any = None  # the latest data set that has the source's rows, in its order


_now = _InPreparation()


def follow_subclasses(trainer: Any, _: str) -> None:
    wrap_in_every_subclass(trainer, PREPARATION, SCORING)


def prepare(_: Recorder, call: Arguments) -> Listening:
    trainer, dataset, given = call.args[0], call["dataset"], call.named()
    # Old versions do not say which data set this is, and prepare the training set first.
    if _now.source is not None or trainer in sources or given.get("dataset_name", "train") != "train":
        return
    source = Source(dataset, given.get("formatting_func"), _if_tokenized(dataset))
    _now.source, _now.aligned = source, dataset
    try:
        yield
    finally:
        _now.source = _now.aligned = None
    sources[trainer] = source


def mapped(_: Recorder, call: Arguments) -> Listening:
    """Notes the first tokenized data set that comes from the user's by maps that keep every row in place."""
    source, dataset = _now.source, call.args[0]
    if source is not None and source.tokenized is None and dataset is _now.aligned:
        result = yield
        if len(result) == len(dataset):
            _now.aligned, source.tokenized = result, _if_tokenized(result)


def _if_tokenized(dataset: Any) -> Any:
    columns = getattr(dataset, "column_names", None) or ()
    return dataset if hasattr(dataset, "__len__") and any(name in columns for name in TOKEN_COLUMNS) else None


def _tokens_of(row: dict[str, Any], tokenizer: Any, text_column: str) -> list[int]:
    if "input_ids" in row:
        return row["input_ids"]
    content = row.get("messages", row.get(text_column))
    if "completion" in row:
        content = row["prompt"] + row["completion"]
    if isinstance(content, list):
        rendered = tokenizer.apply_chat_template(content, tokenize=False)
        return tokenizer.encode(rendered, add_special_tokens=False)
    text = content or " ".join(value for value in row.values() if isinstance(value, str))
    return tokenizer.encode(text.removesuffix(tokenizer.eos_token) + tokenizer.eos_token)


def original_of(trainer: Any, variables: list[Any]) -> Any:
    """The data set among `variables` that a trl trainer was built from, where only one can be it."""
    prepared = trainer.train_dataset
    if not hasattr(trainer, "_prepare_dataset") or not hasattr(prepared, "select"):
        return None
    splits = [split for value in variables if isinstance(value, dict) for split in value.values()]
    # `map` and `filter` hand a data set's info on, but nothing links it to its parent.
    others = {
        id(one): one for one in variables + splits if type(one) is type(prepared) and one is not prepared
    }
    packs = getattr(trainer.args, "packing", False)
    fitting = [one for one in others.values() if _could_become(one, prepared, packs)]
    return fitting[0] if len(fitting) == 1 else None


def _could_become(dataset: Any, prepared: Any, packs: bool) -> bool:
    if not packs:
        return len(dataset) >= len(prepared)
    if "seq_lengths" not in prepared.column_names:
        return True
    return len(dataset) == len(prepared.with_format("arrow")["seq_lengths"][:].combine_chunks().flatten())
