"""What a run that starts from a checkpoint has restored, and what it has left behind."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwreck.recorder import origins
from trainwreck.recorder.observers.base import Observer
from trainwreck.run.events.weights import Checkpoint, Start

if TYPE_CHECKING:
    from trainwreck.recorder.window import Window

MAX_STATE_BYTES = 2**26


class Resumption(Observer):
    """Writes `Start` at the first update."""

    part = "resume"
    _optimizer: Any = None  # only between the two halves of one update
    _found: dict[str, Any]

    def before_update(self, window: "Window", optimizer: Any) -> None:
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        self._optimizer = optimizer if window.engine is None else None
        models = self.run.subject.modules if self.run.subject else []
        known = [origin for model in models for origin in origins.origins_within(model)]
        sources = [origin for origin in known if not origin.trained]
        steps = [one.last_epoch for one in origins.schedulers if _drives(one, optimizer)]
        folders = [origin.folder for origin in sources if origin.folder]
        if len(sources) == len(known):
            folders += [name for model in models if (name := getattr(model, "name_or_path", None))]
        self._found = {
            "optimizer_state": "restored" if _has_state(self._optimizer) else None,
            "peak_rate": origins.peak_rate(optimizer.param_groups),
            "restored_rate": origins.restored_rates.get(optimizer),
            "scheduler_step": max(steps, default=None),
            "saved_peak_rate": next(filter(None, (origin.optimizer_rate for origin in sources)), None),
            "checkpoint": self._checkpoint(Path(folders[0])) if folders else None,
        }
        for origin in sources:
            origin.trained = True

    def after_update(self, window: "Window") -> None:
        if hasattr(self, "_found"):
            if self._found["optimizer_state"] is None and _has_state(self._optimizer):
                self._found["optimizer_state"] = "empty"
            self._optimizer = None
            self.run.note(Start(**self._found))
            self.sleep_until()

    def end(self) -> None:
        self._optimizer = None

    def _checkpoint(self, folder: Path) -> Checkpoint | None:
        file = folder / "trainer_state.json"
        try:
            if file.stat().st_size > MAX_STATE_BYTES:
                return None
            state = json.loads(file.read_bytes())
            step, max_steps, epoch = int(state["global_step"]), int(state["max_steps"]), float(state["epoch"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        length = self._epoch_length()
        same = bool(length and epoch and abs(step / epoch - length) < 1)
        return Checkpoint(step=step, max_steps=max_steps, same_epoch_length=same)

    def _epoch_length(self) -> int | None:
        loader = getattr(getattr(self.run.trainer, "callback_handler", None), "train_dataloader", None)
        try:
            return math.ceil(len(loader or ()) / self.run.settings.get("gradient_accumulation_steps", 1))
        except TypeError:  # a stream has no length
            return None


def _has_state(optimizer: Any) -> bool:
    states = getattr(optimizer, "state", {}).values()
    return any(value is not None for state in states if isinstance(state, dict) for value in state.values())


def _drives(scheduler: Any, optimizer: Any) -> bool:
    driven = getattr(scheduler, "optimizer", None)
    return driven is optimizer or getattr(driven, "optimizer", None) is optimizer
