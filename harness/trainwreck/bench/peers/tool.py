"""The form of an adapter."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainwreck.bench.peers.live import LiveRun
from trainwreck.bench.peers.message_log import MessageLog
from trainwreck.run.model import Run


@dataclass(frozen=True)
class Message:
    """A warning or an error. `kind` is the same wherever the same check fires."""

    kind: str
    text: str = ""


class Launch(MessageLog):
    """For a tool that starts the script itself. `script` and `reference` are a path and its arguments.

    `reference` is a sound run of the same script on a seed that is not scored. `shared` is one folder for all
    the runs of a case, which may run at the same time.
    """

    def __init__(self, folder: Path, script: list[str], reference: list[str], shared: Path) -> None:
        super().__init__(folder)
        self.script, self.reference, self.shared = script, reference, shared


class Tool:
    """Override one or more of `read_log`, `read_recording`, `attach` and `launch`."""

    package: str | None = None  # the distribution that must be installed; results name its version
    imports: tuple[str, ...] = ()  # loaded before the runs start, and so left out of the tool's time
    costly = False  # then it runs only on the cases given to --costly

    def read_log(self, trainer_state: Path) -> Iterable[Message]:
        """Judge one training run from its `trainer_state.json`."""
        return ()

    def read_recording(self, run: Run) -> Iterable[Message]:
        """Judge one training run from what `trainwreck watch` recorded."""
        return ()

    def attach(self, run: LiveRun) -> None:
        """Called in each rank's process, before the script starts."""

    def launch(self, run: Launch) -> None:
        """Called in place of the script, for a tool that has to start it itself. One rank only."""

    def stopped(self, error: Exception) -> Message | None:
        """What the tool meant by the error that ended a live run. None: it was no finding, but a failure."""
        return None

    def cause(self, message: Message) -> str | None:
        """The name of our cause detector for the fault that the message names. None for a symptom."""
        return None

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Tool, method)

    @property
    def trains(self) -> bool:
        """Whether it needs runs of its own."""
        return self.overrides("attach") or self.overrides("launch")
