"""Starts the runs of `why` one by one, as trials that share one time limit, and shows how far they are."""

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO

from rich.console import Console
from rich.text import Text

from trainwreck.recorder.process.options import Experiment
from trainwreck.report.text import counted, plain
from trainwreck.sandbox.run import Trial
from trainwreck.why.course import Course
from trainwreck.why.search import Attempt, Stopped
from trainwreck.why.text import change_name, course_text

TAIL_BYTES = 20_000
TAIL_LINES = 40
LEAST_SHARE = 0.5  # of the quickest run's time, which must be left for another run to begin


@dataclass
class Attempts:
    run_trial: Callable[..., Trial]  # already given the command, its steps and its protection
    time_limit: float
    verbose: bool = False
    _began: float = field(default_factory=time.monotonic)
    _quickest: float | None = None
    _count: int = 0
    _interrupted: bool = False

    def __call__(self, experiment: Experiment) -> Attempt:
        if self._interrupted:
            raise Stopped("it was interrupted")
        if self._quickest is not None and self._left() < LEAST_SHARE * self._quickest:
            raise self._out_of_time()
        self._count += 1
        name = change_name(experiment.change, experiment.factor) if experiment.change else "as it is"
        title = f"run {self._count}: {name}{', again' if experiment.seed else ''}"
        began = time.monotonic()
        with tempfile.TemporaryFile() as output:
            try:
                trial = self._run(experiment, title, max(math.ceil(self._left()), 1), output)
            except KeyboardInterrupt:
                if self._count == 1:
                    raise
                self._interrupted = True
                raise Stopped("it was interrupted") from None
            tail = _tail(output)
        seconds = time.monotonic() - began
        if self._count == 1 or not trial.status:
            self._quickest = min(self._quickest or seconds, seconds)
        if self._count == 1 and trial.status:
            print(*map(plain, tail), sep="\n", file=sys.stderr)
        _say(f"{title}: {_summary(trial)}, {seconds:.0f} s")
        if trial.cut and self._count > 1 and self._left() <= 0:
            raise self._out_of_time()
        return Attempt(trial, _error_in(tail) or f"status {trial.status}")

    def _left(self) -> float:
        return self.time_limit - (time.monotonic() - self._began)

    def _out_of_time(self) -> Stopped:
        return Stopped(f"the time limit of {self.time_limit:g} s left no time for it (raise --timeout)")

    def _run(self, experiment: Experiment, title: str, time_limit: float, output: IO[bytes]) -> Trial:
        console = Console(stderr=True, quiet=self.verbose)
        if self.verbose or not console.is_terminal:
            _say(f"{title} ...")
        with console.status(Text(title)) as status:
            return self.run_trial(
                time_limit,
                variables={"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")},
                output=None if self.verbose else output,
                say=_say if self._count == 1 else lambda _: None,
                experiment=experiment,
                on_step=lambda step: status.update(
                    Text(f"{title}: step {step}" if step else f"{title}: starting")
                ),
            )


def _say(news: str) -> None:
    print(f"trainwreck: {plain(news)}", file=sys.stderr, flush=True)


def _summary(trial: Trial) -> str:
    course = max(map(Course.of, trial.runs), key=lambda one: one.steps, default=None)
    if course is None or not course.steps:
        return "no step"
    return f"{course.curve} {course_text(course)} in {counted(course.steps, 'step')}"


def _tail(output: IO[bytes]) -> list[str]:
    output.seek(max(output.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
    lines = output.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-TAIL_LINES:]


def _error_in(lines: Sequence[str]) -> str | None:
    """Its class alone, since a message may hold a key. A launcher prints its own error after the script's."""
    errors = re.findall(r"\b([A-Z]\w*(?:Error|Exception)): ", "\n".join(lines))
    return next((name for name in reversed(errors) if name != "ChildFailedError"), None)
