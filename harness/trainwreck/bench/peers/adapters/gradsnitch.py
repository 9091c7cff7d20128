"""gradsnitch's Trainer callback, or its monitor in a plain loop."""

from typing import Any

from trainwreck.bench.peers.live import LiveRun, Loop, Step
from trainwreck.bench.peers.tool import Message, Tool

# From each rule's "likely" line, where that names a cause of ours at all.
CAUSES = {
    "GS001": "fp16-overflow",
    "GS003": "outlier-samples",
    "GS005": "adapter-frozen",
    "GS010": "schedule-out-of-step",
}


class Gradsnitch(Tool):
    package = "gradsnitch"
    imports = ("gradsnitch.integrations",)

    def attach(self, run: LiveRun) -> None:
        import gradsnitch
        from gradsnitch import integrations

        monitors = []

        def add_callback(trainer: Any) -> None:
            trainer.add_callback(callback := integrations.hf())
            monitors.append(callback.monitor)

        def watch(loop: Loop) -> None:
            # Its ratio of update to weight fails on quantized weights, so there it gets the loss and the rate.
            plain = all(weight.is_floating_point() for weight in loop.model.parameters())
            monitors.append(gradsnitch.watch(loop.model if plain else None, loop.optimizer))
            run.on_step.append(log)

        def log(step: Step) -> None:
            monitors[-1].log(run.step, step.loss)

        def report() -> None:
            for monitor in monitors:
                for finding in monitor.report():
                    run.say(
                        finding.code,
                        f"{finding.name}: {finding.evidence}",
                        _first_step(monitor, finding.code),
                    )

        run.on_trainer.append(add_callback)
        run.on_loop.append(watch)
        run.on_end.append(report)

    def cause(self, message: Message) -> str | None:
        return CAUSES.get(message.kind)


def _first_step(monitor: Any, code: str) -> int:
    """It reports at the end, but is credited with the first step at which the rule held."""
    from gradsnitch import DETECTORS, lint

    rows, others = monitor.df(), {other for other, _ in DETECTORS} - {code}
    return next(int(rows["step"][end]) for end in range(len(rows)) if lint(rows[: end + 1], mute=others))
