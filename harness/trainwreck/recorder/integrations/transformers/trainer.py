"""Hears transformers' Trainer and its subclasses, without adding a callback or touching their loop."""

import functools
import math
import weakref
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from trainwreck.recorder.integrations.transformers.loading import compared_with
from trainwreck.recorder.loading.origins import origin_of
from trainwreck.recorder.loop.driver import Driver
from trainwreck.recorder.loop.settings import scalars
from trainwreck.recorder.process import active, libraries
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.state.moments import note_the_state, state_of
from trainwreck.run.records.progress import Log

ARGUMENTS = """
    learning_rate warmup_steps warmup_ratio lr_scheduler_type optim weight_decay adam_epsilon max_grad_norm
    per_device_train_batch_size gradient_accumulation_steps num_train_epochs logging_nan_inf_filter fp16 bf16
    gradient_checkpointing label_smoothing_factor average_tokens_across_devices load_best_model_at_end
""".split()  # noqa: SIM905

# Trainers that are watched on their own, each with what turns the recorder on while it trains or saves.
watched = weakref.WeakKeyDictionary[Any, AbstractContextManager[Any]]()
# By a trainer's CallbackHandler, which is all that its events name: the trainer, and its `resume_from_checkpoint`.
_calls = weakref.WeakKeyDictionary[Any, tuple[Any, Any]]()


class TrainerDriver(Driver):
    ends_steps = True

    def __init__(self, handler: Any, trainer: Any, arguments: Any, state: Any) -> None:
        """`trainer` is None where a subclass's `train` never called Trainer's own."""
        self.handler, self.arguments, self._state = weakref.ref(handler), arguments, state
        self._trainer = weakref.ref(trainer) if trainer is not None else lambda: None

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    def model(self) -> torch.nn.Module | None:
        return getattr(self.handler(), "model", None)

    def settings(self) -> dict[str, Any]:
        settings = scalars(self.arguments, ARGUMENTS) | scalars(self._state, ["max_steps", "logging_steps"])
        settings["warmup_steps"] = self.arguments.get_warmup_steps(self._state.max_steps)
        settings["first_step"] = self._state.global_step + 1
        return settings | ({"trainer": self.name} if self.name else {})

    @property
    def name(self) -> str:
        """Of the nearest of its classes that a library defines: a script's own name must not reach a detector."""
        known = (
            cls for cls in type(self.trainer).__mro__ if cls.__module__.startswith(("trl.", "transformers."))
        )
        return next((cls.__name__ for cls in known), "")

    def tokenizer(self) -> Any:
        handler, collator = self.handler(), getattr(self.trainer, "data_collator", None)
        held = [getattr(one, "tokenizer", None) for one in (handler, collator)]
        given = next(
            (one for one in (getattr(handler, "processing_class", None), *held) if one is not None), None
        )
        given = getattr(given, "tokenizer", given)  # a processor's
        return given if hasattr(given, "get_vocab") else None

    def steps_per_epoch(self) -> int | None:
        try:
            loader = getattr(self.handler(), "train_dataloader", None) or ()
            return math.ceil(len(loader) / self.arguments.gradient_accumulation_steps)
        except TypeError:  # a stream has no length
            return None


def record_when_watched(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with watched[trainer] if active.recorder is None and trainer in watched else nullcontext():
            return original(trainer, *args, **kwargs)

    setattr(owner, name, wrapper)


def train(recorder: Recorder, call: Arguments) -> Listening:
    trainer, resumed = call.args[0], call["resume_from_checkpoint"]
    _calls[trainer.callback_handler] = weakref.ref(trainer), resumed
    origin = origin_of(trainer.model)
    # transformers 4 can write pickles, of which we see only what it passes to `load_state_dict`.
    readable = vars(trainer.args).get("save_safetensors", True)
    origin.trainer_loads = readable and bool(resumed or trainer.args.load_best_model_at_end)
    try:
        yield
    except BaseException as error:
        if _drives(recorder.loop.driver, trainer.callback_handler):
            recorder.loop.end_with(error)
        raise
    finally:
        origin.trainer_loads = False


def event(recorder: Recorder, call: Arguments) -> Listening | None:
    """Called several times in every step, and mostly for nothing."""
    match call["event"]:
        case "on_step_end" if _drives(recorder.loop.driver, call.args[0]):
            with recorder.occupied() as loop:
                loop.end_step()
        case "on_log":
            _note_log(recorder, call.args[0], call["state"].global_step, call.kwargs["logs"])
        case "on_train_begin":
            return _begin(recorder, call.args[0], call["args"], call["state"])
        case "on_train_end":
            return _end(recorder, call.args[0], call["args"], call["state"])
    return None


def _begin(recorder: Recorder, handler: Any, arguments: Any, state: Any) -> Listening:
    reference, resumed = _calls.get(handler, (None, None))
    _calls[handler] = reference, None  # a search for a batch size begins again, and need not load again
    if resumed:
        folder = (
            Path(arguments.output_dir, f"checkpoint-{state.global_step}")
            if resumed is True
            else Path(resumed)
        )
        origin_of(handler.model).resumed = recorder.aside(
            "loads", compared_with, folder, handler.model, "resume"
        )
    yield
    trainer = reference() if reference else None
    kind = libraries.ask("driver_for", trainer) or TrainerDriver
    with recorder.occupied() as loop:
        loop.begin(kind(handler, trainer, arguments, state))
        if resumed and loop.current:
            loop.current.run.note(
                recorder.guard("moments", state_of, "resume", handler.model, loop.current.run)
            )


def _end(recorder: Recorder, handler: Any, arguments: Any, state: Any) -> Listening:
    recorder.aside("loads", _compare_at_end, recorder, handler.model, arguments, state)
    yield
    if _drives(recorder.loop.driver, handler):
        recorder.loop.end_with(None)


def _compare_at_end(recorder: Recorder, model: torch.nn.Module, arguments: Any, state: Any) -> None:
    origin = origin_of(model)
    if origin.resumed:  # the run had no step left
        recorder.runs.note(origin.resumed)
        origin.resumed = None
    if arguments.load_best_model_at_end and state.best_model_checkpoint:
        recorder.runs.note(compared_with(Path(state.best_model_checkpoint), model, "best-checkpoint"))
        note_the_state(recorder.runs, "load", model)


def _drives(driver: Driver, handler: Any) -> bool:
    return isinstance(driver, TrainerDriver) and driver.handler() is handler


def _note_log(recorder: Recorder, handler: Any, step: int, values: dict[str, Any]) -> None:
    """A trainer may still log an evaluation after its run has ended."""
    run = next((one.run for one in reversed(recorder.runs.all) if _drives(one.run.driver, handler)), None)
    if run is not None and run.writer.rank == 0:
        numbers = {name: float(value) for name, value in values.items() if isinstance(value, int | float)}
        run.writer.write(Log(step=step, values=numbers))
