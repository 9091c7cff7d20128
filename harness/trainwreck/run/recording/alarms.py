"""The warnings and errors that were printed while a run lasted. They lie beside its first rank's events."""

import contextlib
import json
from collections.abc import Iterator

from trainwreck.run import format
from trainwreck.run.folder import ALARMS_SUFFIX, open_private
from trainwreck.run.model import Alarm
from trainwreck.run.recording.process import MAX_LINE_BYTES, RankLog
from trainwreck.run.recording.validation import DAMAGE, validator


def write_alarm(log: RankLog, alarm: Alarm) -> None:
    # The recorder has already warned of a folder that is gone or full.
    with contextlib.suppress(OSError), open_private(log.file(ALARMS_SUFFIX), "ab") as file:
        file.write(format.to_line({"run": log.number, **vars(alarm)}))


def read_alarms(log: RankLog) -> Iterator[Alarm]:
    """A damaged line is passed over: it was a verdict, and the evidence is elsewhere."""
    with contextlib.suppress(OSError), log.file(ALARMS_SUFFIX).open("rb") as file:
        for line in file.read(MAX_LINE_BYTES).splitlines(keepends=True):
            with contextlib.suppress(*DAMAGE):
                if format.is_intact(line) and (record := json.loads(line))["run"] == log.number:
                    yield validator(Alarm)(record)
