"""Checks whether the text that a `formatting_func` writes is in what the model will be fed."""

import re
from typing import Any

from trainwreck.recorder.integrations.trl.driver import TrlDriver
from trainwreck.recorder.integrations.trl.source import Source
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.probes.generators import undisturbed_generators
from trainwreck.run.events.data import Formatter

ROWS = 8
EXAMPLE_CHARACTERS = 160


class FormatterObserver(Observer):
    part = "formatter"

    def begin(self) -> None:
        run = self.run
        if isinstance(run.driver, TrlDriver) and run.driver.source is not None:
            run.note(_compare(run.driver.source, run.tokenizer, run.options.text))


def _compare(source: Source, tokenizer: Any, keep_text: bool) -> Formatter | None:
    if source.formatter is None or tokenizer is None or not hasattr(source.dataset, "select"):
        return None
    if "input_ids" not in source.dataset.column_names:
        return Formatter(pretokenized=False, rows=0, without_format=0)
    rows = source.dataset.select(range(min(ROWS, len(source.dataset)))).with_format(None)
    with undisturbed_generators(function=source.formatter):
        formatted = _format(source.formatter, rows)
    fed = [tokenizer.decode(ids) for ids in rows["input_ids"]][: len(formatted)]
    # Through the tokenizer and back, so that both sides have lost the same case, accents and spaces.
    wanted = [tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) for text in formatted]
    missing = [i for i, text in enumerate(fed) if not _holds(text, wanted[i], tokenizer.all_special_tokens)]
    result: dict[str, Any] = {"pretokenized": True, "rows": len(fed), "without_format": len(missing)}
    if missing and keep_text:
        result["formatted"] = formatted[missing[0]][:EXAMPLE_CHARACTERS]
        result["fed"] = fed[missing[0]][:EXAMPLE_CHARACTERS]
    return Formatter(**result)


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
