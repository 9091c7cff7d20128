"""`trainwreck.watch`: record and judge a run from Python or a notebook."""

import atexit
import contextlib
import os
import secrets
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from trainwreck.analysis.defaults import read_defaults
from trainwreck.errors import InputError
from trainwreck.recorder.process import active, attach
from trainwreck.recorder.process.options import ENVIRONMENT_VARIABLE, Options
from trainwreck.run import folder
from trainwreck.watching.destination import destination
from trainwreck.watching.live import LiveJudge, is_first_rank
from trainwreck.watching.relay import OnFinding


class Watch:
    """A recording in progress. Pass `path` to `trainwreck.diagnose`."""

    def __init__(self, path: Path, judge: LiveJudge | None = None, recorder: Any = None) -> None:
        """It has no recorder under the command, which has its own, or where nothing can be recorded."""
        self.path, self._judge, self._recorder = path, judge, recorder
        self._process = os.getpid()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<trainwreck is recording into {self.path}>"

    def __enter__(self) -> "Watch":
        if self._recorder and self._judge and active.recorder is None:
            attach.activate(self._recorder)
            self._judge.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._end(error) and error is None:
            sys.exit(1)

    def close(self) -> None:
        """Stop recording. Needed only where `watch` was used without `with`, and the process goes on."""
        self._end(None)

    def _end(self, error: BaseException | None) -> bool:
        """Whether the run was to be stopped."""
        if self._recorder is None:
            self._last_findings()
            self._judge = None  # the command goes on recording, and the rest is not ours to pass on
        elif active.recorder is self._recorder:
            attach.finish(error)
            return self._last_findings()
        return False

    def _last_findings(self) -> bool:
        if self._judge:
            self._judge.finish()
        if self._recorder and self._recorder.options.stop_file and os.getpid() == self._process:
            with contextlib.suppress(OSError):
                Path(self._recorder.options.stop_file).unlink()
                return True
        return False


def watch(
    target: Any = None,
    optimizer: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    tokenizer: Any = None,
    text: bool | None = None,
    probes: bool | None = None,
    keep_mb: float | None = None,
    stop_on_error: bool | None = None,
    ignore: Iterable[str] = (),
    on_finding: OnFinding | None = None,
) -> Watch:
    """Record training into `out`, and print each finding when it is known.

        trainwreck.watch(trainer)                    # then trainer.train()
        with trainwreck.watch(model, optimizer):     # around a plain loop
        trainwreck.watch()                           # all that this process trains from here on

    `data` is the data set that a trl trainer was given, for row numbers under packing; by default it is
    looked for among the caller's variables. `on_finding` is called with each warning and error, from another thread.
    The other arguments are the flags of `trainwreck watch`, and `[tool.trainwreck]` gives their defaults too.
    """
    import torch

    from trainwreck.recorder.integrations.pytorch.forward import follow_compiled
    from trainwreck.recorder.process.recorder import Recorder

    is_trainer = hasattr(target, "callback_handler")
    if not (target is None or is_trainer or isinstance(target, torch.nn.Module)):
        raise InputError(f"trainwreck.watch takes a Trainer or a torch module, not a {type(target).__name__}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise InputError(f"the second argument must be an optimizer, not a {type(optimizer).__name__}")
    if on_finding is not None and not callable(on_finding):
        raise InputError(f"on_finding must be a function, not a {type(on_finding).__name__}")
    if keep_mb is not None and not keep_mb >= 0:
        raise InputError(f"keep_mb must be 0 or more, not {keep_mb}")
    chosen = read_defaults().overridden(
        out=out, text=text, probes=probes, keep_mb=keep_mb, stop_on_error=stop_on_error
    )
    ignored = list(chosen.ignored(ignore))
    if ENVIRONMENT_VARIABLE in os.environ and active.recorder is not None:
        while _open:
            _open.pop().close()
        _open.append(_under_the_command(out, text, probes, stop_on_error, ignored, on_finding))
        return _open[-1]
    if chosen.ignoring and is_first_rank():
        print(f"trainwreck: {chosen.ignoring}", file=sys.stderr)

    path, watcher = destination(chosen.out), secrets.token_hex(6)
    if path is None:
        return Watch(Path(chosen.out))
    stop_file = str(folder.stop_file(path, watcher)) if chosen.stop_on_error else None
    options = Options(str(path), chosen.text, chosen.probes, chosen.keep_mb, stop_file, watcher=watcher)
    recorder = Recorder(options)
    watching = Watch(path, LiveJudge(options, ignored, on_finding), recorder)
    recorder.runs.tokenizer = tokenizer
    attach.install_hooks()
    while _open:
        _open.pop().close()  # a notebook's cell was run again
    if target is not None:
        follow_compiled(target.model if is_trainer else target)
    if is_trainer:
        _watch_trainer(watching, target, data, sys._getframe(1))
    else:
        _open.append(watching.__enter__())
        if target is not None:
            recorder.loop.expect(target, optimizer)
    return watching


def _under_the_command(
    out: str | os.PathLike[str] | None,
    text: bool | None,
    probes: bool | None,
    stop_on_error: bool | None,
    ignore: list[str],
    on_finding: OnFinding | None,
) -> Watch:
    """The command goes on recording. What the script forbids or asks for holds as well."""
    before = active.recorder.options
    options, stop_file = replace(before, text=before.text and text is not False), None
    is_trial = before.max_steps is not None
    if not is_trial:
        own = None if out is None else destination(os.fspath(out))
        if stop_on_error and not before.stop_file:
            stop_file = str(folder.stop_file(Path(before.out), before.watcher))
        options = replace(
            options,
            probes=False if probes is False else before.probes,
            stop_file=before.stop_file or stop_file,
            also_in=str(own) if own and str(own) != before.out else None,
        )
    if options != before:
        active.recorder.change(options)
    listener = None
    if (on_finding is not None or stop_file) and is_first_rank() and not is_trial:
        listener = LiveJudge(replace(options, stop_file=stop_file), ignore, on_finding, is_second=True)
        listener.start()
    return Watch(Path(options.also_in or options.out), listener)


_open: list[Watch] = []


@atexit.register
def _last_findings() -> None:
    # Registered before the recorder's own exit handler, and so run after it.
    for watching in _open:
        watching._last_findings()


def _watch_trainer(watching: Watch, trainer: Any, data: Any, caller: FrameType) -> None:
    from trainwreck.recorder.integrations.transformers.trainer import watched
    from trainwreck.recorder.integrations.trl.source import Source, original_of, sources

    recorder = watching._recorder
    if data is None:
        variables = [*caller.f_locals.values(), *caller.f_globals.values()]
        data = recorder.guard("rows", original_of, trainer, variables)
    if data is not None:
        sources[trainer] = Source(data)
    watched[trainer] = watching
