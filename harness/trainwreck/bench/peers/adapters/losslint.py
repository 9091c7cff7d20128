"""`losslint check`, at its default thresholds.

It gives stagnation and the onset of overfitting as `info`. They count, as under its `--fail-severity info`:
stagnation is its only word for a run that never learns.
"""

from collections.abc import Iterable
from pathlib import Path

from trainwreck.bench.peers.adapters.console import json_printed_by
from trainwreck.bench.peers.tool import Message, Tool

CAUSES = {"loss_spike": "outlier-samples"}  # it asks: "data shard or LR bug?"


class Losslint(Tool):
    package = "losslint"
    imports = ("losslint.cli",)

    def read_log(self, trainer_state: Path) -> Iterable[Message]:
        from losslint.cli import main

        report = json_printed_by(main, "check", trainer_state, "--format", "json")
        return [Message(finding["check"], finding["message"]) for finding in report["findings"]]

    def cause(self, message: Message) -> str | None:
        return CAUSES.get(message.kind)
