"""Hears which data set indices a DataLoader drew for each batch that it yields."""

from trainwreck.recorder import listening
from trainwreck.recorder.patching import Arguments, Listening
from trainwreck.recorder.recorder import Recorder


def next_index(recorder: Recorder, call: Arguments) -> Listening:
    indices = yield
    recorder.runs.draws.ordered(call.args[0], indices)


def next_batch(recorder: Recorder, call: Arguments) -> Listening:
    batch = yield
    if not listening.is_capturing():
        recorder.runs.draws.delivered(call.args[0], batch)
