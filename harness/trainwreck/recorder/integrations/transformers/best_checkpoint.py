"""How a Trainer will choose its best checkpoint."""

from trainwreck.recorder.observers.base import Observer


class BestCheckpoint(Observer):
    """Writes `best-checkpoint` for a Trainer that picks one: the `metric`, and whether `greater_is_better`."""

    part = "best-checkpoint"

    def begin(self) -> None:
        arguments = getattr(self.run.trainer, "args", None)
        if arguments is not None and arguments.metric_for_best_model:
            self.run.note(
                "best-checkpoint",
                metric=str(arguments.metric_for_best_model),
                greater_is_better=bool(arguments.greater_is_better),
            )
