"""Finds out whether autocast's half-precision copies of the weights outlive an update, with a weight of our own."""

import torch

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import is_compiled
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.measurements.agreement import AutocastCache

UPDATES = 3


class AutocastCacheObserver(Observer):
    """Writes `AutocastCache` after the first updates. It enters no autocast, since leaving one clears the cache."""

    part = "autocast-cache"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._weight: torch.Tensor | None = None
        self._products: dict[int, Fetched] = {}  # by the step, which is also the weight's value

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        trained_model, step = self.run.trained_model, self.run.nth_step
        real = trained_model.middle_weight() if trained_model and not trained_model.sharded else None
        if real is None or real.dtype != torch.float32 or step in self._products:
            return
        if real.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(real.device.type):
            one = torch.ones(1, 1, dtype=torch.float32, device=real.device)
            if self._weight is None:
                self._weight = one.clone().requires_grad_()
            self._weight.detach().fill_(step)
            with torch.no_grad():
                self._products[step] = fetch(torch.mm(one, self._weight))

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        if self.run.nth_step > UPDATES + 1:
            self.sleep_until()
            stale = [float(product) != step for step, product in self._products.items()][1:]
            if stale and not is_compiled(self.run.trained_model and self.run.trained_model.model):
                self.run.note(AutocastCache(updates=len(stale), survived=sum(stale)))
