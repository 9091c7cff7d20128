"""guardtower's audit of the first batch, and its monitor of activations for the whole run."""

from typing import Any

from trainwreck.bench.peers.adapters.batches import PlainBatches
from trainwreck.bench.peers.live import LiveRun, Loop
from trainwreck.bench.peers.tool import Message, Tool

CAUSES = {
    "LOSS-001": "adapter-frozen",
    "LORA-002": "adapter-frozen",
    "GRAD-001": "no-gradient",
    "OPT-001": "optimizer-misses-weights",
    "LORA-003": "optimizer-misses-weights",
    "DDP-003": "replica-drift",
    "activation": "fp16-overflow",  # it names the module, as far as any tool can from the forward pass
}


class Guardtower(Tool):
    package = "guardtower"
    imports = ("guardtower.integrations.huggingface",)

    def attach(self, run: LiveRun) -> None:
        import guardtower
        from guardtower.integrations.huggingface import GuardtowerCallback

        monitors = []

        def tool_output(report: Any, model: Any) -> None:
            for finding in (*report.errors, *report.warnings):
                if finding.message.startswith("step_fn raised"):
                    run.cannot(f"its audit cannot call the model on this batch: {finding.message}")
                else:
                    run.say(finding.catalog_id or finding.check, finding.message)
            monitors.append(guardtower.monitor(model, on_nonfinite="warn").__enter__())
            model.register_forward_hook(hear_monitor)

        def hear_monitor(*_: Any) -> None:
            if hits := monitors[-1].hits:
                run.say("activation", f"non-finite activation in module {hits[0]}")

        class ToolAlarm(GuardtowerCallback):
            def on_train_begin(self, *values: Any, **parts: Any) -> None:
                parts["model"].train()  # Trainer does so a moment later, and the audit would warn
                parts["train_dataloader"] = PlainBatches(parts["train_dataloader"])
                super().on_train_begin(*values, **parts)
                tool_output(self.report, parts["model"])

        def audit(loop: Loop) -> None:
            report = guardtower.audit(loop.model, lambda: _loss(loop.forward()), optimizer=loop.optimizer)
            loop.model.zero_grad()
            tool_output(report, loop.model)

        run.on_trainer.append(lambda trainer: trainer.add_callback(ToolAlarm()))
        run.on_loop.append(audit)

    def cause(self, message: Message) -> str | None:
        return CAUSES["activation"] if "forward activations" in message.text else CAUSES.get(message.kind)


def _loss(output: Any) -> Any:
    """Where the loop computes its own loss, any function of the logits serves the audit."""
    loss = getattr(output, "loss", None)
    return getattr(output, "logits", output).square().mean() if loss is None else loss
