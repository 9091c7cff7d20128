"""How a Trainer will choose its best checkpoint."""

from trainwreck.recorder.integrations.transformers.trainer import TrainerDriver
from trainwreck.recorder.observers.base import Observer
from trainwreck.run.events.weights import CheckpointChoice


class BestCheckpoint(Observer):
    """Writes `CheckpointChoice` for a Trainer that picks a best checkpoint."""

    part = "best-checkpoint"

    def begin(self) -> None:
        arguments = self.run.driver.arguments if isinstance(self.run.driver, TrainerDriver) else None
        if arguments is not None and arguments.metric_for_best_model:
            self.run.note(
                CheckpointChoice(
                    metric=str(arguments.metric_for_best_model),
                    greater_is_better=bool(arguments.greater_is_better),
                )
            )
