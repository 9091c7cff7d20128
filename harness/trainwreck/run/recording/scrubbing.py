"""Takes out, as they are read, the strings that earlier releases stored and that may hold a secret."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainwreck.run.literals import OMITTED, excerpt_lines, public_name
from trainwreck.run.measurements.agreement import LossTerms, ReplacedMethods
from trainwreck.run.measurements.context import LibraryWarning, Place
from trainwreck.run.model import Alarm
from trainwreck.run.records.base import Record
from trainwreck.run.records.pauses import Pause
from trainwreck.run.records.progress import BlindSpot, Log

# Of a warning that was stored whole, only the words by which detectors know it are sure to be the library's.
_KNOWN_WARNINGS = re.compile(
    "is usually expected at index|rescale already rescaled|changes the base weights of the model"
    "|parameter group with duplicate parameters|no gradient clipping|default `max_length`|packing|[Pp]adding-free"
    "|incompatible with gradient checkpointing|tie_word_embeddings|rounding errors|in eval mode"
    "|Could not find (?:response|instruction) key|Mismatch between tokenized prompt|right-padding was detected"
    r"|None of the inputs have requires_grad|lr_scheduler\.step|newly initialized|were not used when|MISSING"
    "|missing adapter keys|passing in an `attention_mask`|formatting function|formatting_func|Using a target size"
)
_QUOTED_EXCEPTION = re.compile(r"(?<=\w)\(.*", re.DOTALL)
_QUOTED_WARNING = re.compile(r"(?<=\w warned: ).*")


class Scrubber:
    """Remembers what it has changed, since the alarms of the same run may quote that."""

    def __init__(self) -> None:
        self.changed: dict[str, str] = {}

    def record(self, record: Record) -> Record:
        match record:
            case Place(source=list(source)):
                code = self._lines(source)
                named = set(re.findall(r"\w+", " ".join(code)))
                arguments = {name: line for name, line in record.arguments.items() if name in named}
                return replace(record, source=code, arguments=arguments)
            case Pause():
                stack = [replace(one, source=self._line(one.source)) for one in record.stack]
                return replace(record, stack=stack)
            case LossTerms():
                return replace(record, constants=[self._with_code(one) for one in record.constants])
            case ReplacedMethods():
                return replace(record, found=[self._with_code(one) for one in record.found])
            case LibraryWarning(own_words=False):
                self.changed[record.message] = _known_words(record.message)
                return replace(record, message=self.changed[record.message])
            case BlindSpot(failed=True):
                return replace(record, why=_QUOTED_EXCEPTION.sub(")", record.why))
            case Log():
                return replace(record, values={public_name(name): one for name, one in record.values.items()})
        return record

    def _with_code(self, owner: Any) -> Any:
        return replace(owner, text=self._line(owner.text))

    def _line(self, line: str | None) -> str | None:
        return (line and self._lines([line])[0]) or None

    def _lines(self, lines: list[str]) -> list[str]:
        code = excerpt_lines(lines)
        self.changed |= {was: now for was, now in zip(lines, code, strict=True) if was != now}
        return code


def scrubbed_alarm(alarm: Alarm, changed: Mapping[str, str]) -> Alarm:
    longest_first = sorted(changed, key=len, reverse=True)

    def quoted_warning(quote: re.Match[str]) -> str:
        start = quote[0].removesuffix(OMITTED)
        return next((changed[was] for was in longest_first if was.startswith(start)), quote[0])

    def scrubbed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: scrubbed(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(scrubbed, value))
        if not isinstance(value, str):
            return value
        # A line of code or a warning is quoted alone, or at the end of a line of the message.
        lines = _QUOTED_WARNING.sub(quoted_warning, value).split("\n")
        ends = [next((was for was in longest_first if line.endswith(was)), "") for line in lines]
        return "\n".join(
            line.removesuffix(end) + changed.get(end, "") for line, end in zip(lines, ends, strict=True)
        )

    source = (alarm.source and excerpt_lines([scrubbed(alarm.source)])[0]) or None
    return replace(alarm, message=scrubbed(alarm.message), evidence=scrubbed(alarm.evidence), source=source)


def _known_words(message: str) -> str:
    known = dict.fromkeys(_KNOWN_WARNINGS.findall(message))
    return OMITTED + "".join(f" {words} {OMITTED}" for words in known)
