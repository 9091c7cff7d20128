"""Hears which data set indices a DataLoader drew for each batch that it yields."""

from trainwreck.recorder.process import active, forward_hook
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder


def worker_began(*_: object) -> None:
    """A worker only makes batches, also where its transforms are modules or take gradients."""
    active.recorder = None
    forward_hook.listen(False)


def next_index(recorder: Recorder, call: Arguments) -> Listening:
    indices = yield
    recorder.runs.draws.ordered(call.args[0], indices)


def next_batch(recorder: Recorder, call: Arguments) -> Listening:
    batch = yield
    if not forward_hook.is_capturing():
        recorder.runs.draws.delivered(call.args[0], batch)
