"""Checks whether the text that a `formatting_func` writes is in what the model will be fed."""

import re
from typing import Any

from trainwreck.recorder.integrations.trl.driver import TrlDriver
from trainwreck.recorder.integrations.trl.source import Source
from trainwreck.recorder.probes.generators import undisturbed_generators
from trainwreck.recorder.probes.replay import ProbesAreOff
from trainwreck.recorder.probes.stock import HeldBack
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.records.base import Observer
from trainwreck.run.measurements.data import Formatter

ROWS = 8
EXAMPLE_CHARACTERS = 160


class FormatterObserver(Observer):
    part = "formatter"

    def begin(self) -> None:
        run = self.run
        if isinstance(run.driver, TrlDriver) and run.driver.source is not None:
            run.note(
                _compare(run.driver.source, run.driver.trainer.train_dataset, run.tokenizer, run.options)
            )


def _compare(source: Source, prepared: Any, tokenizer: Any, options: Options) -> Formatter | None:
    if source.formatter is None or tokenizer is None or not hasattr(source.dataset, "select"):
        return None
    if "input_ids" not in source.dataset.column_names:
        return Formatter(pretokenized=False, rows=0, without_format=0)
    if not options.probes:
        raise HeldBack("your formatting_func") if options.may_probe else ProbesAreOff
    rows = source.dataset.select(range(min(ROWS, len(source.dataset)))).with_format(None)
    with undisturbed_generators():
        formatted = _format(source.formatter, rows)
    fed = [tokenizer.decode(ids) for ids in rows["input_ids"]][: len(formatted)]
    # Through the tokenizer and back, so that both sides have lost the same case, accents and spaces.
    wanted = [tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) for text in formatted]
    missing = [i for i, text in enumerate(fed) if not _holds(text, wanted[i], tokenizer.all_special_tokens)]
    if missing and _was_formatted(prepared, rows[0], wanted[0], tokenizer):
        missing = []
    result: dict[str, Any] = {"pretokenized": True, "rows": len(fed), "without_format": len(missing)}
    if missing and options.text:
        result["formatted"] = formatted[missing[0]][:EXAMPLE_CHARACTERS]
        result["fed"] = fed[missing[0]][:EXAMPLE_CHARACTERS]
    return Formatter(**result)


def _was_formatted(prepared: Any, row: dict[str, Any], wanted: str, tokenizer: Any) -> bool:
    """Older trl formats even tokenized rows. It may pack or shuffle them too, so the formatter's own words count."""
    if not hasattr(prepared, "select") or "input_ids" not in prepared.column_names:
        return False
    first = prepared.select(range(min(ROWS, len(prepared)))).with_format(None)
    fed = [tokenizer.decode(ids) for ids in first["input_ids"]]
    if any(_holds(text, wanted, tokenizer.all_special_tokens) for text in fed[:1]):
        return True
    own_words = wanted
    for value in sorted((value for value in row.values() if isinstance(value, str) and value), key=len)[::-1]:
        decoded = tokenizer.decode(tokenizer.encode(value, add_special_tokens=False)).strip()
        own_words = own_words.replace(decoded or "\0", "\0")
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
