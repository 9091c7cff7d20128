"""trainscope at its defaults, called before each update as it recommends.

It has no Trainer callback of its own. It marks where the loss changed, and names no cause.
"""

import math
from tempfile import mkdtemp
from typing import Any

from trainwreck.bench.peers.live import LiveRun, Step
from trainwreck.bench.peers.tool import Tool


class Trainscope(Tool):
    package = "trainscope"
    imports = ("trainscope.scope",)

    def attach(self, run: LiveRun) -> None:
        from trainscope import TrainScope
        from trainscope.core.config import TrainScopeConfig

        scopes: dict[Any, Any] = {}

        def record(step: Step) -> None:
            if step.optimizer not in scopes:
                config = TrainScopeConfig(run_dir=mkdtemp(dir=run.folder))
                scopes[step.optimizer] = TrainScope(step.model, step.optimizer, config).attach()
            spike = scopes[step.optimizer].step(step.loss)
            if spike and spike["spike_score"] > 0:  # it also calls a quick fall a spike, which alarms nobody
                run.say("spike", f"Spike detected (score={spike['spike_score']:.2f})")
            if not math.isfinite(step.loss):
                run.say("non-finite", "Non-finite loss recorded")  # it logs this, and returns nothing

        run.on_step.append(record)
        run.on_end.append(lambda: [scope.detach() for scope in scopes.values()])
