"""The two debugging aids that come with the libraries. Each speaks by raising an error."""

from trainwreck.bench.peers.live import LiveRun
from trainwreck.bench.peers.tool import Message, Tool


class UnderflowOverflow(Tool):
    """What `TrainingArguments(debug="underflow_overflow")` attaches, and the same in a plain loop."""

    imports = ("transformers.debug_utils",)

    def attach(self, run: LiveRun) -> None:
        from transformers.debug_utils import DebugUnderflowOverflow

        run.on_trainer.append(lambda trainer: DebugUnderflowOverflow(trainer.model))
        run.on_loop.append(lambda loop: DebugUnderflowOverflow(loop.model))

    def stopped(self, error: Exception) -> Message | None:
        return Message("inf/nan", str(error)) if "inf/nan detected" in str(error) else None

    def cause(self, message: Message) -> str | None:
        return "fp16-overflow"  # its name and its documentation say so, and it prints the module


class DetectAnomaly(Tool):
    """`torch.autograd.set_detect_anomaly(True)` for the whole script."""

    def attach(self, run: LiveRun) -> None:
        import torch

        torch.autograd.set_detect_anomaly(True)

    def stopped(self, error: Exception) -> Message | None:
        return Message("nan", str(error)) if "returned nan values" in str(error) else None

    def cause(self, message: Message) -> str | None:
        return "fp16-overflow"  # it names only an operator, but that is what people turn it on to find
