"""Takes the figures of a preference trainer at its first steps, however seldom it logs them."""

from typing import Any

from trainwreck.recorder.calls import Call
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.window import Window

STEPS_FOLLOWED = 32
_FIGURES = (
    "frac_reward_zero_std",
    "completions/clipped_ratio",
    "reward",
    "rewards/chosen",
    "rewards/rejected",
)
_SETTINGS = ("max_completion_length", "num_generations", "temperature", "disable_dropout", "reference_free")


class Preference(Observer):
    """Writes `preference` at each of the first steps of trl's DPO, reward, GRPO and RLOO trainers.

    It holds the mean over the step of each figure in `_FIGURES` that the trainer keeps, and the arguments in
    `_SETTINGS`. For pairs it also has `pairs`, and `equal_pairs`: those whose two sides are the same tokens.
    """

    part = "preference"
    _pairs = _equal_pairs = 0

    def before_backward(self, window: Window, calls: list[Call], loss: Any) -> None:
        if self.run.settings.get("objective") in ("dpo", "reward"):
            for ids in (call.batch.ids for call in calls if call.batch is not None):
                if len(calls) == 1 and ids.size and len(ids) % 2 == 0:
                    chosen, rejected = ids.reshape(2, len(ids) // 2, -1)
                    self._pairs += len(chosen)
                    self._equal_pairs += int((chosen == rejected).all(axis=1).sum())

    def before_update(self, window: Window, optimizer: Any) -> None:
        trainer = self.run.trainer
        followed = self.run.settings.get("objective") in ("dpo", "reward", "grpo") and trainer is not None
        if not followed or self.run.nth_step >= STEPS_FOLLOWED:
            self.sleep_until()
        if not followed:
            return
        # The trainer gathers a list of each figure until it logs them.
        kept = getattr(trainer, "_metrics", None) or getattr(trainer, "_stored_metrics", {})
        kept = kept.get("train", kept)
        recent = window.backward_passes if self._pairs else 1
        lists = {name: kept[name][-recent:] for name in _FIGURES if kept.get(name)}
        figures = {name: float(sum(values)) / len(values) for name, values in lists.items()}
        given = {name: getattr(trainer.args, name, None) for name in _SETTINGS}
        settings = {name: value for name, value in given.items() if isinstance(value, int | float)}
        pairs = {"pairs": self._pairs, "equal_pairs": self._equal_pairs} if self._pairs else {}
        self.run.note("preference", **figures, **settings, **pairs)
        self._pairs = self._equal_pairs = 0
