"""The interface between a run and the library that drives it."""

import weakref
from typing import Any

import torch

from trainwreck.recorder.batches.rows import DrawnRows, Rows
from trainwreck.run.measurements.context import Place


class Driver:
    """An integration hands one to `Loop.begin` when its library starts training. The defaults are a plain loop's."""

    # True where the integration calls `Loop.end_step`, and there is one run whatever the number of optimizers.
    ends_steps = False
    one_call_per_batch = False  # so that a batch which the library reshaped is still known by its turn

    @property
    def model(self) -> torch.nn.Module | None:
        """The module that holds all that is trained, where the library knows one."""
        return None

    def settings(self) -> dict[str, Any]:
        """`first_step` among them sets the number of the run's first step."""
        return {}

    def tokenizer(self) -> Any:
        return None

    def rows(self, tokenizer: Any) -> Rows:
        """How to find each sample's row in the user's data set."""
        return DrawnRows()

    def places(self, keep_text: bool) -> list[Place]:
        """Of the user's own functions that the library calls."""
        return []

    def trains_on_examples(self) -> bool:
        """The data is known to be prompts or conversations, and not plain text."""
        return False

    def steps_per_epoch(self) -> int | None:
        return None


class NamedModel(Driver):
    """A plain loop whose model was given to `trainwreck.watch`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    @property
    def model(self) -> torch.nn.Module | None:
        return self._model()
