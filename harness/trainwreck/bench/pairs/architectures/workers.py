"""What the fork server does with architectures: it forks a worker for each, and outlives those that die."""

import atexit
import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub.constants
import psutil
import transformers.utils.hub
from pydantic import ValidationError

from trainwreck.bench import machine
from trainwreck.bench.pairs.architectures.catalogue import properties_of
from trainwreck.bench.pairs.architectures.causes import explained
from trainwreck.bench.pairs.architectures.result import ArchitectureResult, tally
from trainwreck.bench.pairs.architectures.sweep import Request
from trainwreck.bench.pairs.architectures.targets import Target, all_targets, named_target
from trainwreck.bench.pairs.architectures.testing import Test, result, results_of
from trainwreck.bench.processes import Forked, import_ahead
from trainwreck.bench.server import Steps, Turn, in_turn, progress
from trainwreck.errors import InputError

# What each worker would otherwise import for itself, by the property that needs it.
_IMPORTS = {
    "fused-loss": "trl:SFTTrainer",
    "adapter": "peft.tuners.lora.bnb",
    "embedding-adapter": "peft.tuners.lora.bnb",
}
_ALWAYS = ("torch._dynamo", "transformers:LlamaForCausalLM", "torch.distributed.tensor")
_MOST_DEATHS = 2  # of one head: more would cost a time limit for each of its tests


@dataclass
class Architecture:
    """The tests of one architecture. Its worker appends each result to a file, which --resume reads too."""

    target: Target
    tests: list[Test]
    request: Request
    found: dict[Test, ArchitectureResult] = field(default_factory=dict)

    @property
    def file(self) -> Path:
        """Its name changes with the versions and the config, so that only results that still hold are kept."""
        target = self.target
        config = target.config.to_json_string() if target.config else ""
        digest = hashlib.sha256(f"{machine.versions()}{target.name}{target.remote_code}{config}".encode())
        name = re.sub(r"[^A-Za-z0-9_-]", "_", target.model_type)[:60]
        return self.request.folder / f"{name}-{digest.hexdigest()[:8]}.jsonl"

    def results(self) -> list[ArchitectureResult]:
        return [explained(self.found[test]) for test in self.tests]

    def run(self) -> Steps:
        file, deaths = self.file, Counter[str]()
        log = file.with_suffix(".log")
        if not self.request.resume:
            file.unlink(missing_ok=True)
            log.unlink(missing_ok=True)
        file.touch()
        self.request.scratch.mkdir(exist_ok=True)
        while self._left(file):
            with TemporaryDirectory(dir=self.request.scratch, ignore_cleanup_errors=True) as scratch:
                worker = Forked([lambda: self._work(file)], Path(scratch), log, self.request.time_limit)
                yield from self._watch(worker, file)
            if left := self._left(file):
                head, _ = left[0]
                deaths[head] += 1
                of_the_head = [test for test in left if test[0] == head]
                lost = of_the_head if deaths[head] >= _MOST_DEATHS else left[:1]
                how = f"the process {worker.error or 'ended with exit status 0'}"
                # These stay out of the file, and so get another try on --resume.
                self.found |= {
                    test: result(self.target, test, verdict="unbuilt", detail=how) for test in lost
                }

    def _left(self, file: Path) -> list[Test]:
        for line in file.read_bytes().splitlines():
            with suppress(ValidationError):
                one = ArchitectureResult.model_validate_json(line)
                self.found[one.head, one.property] = one
        return [test for test in self.tests if test not in self.found]

    def _work(self, file: Path) -> None:
        atexit._clear()  # the server's would delete the other workers' folders
        for found in results_of(self.target, self._left(file)):
            with file.open("a", encoding="utf-8") as kept:
                # The line break comes first, to end a line that a kill cut short.
                kept.write("\n" + found.model_dump_json(exclude_none=True))

    def _watch(self, worker: Forked, file: Path) -> Steps:
        size, limit = file.stat().st_size, self.request.memory_limit
        most_memory = psutil.Process().memory_info().rss + limit * 2**30
        while worker.poll():
            with suppress(psutil.Error):
                if psutil.Process(*worker.running).memory_info().rss > most_memory:
                    worker.error = f"took more than {limit:g} GiB"
            yield None
            if (grown := file.stat().st_size) > size:  # the time limit is for one test
                size, worker.started = grown, time.monotonic()


def run_all(request: Request) -> Iterator[str | list[ArchitectureResult] | None]:
    planned, done = plan(request), 0
    if not any(model.target.remote_code for model in planned):
        _go_offline()
    wanted = {name for model in planned for _, name in model.tests}
    import_ahead(sorted({*_ALWAYS, *(_IMPORTS[name] for name in wanted & _IMPORTS.keys())}))

    def steps(model: Architecture) -> Steps:
        nonlocal done
        yield from model.run()
        done += 1
        name = model.target.name or model.target.model_type
        yield progress(done, len(planned), f"{name}  {tally(one.verdict for one in model.results())}")

    yield from in_turn([Turn(1, steps(model)) for model in planned], request.jobs)
    yield [one for model in planned for one in model.results()]


def plan(request: Request) -> list[Architecture]:
    named = [
        named_target(name, request.remote_code, bool(request.heads)) for name in dict.fromkeys(request.models)
    ]
    planned = []
    for target in named or all_targets():
        heads = [head for head in target.heads if head in (request.heads or target.heads)]
        wanted = request.properties
        if tests := [
            (head, name) for head in heads for name in properties_of(head) if not wanted or name in wanted
        ]:
            planned.append(Architecture(target, tests, request))
        elif named:
            name = target.name or target.model_type
            raise InputError(
                f"--head and --property leave nothing to test for {name}. Its heads: {', '.join(target.heads)}"
            )
    index, count = request.shard
    return planned[index - 1 :: count]


def _go_offline() -> None:
    """The configs are read. Some models would fetch a kernel or a backbone, and trl would report its use."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    transformers.utils.hub._is_offline_mode = True  # before version 5
