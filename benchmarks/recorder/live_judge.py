"""The CPU time of the `trainwreck watch` process, which reads and judges, over that of the run that it watches."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from overhead import PLAIN, START_STEPS, WORKLOADS, train

MAX_SHARE = 0.003
STEPS = 4000  # of the workload with the shortest steps, which writes the most for each second of training
_WAITING = "waiting for the benchmark"


class _Turns:
    """In the place of the pipe by which runs take turns: it waits after the start, and after the last step."""

    def __init__(self, turn: int) -> None:
        self._turn, self._step = turn, 0

    def send(self, _: float) -> None:
        if self._step in (START_STEPS, START_STEPS + STEPS):
            print(_WAITING, file=sys.__stdout__, flush=True)
            sys.stdin.readline()

    def recv(self) -> None:
        self._step += self._turn


def report(scratch: Path) -> bool:
    line = [sys.executable, "-m", "trainwreck", "watch", "--out", str(scratch), __file__, str(scratch)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        watcher, marks = psutil.Process(process.pid), []
        for _ in range(2):
            next(line for line in process.stdout if _WAITING.encode() in line)  # libraries print too
            time.sleep(2)  # for the judge to catch up
            marks.append((_cpu_seconds(watcher), sum(map(_cpu_seconds, watcher.children()))))
            process.stdin.write(b"\n")
    (start, run_start), (end, run_end) = marks
    share = (end - start) / (run_end - run_start)
    print(f"The live judge, up to step {START_STEPS}, with its imports: {start:.2f} s of CPU")
    print(f"Over the next {STEPS:,} steps: {end - start:.2f} s against the run's {run_end - run_start:.0f} s")
    print(f"That is {share:.2%}. Target: {MAX_SHARE:.1%}")
    return share <= MAX_SHARE


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


if __name__ == "__main__":
    work = replace(WORKLOADS["2-layer"], steps=STEPS)
    turns: Any = _Turns(work.turn)
    train(PLAIN, work, Path(sys.argv[1]), "cpu", turns)
