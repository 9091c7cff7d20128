"""The file in which a live run keeps what its tool said. Every rank appends to it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

Role = Literal["alarm", "stop", "cannot"]
_FILE = "said.jsonl"  # kept runs of every release hold it under this name


@dataclass(frozen=True)
class LoggedMessage:
    role: Role  # `stop` is an alarm that ended the run; `cannot` gives the reason why the tool did not run
    kind: str
    text: str
    step: int | None


class MessageLog:
    """`folder` is the run's own, and the tool may write there too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.step: int | None = None  # the optimizer step under way, counted from 1
        self._kinds: set[str] = set()

    def say(self, kind: str, text: str = "", step: int | None = None) -> None:
        """Pass on a warning or an error. Give `step` where the tool could have spoken before now."""
        if kind not in self._kinds:
            self._kinds.add(kind)
            self.note(LoggedMessage("alarm", kind, text, self.step if step is None else step))

    def cannot(self, reason: str) -> None:
        """The tool does not apply to this script, which is then neither caught nor missed."""
        self.note(LoggedMessage("cannot", "", reason, None))

    def note(self, message: LoggedMessage) -> None:
        with (self.folder / _FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(message)) + "\n")


def read_message_log(folder: Path) -> list[LoggedMessage]:
    file = folder / _FILE
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return [LoggedMessage(**json.loads(line)) for line in lines]
