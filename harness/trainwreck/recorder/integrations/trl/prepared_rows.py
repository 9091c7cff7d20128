"""What SFTTrainer's preparation did to the user's rows: whether it formatted them, and which it dropped."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainwreck.recorder.integrations.trl.driver import TrlDriver
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.probes.generators import undisturbed_generators
from trainwreck.recorder.probes.replay import ProbesAreOff
from trainwreck.recorder.probes.stock import HeldBack
from trainwreck.recorder.records.batch.special_tokens import decoded
from trainwreck.run.measurements.data import DroppedRows, Formatter
from trainwreck.run.tokens import IGNORED

ROWS_FORMATTED, EXAMPLE_CHARACTERS = 8, 160
MAX_ROWS_READ, MAX_ROWS_NAMED = 20_000, 100
_CHUNK_ROWS = 500


def formatter(run: RunState) -> Formatter | None:
    """Whether the text that a `formatting_func` writes is in what the model will be fed."""
    driver, tokenizer, options = run.driver, run.tokenizer, run.options
    if not isinstance(driver, TrlDriver) or (source := driver.source) is None:
        return None
    if source.formatter is None or tokenizer is None or not hasattr(source.dataset, "select"):
        return None
    if "input_ids" not in source.dataset.column_names:
        return Formatter(pretokenized=False, rows=0, without_format=0)
    if not options.probes:
        raise HeldBack("your formatting_func") if options.may_probe else ProbesAreOff
    rows = _first_rows(source.dataset)
    with undisturbed_generators():
        formatted = _format(source.formatter, rows)
    fed = [decoded(tokenizer, ids) for ids in rows["input_ids"]][: len(formatted)]
    wanted = [_there_and_back(text, tokenizer) for text in formatted]
    missing = [i for i, text in enumerate(fed) if not _holds(text, wanted[i], tokenizer.all_special_tokens)]
    if missing and _was_formatted(driver.trainer.train_dataset, rows[0], wanted[0], tokenizer):
        missing = []
    shown = {"formatted": formatted, "fed": fed} if missing and options.text else {}
    example: dict[str, Any] = {name: texts[missing[0]][:EXAMPLE_CHARACTERS] for name, texts in shown.items()}
    return Formatter(pretokenized=True, rows=len(fed), without_format=len(missing), **example)


def _first_rows(dataset: Any) -> Any:
    return dataset.select(range(min(ROWS_FORMATTED, len(dataset)))).with_format(None)


def _there_and_back(text: str, tokenizer: Any) -> str:
    """So that it has lost the same case, accents and spaces as what is fed."""
    return decoded(tokenizer, tokenizer.encode(text, add_special_tokens=False))


def _was_formatted(prepared: Any, row: dict[str, Any], wanted: str, tokenizer: Any) -> bool:
    """Older trl formats even tokenized rows. It may pack or shuffle them too, so the formatter's own words count."""
    if not hasattr(prepared, "select") or "input_ids" not in prepared.column_names:
        return False
    fed = [decoded(tokenizer, ids) for ids in _first_rows(prepared)["input_ids"]]
    if any(_holds(text, wanted, tokenizer.all_special_tokens) for text in fed[:1]):
        return True
    own_words = wanted
    for value in sorted((value for value in row.values() if isinstance(value, str) and value), key=len)[::-1]:
        own_words = own_words.replace(_there_and_back(value, tokenizer).strip() or "\0", "\0")
    pieces = [piece for piece in map("".join, map(str.split, own_words.split("\0"))) if piece]
    return bool(pieces) and any(all(piece in "".join(text.split()) for piece in pieces) for text in fed)


def _format(formatter: Any, rows: Any) -> list[str]:
    """A formatter takes one row or, as older trl had it, a batch of them."""
    try:
        texts = [formatter(row) for row in rows]
    except Exception:  # whatever one that expects a batch makes of a row
        texts = []
    if texts and all(isinstance(text, str) for text in texts):
        return texts
    return list(formatter(rows[:]))[: len(rows)]


def _holds(fed: str, wanted: str, special_tokens: list[str]) -> bool:
    """The fed text may be cut short, but starts as the formatted text does."""
    ignored = re.compile("|".join([*map(re.escape, special_tokens), r"\s"]))
    fed, wanted = ignored.sub("", fed), ignored.sub("", wanted)
    return wanted in fed or wanted.startswith(fed)


def dropped_rows(run: RunState) -> DroppedRows | None:
    """Where fewer rows are trained on than were given, since truncation left them no label."""
    driver, limit = run.driver, run.settings.get("max_length")
    if not isinstance(driver, TrlDriver) or (source := driver.source) is None or source.tokenized is None:
        return None
    if not limit or run.settings.get("packing") or driver.objective or run.writer.rank:
        return None
    given, kept = len(source.dataset), len(driver.trainer.train_dataset)
    most = min(MAX_ROWS_NAMED, max(given - kept, 0))
    if lost := dict(islice(_without_labels(source.tokenized, driver.trainer, limit), most)):
        return DroppedRows(
            given=given, kept=kept, max_length=limit, rows=list(lost), longest=max(lost.values())
        )
    return None


def _without_labels(tokenized: Any, trainer: Any, limit: int) -> Iterator[tuple[int, int]]:
    masks = ["assistant_masks", *["completion_mask"] * bool(getattr(trainer, "completion_only_loss", True))]
    names = ["labels"] if "labels" in tokenized.column_names else masks
    names = [name for name in names if name in tokenized.column_names]
    if not names:
        return
    from_end = getattr(trainer.args, "truncation_mode", None) == "keep_end"
    kept = slice(-limit, None) if from_end else slice(limit)
    tables = islice(
        tokenized.with_format("arrow", columns=names).iter(_CHUNK_ROWS), MAX_ROWS_READ // _CHUNK_ROWS
    )
    rows = (row for table in tables for row in zip(*(table[name].to_numpy() for name in names), strict=True))
    for number, columns in enumerate(rows):
        counts = columns[0] != IGNORED if names == ["labels"] else columns[0] * columns[-1] != 0
        if not counts[kept].any():
            yield number, len(counts)
