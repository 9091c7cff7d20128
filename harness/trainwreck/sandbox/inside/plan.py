"""What every Python process of a trial must know, and how that reaches it."""

import base64
import json
import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from trainwreck.recorder.process.options import BOOT_FOLDER
from trainwreck.sandbox.inside.scratch import Scratch

Protection = Literal["overlay", "redirect"]
ALL_HOSTS = "all"
_ENTRY_PREFIX = f"{BOOT_FOLDER}{os.sep}trial="


@dataclass(frozen=True)
class Plan:
    options: str  # the recorder's, as JSON
    scratch_folder: str
    mailbox: str | None  # where another node records, if it shares this folder with the first
    hosts: list[str]  # HOST or HOST:PORT, to which the user allows more than downloads
    time_limit: float  # in seconds
    protection: Protection | None = (
        None  # that the user asked for. A redirect then needs no help from the kernel
    )

    @property
    def guards_network(self) -> bool:
        return ALL_HOSTS not in self.hosts

    @property
    def scratch(self) -> Scratch:
        return Scratch(Path(self.scratch_folder))

    @property
    def writable(self) -> list[str]:
        """The folders that are really written to."""
        return [str(self.scratch.writable), *filter(None, [self.mailbox])]

    def to_path_entry(self) -> str:
        """It travels in PYTHONPATH, which launchers pass on where they drop variables that they do not know."""
        packed = zlib.compress(json.dumps(asdict(self)).encode())
        return _ENTRY_PREFIX + base64.urlsafe_b64encode(packed).decode()

    @classmethod
    def from_path_entry(cls, entry: str) -> "Plan":
        packed = base64.urlsafe_b64decode(entry.removeprefix(_ENTRY_PREFIX))
        return cls(**json.loads(zlib.decompress(packed)))
