"""Tiny cases for the bench's own tests. Most train nothing, and so need no torch."""

import io
import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

from tools import pages
from trainwreck import cli
from trainwreck.bench.report import page, plot

DECLARATION = """
title = "A made-up failure"
family = "data"
fidelity = "simulated"
cause_status = "hypothesis"
source = "None"
symptoms = ["my loss is high"]
libraries = []
not_reproduced = []
{settings}

[fault]
begins = 3
causes = ["outlier-samples"]

[outcome]
measure = "Final loss"
at_most = 2

[arms.broken]
about = "As reported."
[arms.fixed]
about = "With the fix."
[arms.hope]
about = "An attempt."
"""

CONTROL = """
title = "A made-up healthy run"
family = "data"
libraries = []

[outcome]
measure = "Final loss"
at_most = 2

[arms.healthy]
about = "Nothing is wrong."
"""

SCRIPT = """
import argparse, json, os, subprocess, sys, time
from pathlib import Path

parser = argparse.ArgumentParser()
for name in ("--arm", "--seed", "--out", "--device"):
    parser.add_argument(name)
parser.add_argument("--prepare", action="store_true")
args = parser.parse_args()
arm, seed = args.arm, int(args.seed or 0)
notes = Path(__file__).parents[2] / "notes"
with (notes / "starts").open("a") as starts:
    print(Path(__file__).parent.name, arm or "prepare", file=starts)
if args.prepare:
{prepare}
    sys.exit()
outcome = (1 if arm in ("fixed", "healthy") else 5) + seed / 10
{body}
if os.environ.get("RANK", "0") == "0":
    curves = {{"loss": [[step, 1 / step] for step in range(1, 9)]}}
    Path(args.out, "outcome.json").write_text(json.dumps({{"outcome": outcome, "curves": curves}}))
"""

# Leaves a process in a session of its own, as torchrun does, and notes both ids.
HANG = """
if arm == "fixed" and not (notes / "recovered").exists():
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    (notes / "pids.new").write_text(f"{os.getppid()} {os.getpid()} {sleeper.pid}")
    (notes / "pids.new").rename(notes / "pids")
    time.sleep(600)
"""


class Bench:
    """A folder laid out like a checkout, and the command run on its cases."""

    def __init__(self, home):
        self.home, self.root, self.out, self.notes = home, home / "cases", home / "out", home / "notes"
        self.notes.mkdir()

    def add(self, name, body="", prepare="pass", settings=""):
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "case.toml").write_text(DECLARATION.format(settings=settings))
        script = SCRIPT.format(body=textwrap.dedent(body), prepare=textwrap.indent(prepare, "    "))
        (folder / "train.py").write_text(script)
        (folder / "README.md").write_text("# Page\n\n<!-- results -->\n<!-- /results -->\n\nThe cause.\n")
        return folder

    def add_control(self, name, body=""):
        folder = self.add(name, body)
        (folder / "case.toml").write_text(CONTROL)
        return folder

    def command(self, *arguments):
        places = ["--cases-dir", self.root, "--out", self.out]
        return [sys.executable, "-m", "trainwreck", "cases", *places, *arguments]

    def run(self, *arguments, **settings):
        return self.call("cases", "--cases-dir", self.root, "--out", self.out, *arguments, **settings)

    def call(self, *arguments, main=cli.main, **settings):
        """A command in this process, and with blank plots: imports and drawing would be most of its time."""
        out, err, status = io.StringIO(), io.StringIO(), None
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        with (
            chdir(self.home),
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch.dict(os.environ, settings),
            mock.patch.object(sys, "argv", ["trainwreck", *map(str, arguments)]),
            mock.patch.object(page, "arms_svg", _blank_plot),
            mock.patch.object(pages, "arms_svg", _blank_plot),
        ):
            try:
                main()
            except SystemExit as stop:
                status = stop.code
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())

    def results(self):
        return json.loads((self.out / "results.json").read_text())

    def case(self, name):
        return next(
            case for case in self.results()["cases"] + self.results()["controls"] if case["id"] == name
        )

    def take_starts(self):
        """Each start of a script since the last call."""
        starts = self.notes / "starts"
        lines = starts.read_text().splitlines() if starts.exists() else []
        starts.unlink(missing_ok=True)
        return sorted(lines)


def _blank_plot(case):
    return f'<svg data-shows="{plot.plotted_digest(case)}"/>'


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
