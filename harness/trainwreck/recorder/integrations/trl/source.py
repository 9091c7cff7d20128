"""The data set that the user gave a trl trainer, before it was filtered, shuffled or packed."""

import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainwreck.recorder.batches.row_index import Tokens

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


sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()  # by trainer


def _tokens_of(row: dict[str, Any], tokenizer: Any, text_column: str) -> list[int]:
    if "input_ids" in row:
        return row["input_ids"]
    content = (
        row["prompt"] + row["completion"]
        if "completion" in row
        else row.get("messages", row.get(text_column))
    )
    if isinstance(content, list):
        return tokenizer.encode(
            tokenizer.apply_chat_template(content, tokenize=False), add_special_tokens=False
        )
    text = content or " ".join(value for value in row.values() if isinstance(value, str))
    return tokenizer.encode(text.removesuffix(tokenizer.eos_token) + tokenizer.eos_token)


def original_of(trainer: Any, variables: list[Any]) -> Any:
    """The data set among `variables` that a trl trainer was built from, where only one can be it."""
    prepared = trainer.train_dataset
    if not hasattr(trainer, "_prepare_dataset") or not hasattr(prepared, "select"):
        return None
    variables = variables + [
        split for value in variables if isinstance(value, dict) for split in value.values()
    ]
    # `map` and `filter` hand a data set's info on, but nothing links it to its parent.
    candidates = {
        id(value): value for value in variables if type(value) is type(prepared) and value is not prepared
    }
    if getattr(trainer.args, "packing", False):
        fitting = [dataset for dataset in candidates.values() if _could_pack_into(dataset, prepared)]
    else:
        fitting = [dataset for dataset in candidates.values() if len(dataset) >= len(prepared)]
    return fitting[0] if len({len(dataset) for dataset in fitting}) == 1 == len(fitting) else None


def _could_pack_into(dataset: Any, packed: Any) -> bool:
    if "seq_lengths" not in packed.column_names:
        return True
    return len(dataset) == len(packed.with_format("arrow")["seq_lengths"][:].combine_chunks().flatten())
