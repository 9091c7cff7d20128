"""`runmedic diagnose`. A finding lists several likely causes, and the first is taken as its answer."""

from collections.abc import Iterable
from pathlib import Path

from trainwreck.bench.peers.adapters.console import json_printed_by
from trainwreck.bench.peers.tool import Message, Tool

CAUSES = {
    "Individual bad batches": "outlier-samples",
    "a single bad batch": "outlier-samples",
    "not passed to the optimizer": "optimizer-misses-weights",
    "fp16": "fp16-overflow",
    "attention logits overflowing": "fp16-overflow",
    "scheduler misconfigured": "schedule-out-of-step",
}


class Runmedic(Tool):
    package = "runmedic"
    imports = ("runmedic.cli",)

    def read_log(self, trainer_state: Path) -> Iterable[Message]:
        from runmedic.cli import main

        for run in json_printed_by(main, "diagnose", trainer_state, "--json"):
            for finding in run["findings"]:
                if finding["severity"] != "info":
                    yield Message(
                        finding["check"], ". ".join([finding["title"], *finding["likely_causes"][:1]])
                    )

    def cause(self, message: Message) -> str | None:
        return next((cause for words, cause in CAUSES.items() if words in message.text), None)
