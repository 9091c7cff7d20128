"""Lightning and Fabric. Their optimizers end the steps, as in a plain loop, so a GAN's `fit` has two runs."""

import re
import weakref
from typing import Any, ClassVar

import torch

from trainwreck.recorder.loop.driver import Driver
from trainwreck.recorder.process.libraries import Library
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.run.records.progress import Log

_EVAL_PREFIX = re.compile(r"^(validation|valid|val|eval)[_/]")


class Lightning(Library):
    wrappers: ClassVar = {"_FabricModule": "_forward_module"}

    def why_not_to_replay(self, model: torch.nn.Module) -> str | None:
        # A strategy calls `training_step` through its wrapper by putting it in the place of `forward`.
        is_fitted = (
            hasattr(model, "training_step") and type(getattr(model, "trainer", None)).__name__ == "Trainer"
        )
        if is_fitted and model.trainer.strategy.model is not model:
            return "Lightning's `training_step` logs and counts, so it is not run again"
        return None


class _Fit(Driver):
    def __init__(self, trainer: Any) -> None:
        self.trainer = weakref.ref(trainer)

    @property
    def model(self) -> torch.nn.Module | None:
        return getattr(self.trainer(), "lightning_module", None)

    def settings(self) -> dict[str, Any]:
        trainer: Any = self.trainer()
        settings = {
            "framework": "Lightning",
            "gradient_accumulation_steps": trainer.accumulate_grad_batches,
            "precision": str(trainer.precision),
        }
        if trainer.gradient_clip_val:
            settings["gradient_clip_val"] = trainer.gradient_clip_val
        if len(trainer.optimizers) == 1:  # `global_step` counts the steps of every optimizer
            settings["first_step"] = trainer.global_step + 1
            settings |= {"max_steps": trainer.max_steps} if trainer.max_steps > 0 else {}
        return settings


def fit(recorder: Recorder, call: Arguments) -> Listening:
    loop = recorder.loop
    if not loop.busy:
        loop.begin(_Fit(call.args[0].trainer))
        try:
            yield
        except BaseException as error:
            loop.end_with(error)
            raise
        loop.end_with(None)


def tuning(recorder: Recorder, _: Arguments) -> Listening:
    """The search for a learning rate diverges on purpose, and that for a batch size runs out of memory."""
    with recorder.occupied():
        yield


def evaluated(recorder: Recorder, call: Arguments) -> Listening:
    results = yield
    loop, trainer = recorder.loop, call.args[0].trainer
    is_fitting = not loop.busy and isinstance(loop.driver, _Fit)
    if not is_fitting or trainer.sanity_checking or len(trainer.optimizers) > 1:
        return
    run = loop.current and loop.current.run
    if run and run.steps_taken and not run.writer.rank and len(results or ()) == 1:
        values = {
            "eval_" + _EVAL_PREFIX.sub("", name): float(value)
            for name, value in results[0].items()
            if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }
        run.writer.write(Log(step=run.next_step - 1, values=values))
