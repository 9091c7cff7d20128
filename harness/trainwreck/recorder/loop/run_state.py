"""One run as it happens: its model, its settings, how far it has got, and where its events go."""

from collections.abc import Iterator
from typing import Any

import torch

from trainwreck.recorder.batches.rows import DrawnRows, Rows
from trainwreck.recorder.loop import settings
from trainwreck.recorder.loop.driver import Driver
from trainwreck.recorder.loop.trained_model import TrainedModel
from trainwreck.recorder.probes.memory import MemoryBudget
from trainwreck.recorder.process import active, libraries
from trainwreck.recorder.process.guard import Guard
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.process.places import Places
from trainwreck.recorder.records.batch.common_tokens import CommonTokens
from trainwreck.recorder.records.cadence import is_sampled
from trainwreck.recorder.records.data.files import DataFiles
from trainwreck.recorder.store.vocabulary import store_vocabulary
from trainwreck.recorder.store.writer import RunWriter
from trainwreck.recorder.tensors.measures import checksum_of, weight_sample
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.records.base import Record
from trainwreck.run.records.progress import BlindSpot, VocabularyFile
from trainwreck.run.records.settings import Settings


class RunState:
    def __init__(
        self, writer: RunWriter, options: Options, driver: Driver, places: Places, data_files: DataFiles
    ) -> None:
        self.writer, self.options, self.driver, self.places = writer, options, driver, places
        self.data_files = data_files
        self.guard = Guard()
        self.settings: dict[str, Any] = {}
        self.tokenizer: Any = None
        self.trained_model: TrainedModel | None = None
        self.rows: Rows = DrawnRows()
        self.memory = MemoryBudget()
        self.common_tokens = CommonTokens()
        self.steps_taken = 0
        self.unfrozen_at: list[int] = []  # the first steps at which more parameters began to train
        self.loss_is_readable = False  # from its autograd graph, which makes the logits needless
        self.ended = False
        self.trained_weights: Fetched | None = None  # the `weight_sample` after the latest step
        self.done_once: set[object] = set()  # by the parts that have no state of their own
        self._reported: set[str] = set()
        if described := self.guard("settings", driver.settings):
            self.describe(described)
        self.next_step: int = self.settings.get("first_step", 1)

    @property
    def nth_step(self) -> int:
        """Of the current step, from 1 even in a resumed run."""
        return self.steps_taken + 1

    @property
    def is_sampled(self) -> bool:
        return is_sampled(self.nth_step, self.next_step)

    @property
    def trained_modules(self) -> list[torch.nn.Module]:
        return self.trained_model.modules if self.trained_model else []

    def trained_submodules(self) -> Iterator[torch.nn.Module]:
        """The trained modules, and every module inside them."""
        return (part for root in self.trained_modules for part in root.modules())

    def note(self, event: Record | None) -> None:
        """Write an event, by default for the current step."""
        if event is not None:
            self.writer.write(event.at(self.next_step))

    def describe(self, values: dict[str, Any] | None) -> None:
        self.settings |= values or {}
        self.writer.write(Settings(values=values or {}))

    def adopt(self, trained_model: TrainedModel, runs: Any) -> None:
        self.trained_model = trained_model
        self.writer.heartbeat.follow(trained_model.modules)
        self.describe(self.guard("settings", settings.model_settings, trained_model))
        if not trained_model.sharded:
            self.describe(
                {"first_checksum": self.guard("weights", lambda: checksum_of(weight_sample(trained_model)))}
            )
        if self.tokenizer is None:
            self.tokenizer = runs.tokenizer or self.guard(
                "text", self._find_tokenizer, runs, trained_model.model
            )
            self._describe_tokenizer()
            self.rows = self.guard("rows", self.driver.rows, self.tokenizer) or self.rows

    def _find_tokenizer(self, runs: Any, model: torch.nn.Module) -> Any:
        return self.driver.tokenizer() or libraries.ask("tokenizer_for", runs, model)

    def _describe_tokenizer(self) -> None:
        if self.tokenizer is not None:
            self.describe(self.guard("settings", settings.tokenizer_settings, self.tokenizer))
            if self.options.text:
                name = self.guard("text", store_vocabulary, self.tokenizer, self.writer.files)
                self.writer.write(VocabularyFile(file=name))

    def report_blind_spots(self, of_the_process: Guard) -> None:
        unhooked = (BlindSpot(part=part, why=why, failed=True) for part, why in active.unhooked.items())
        for spot in (*unhooked, *of_the_process.blind_spots.values(), *self.guard.blind_spots.values()):
            self.cannot_see(spot)

    def cannot_see(self, spot: BlindSpot) -> None:
        if spot.part not in self._reported:
            self._reported.add(spot.part)
            self.writer.write(spot)
