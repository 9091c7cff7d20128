"""What a tool gets that starts the script itself."""

from pathlib import Path

from trainwreck.bench.peers.message_log import MessageLog


class Launch(MessageLog):
    """`script` and `reference` are a path and its arguments.

    `reference` is a sound run of the same script on a seed that is not scored. `shared` is one folder for all
    the runs of a case, which may run at the same time.
    """

    def __init__(self, folder: Path, script: list[str], reference: list[str], shared: Path) -> None:
        super().__init__(folder)
        self.script, self.reference, self.shared = script, reference, shared
