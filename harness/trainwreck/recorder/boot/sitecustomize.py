"""Python runs this at start-up in every process of a watched command, which has this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TRIAL = f"{HERE}{os.sep}trial="  # how the entry of PYTHONPATH begins that holds a trial's plan
OLDEST_PYTHON = 0x030B0000  # an older one, such as the system's own, may well be running a launcher


def _load(name: str, folders: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _attach(trial: "str | None") -> None:
    is_unprotected = trial is not None
    try:
        # The command may run in another environment, so take this one package and leave sys.path alone.
        _load("trainwreck", [str(HERE.parents[2])])
        if trial:
            from trainwreck.sandbox.inside.joining import join

            join(trial)
            is_unprotected = False
        from trainwreck.recorder.process.attach import attach
        from trainwreck.recorder.process.options import Options

        attach(Options.from_json(os.environ["TRAINWRECK_WATCH"]))
    except Exception as error:
        if is_unprotected and sys.hexversion >= OLDEST_PYTHON:
            print(f"trainwreck: cannot protect your files from this process: {error!r}", file=sys.stderr)
            os._exit(1)
        print(f"trainwreck: this process is not recorded: {error!r}", file=sys.stderr)


_trial = next((entry for entry in sys.path if entry.startswith(TRIAL)), None)
sys.path[:] = [entry for entry in sys.path if not entry.startswith(TRIAL) and Path(entry).resolve() != HERE]
if _trial or "TRAINWRECK_WATCH" in os.environ:
    _attach(_trial)
_load("sitecustomize", sys.path)  # the environment's own, which this file hides
