"""What a run that starts from a checkpoint has restored, and what it has left behind."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loading.loads import compare_names, filled_since
from trainwreck.recorder.loading.restored import compare_values
from trainwreck.recorder.loop.settings import innermost
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process import libraries
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.corners import corners_of
from trainwreck.run.measurements.weights import Checkpoint, Load, Start


class Resumption(Observer):
    """Writes `Start` at the first update, and a `Load` for the weights of a run that resumed."""

    part = "resume"
    needs_optimizer = True
    _begun: tuple[Start, weakref.ref[torch.optim.Optimizer] | None] | None = None  # until the update is over

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        optimizer, models = innermost(optimizer), self.run.trained_modules
        readable = optimizer if step_state.engine is None else None
        known = [origin for model in models for origin in origins.origins_within(model)]
        sources = [origin for origin in known if not origin.trained]
        steps = [one.last_epoch for one in origins.schedulers if innermost(one) is optimizer]
        folders = [origin.folder for origin in sources if origin.folder]
        if len(sources) == len(known):
            folders += [name for model in models if (name := getattr(model, "name_or_path", None))]
        start = Start(
            optimizer_state="restored" if _has_state(readable) else None,
            peak_rate=origins.peak_rate(optimizer.param_groups),
            restored_rate=origins.restored_rates.get(optimizer),
            replayed_steps=origins.replayed_steps.pop(optimizer, 0),
            scheduler_step=max(steps, default=None),
            saved_peak_rate=next(filter(None, (origin.optimizer_rate for origin in sources)), None),
            checkpoint=self._checkpoint(Path(folders[0])) if folders else None,
        )
        self._begun = start, readable and weakref.ref(readable)
        for load in (*filled_since(), *_beside_the_optimizer(optimizer, models)):
            self.run.note(load)
        for origin in known:
            self.run.note(origin.resumed)
            origin.trained, origin.resumed = True, None

    def after_update(self, step_state: StepState) -> None:
        if self._begun:
            start, optimizer = self._begun
            was_empty = start.optimizer_state is None and optimizer and _has_state(optimizer())
            self.run.note(replace(start, optimizer_state="empty") if was_empty else start)
            self.sleep_until()

    def _checkpoint(self, folder: Path) -> Checkpoint | None:
        return libraries.ask("checkpoint_in", folder, self.run.driver.steps_per_epoch())


def _beside_the_optimizer(optimizer: torch.optim.Optimizer, models: list[torch.nn.Module]) -> Iterator[Load]:
    """Compares a plain loop's weights with those in the file that its optimizer's state came from."""
    if optimizer not in origins.saved_beside:
        return
    file, earlier = origins.saved_beside.pop(optimizer)

    def is_untouched(_: str, weight: torch.Tensor) -> bool:
        """One that has changed since was loaded, or altered on purpose, as schedule-free optimizers do."""
        then, now = earlier.get(id(weight)), corners_of(weight)
        return then is not None and now is not None and then.equals(now)

    for model in models:
        yield compare_values(compare_names("plain-resume"), model, file, is_untouched)


def _has_state(optimizer: torch.optim.Optimizer | None) -> bool:
    states = getattr(optimizer, "state", {}).values()
    return any(value is not None for state in states if isinstance(state, dict) for value in state.values())
