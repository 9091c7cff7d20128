"""trainproof's Trainer callback with its opt-in objective checks, its tokenizer pre-flight, and `trainproof doctor`.

The callback's checks of the curve are those of `doctor`, which also reads the log of a plain loop.
"""

import io
import re
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from trainwreck.bench.peers.adapters.batches import PlainBatches
from trainwreck.bench.peers.adapters.console import json_printed_by
from trainwreck.bench.peers.live import LiveRun
from trainwreck.bench.peers.tool import Message, Tool

ALARMS = ("WARN", "FAIL")
# It says this of nearly every tokenizer, so counting it would add false alarms and no catch.
ROUTINE = "TP-PRE-NO-EOS-APPEND"
CAUSES = {
    "labels are pre-shifted": "labels-misaligned",
    "never appears as a training target": "eos-never-trained",  # without asking whether that class is EOS
    "TP-PRE-PAD-EQUALS-EOS": "eos-never-trained",
    "TP-NAN-GRAD": "fp16-overflow",  # its evidence names fp16 weights
    "TP-ZERO-GRAD": "adapter-frozen",  # its evidence says that every parameter may be frozen
    "TP-ZERO-LOSS": "no-supervised-tokens",
    "TP-ZERO-LR": "schedule-out-of-step",
}


class Trainproof(Tool):
    package = "trainproof"
    imports = ("trainproof.cli", "trainproof.preflight")

    def attach(self, run: LiveRun) -> None:
        from trainproof.integrations.hf import TrainproofCallback
        from trainproof.preflight import check_tokenizer

        class ToolAlarm(TrainproofCallback):
            def on_train_begin(self, *values: Any, **parts: Any) -> None:
                parts["train_dataloader"] = PlainBatches(parts["train_dataloader"])
                with redirect_stdout(io.StringIO()) as printed:
                    super().on_train_begin(*values, **parts)
                for text, evidence in re.findall(r"\[FAIL\] (.+)\n\s*(.*)", printed.getvalue()):
                    run.say(text, evidence)
                tokenizer = parts.get("processing_class")
                for finding in check_tokenizer(tokenizer) if hasattr(tokenizer, "eos_token") else ():
                    if finding["level"] in ALARMS and finding["id"] != ROUTINE:
                        run.say(finding["id"], finding["message"])

        run.on_trainer.append(lambda trainer: trainer.add_callback(ToolAlarm(objective_check=True)))

    def read_log(self, trainer_state: Path) -> Iterable[Message]:
        from trainproof.cli import main

        for report in json_printed_by(main, "doctor", trainer_state, "--json").get("reports", ()):
            for finding in report["findings"]:
                if finding["level"] in ALARMS:
                    yield Message(finding["id"], finding["message"])

    def cause(self, message: Message) -> str | None:
        return next((cause for words, cause in CAUSES.items() if words in message.kind), None)
