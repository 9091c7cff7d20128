"""What the command asks about the architectures, and how it has the fork server find out."""

import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from trainwreck.bench.pairs.architectures.catalogue import HEADS, PROPERTIES
from trainwreck.bench.pairs.architectures.result import ArchitectureResult
from trainwreck.bench.selection import require_known
from trainwreck.bench.server import Tell, serve


@dataclass(frozen=True)
class Request:
    models: tuple[str, ...]  # none for all
    folder: Path  # for the logs and the finished results
    heads: tuple[str, ...] = ()
    properties: tuple[str, ...] = ()
    shard: tuple[int, int] = (1, 1)
    remote_code: bool = False
    resume: bool = False
    jobs: int = 1
    time_limit: float = 300.0  # seconds for one test
    memory_limit: float = 4.0  # GiB for one model

    def __post_init__(self) -> None:
        require_known("head", self.heads, [*HEADS])
        require_known("property", self.properties, [*PROPERTIES])

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    def words(self) -> list[str]:
        """The options that decide what is tested."""
        lists = {"--model": self.models, "--head": self.heads, "--property": self.properties}
        return [
            *([] if self.models else ["--all-models"]),
            *(word for option, values in lists.items() for value in values for word in (option, value)),
            *(["--shard", "{}/{}".format(*self.shard)] if self.shard[1] > 1 else []),
            *(["--trust-remote-code"] if self.remote_code else []),
        ]


def sweep(request: Request, tell: Tell) -> list[ArchitectureResult]:
    """The caller holds the output folder."""
    # accelerate imports DeepSpeed wherever it is installed, which takes seconds and serves no test here.
    # Where `kernels` is optional, and installed, some models fetch GPU kernels from the Hub as they are built.
    hidden = ["deepspeed", *["kernels"] * (Version(version("transformers")) < Version("5.19"))]
    request.folder.mkdir(exist_ok=True)
    work, log = f"{__package__}.workers:run_all", request.folder / "_server.log"
    try:
        return serve(work, [request], {"CUDA_VISIBLE_DEVICES": ""}, log, tell, hidden)
    finally:
        shutil.rmtree(request.scratch, ignore_errors=True)
