"""Writes the places in the user's code that made the run, and those that take its first step."""

from typing import Any

from trainwreck.recorder import places
from trainwreck.recorder.calls import Call
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.training import Training
from trainwreck.recorder.window import Window
from trainwreck.run.events.context import Place


class PlacesObserver(Observer):
    part = "places"

    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._in_the_loop: dict[str, Place] = {}

    def before_forward(self, window: Window, call: Call) -> None:
        self._keep(places.here("forward", self.run.options.text))

    def before_backward(self, window: Window, calls: list[Call], loss: Any) -> None:
        self._keep(places.here("backward", self.run.options.text))
        self._keep(places.where_the_loss_is_made(self.run.options.text))

    def before_update(self, window: Window, optimizer: Any) -> None:
        self._keep(places.here("step", self.run.options.text))
        calls = [call for micro in window.micro_batches for call in micro.calls]
        samplers = [call.draw.sampler for call in calls if call.draw]
        self._write([optimizer, *samplers])
        self.sleep_until()

    def end(self) -> None:
        if not self.run.steps_taken:
            self._write([])

    def _keep(self, place: Place | None) -> None:
        if place is not None:
            self._in_the_loop.setdefault(place.role, place)

    def _write(self, things: list[Any]) -> None:
        run = self.run
        modules = [
            part for module in (run.subject.modules if run.subject else ()) for part in module.modules()
        ]
        made = run.places.behind([*things, *modules])
        for place in (*made, *self._in_the_loop.values(), *run.driver.places(run.options.text)):
            run.note(place)
