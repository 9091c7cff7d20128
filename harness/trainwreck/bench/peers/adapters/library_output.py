"""The baseline: a user who reads every warning and error that the libraries print, and looks for NaN in the log."""

import json
import logging
import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainwreck.bench.peers.live import LiveRun
from trainwreck.bench.peers.tool import Message, Tool

# That user knows to pass over what is about the machine or about a future release.
ROUTINE = re.compile(r"deprecat|pin_memory|kernel version|mtime|Paged optimizers", re.IGNORECASE)
CAUSES = {
    "formatting function": "formatter-skipped",
    "right-padding was detected": "right-padded-prompts",
    "missing adapter keys": "weights-not-loaded",
    "with PEFT for a second time": "weights-not-loaded",
    "Merge lora module to 4-bit": "merge-loses-adapter",
    "None of the inputs have requires_grad": "no-gradient",
    "Could not find response key": "no-supervised-tokens",
}
_KIND_CHARACTERS = 60


class LibraryOutput(Tool):
    def attach(self, run: LiveRun) -> None:
        show, make_record = warnings.showwarning, logging.getLogRecordFactory()

        def tool_output(text: str) -> None:
            text = " ".join(text.split())
            if not ROUTINE.search(text):
                run.say(re.sub(r"\S*/\S*|\d+", "#", text)[:_KIND_CHARACTERS], text)

        def hear_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
            if not issubclass(category, DeprecationWarning | FutureWarning):
                tool_output(str(message))
            show(message, category, *where, **more)

        def hear_record(*values: Any, **settings: Any) -> logging.LogRecord:
            record = make_record(*values, **settings)
            if record.levelno >= logging.WARNING:
                tool_output(record.getMessage())
            return record

        warnings.showwarning = hear_warning
        logging.setLogRecordFactory(hear_record)

    def stopped(self, error: Exception) -> Message | None:
        return Message(type(error).__name__, str(error))

    def read_log(self, trainer_state: Path) -> Iterable[Message]:
        log = json.loads(trainer_state.read_bytes())["log_history"]
        for name in ("loss", "eval_loss", "grad_norm"):
            if any(not math.isfinite(entry.get(name) or 0) for entry in log):
                yield Message(f"{name} is not finite")

    def cause(self, message: Message) -> str | None:
        return next((cause for words, cause in CAUSES.items() if words in message.text), None)
