"""The rewards of preference and online trainers: their figures, each completion's own, and the empty ones."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.integrations.trl.driver import TrlDriver
from trainwreck.recorder.loop.settings import scalars
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.batch.special_tokens import decoded
from trainwreck.recorder.tensors.transfer import fetch
from trainwreck.run.measurements.update import EmptyCompletions, PreferenceFigures

STEPS_FOLLOWED = 32
_FIGURES = {
    "equal_groups": "frac_reward_zero_std",
    "cut_completions": "completions/clipped_ratio",
    "reward": "reward",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}
_SETTINGS = ("max_completion_length", "num_generations", "temperature", "disable_dropout", "reference_free")
LONGEST_EMPTY = 16  # tokens. Longer completions are not decoded
_PARTS = ("prompt", "completion")
# By trainer, and then by the tokens of a prompt and its completion, since the trainer shuffles them.
_latest = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], dict[str, float]]]()


def scored(recorder: Recorder, call: Arguments) -> Listening:
    trainer = call.args[0]
    made = yield
    logged = getattr(trainer, "_logs", {}).get("rewards")
    if not (logged and trainer.model.training and isinstance(made, Mapping) and "completion_mask" in made):
        return
    ids, masks = ([fetch(made[f"{part}_{kind}"]) for part in _PARTS] for kind in ("ids", "mask"))
    rows, real = (np.hstack([one.value for one in both]) for both in (ids, masks))
    # The trainer logs every rank's rewards, in the order of the ranks.
    first = len(rows) * (trainer.accelerator.process_index - trainer.accelerator.num_processes)
    rewards = {f"reward {name}": list(values)[first:][: len(rows)] for name, values in logged.items()}
    if all(len(values) >= -first for values in logged.values()):
        _latest[trainer] = {
            tuple(row[kept != 0].tolist()): {name: values[index] for name, values in rewards.items()}
            for index, (row, kept) in enumerate(zip(rows, real, strict=True))
        }
        run = recorder.loop.current and recorder.loop.current.run
        tokenizer = run and run.driver.tokenizer()
        if run and tokenizer is not None and "advantages" in made:
            empty = _are_empty(ids[1].value, masks[1].value, tokenizer)
            run.note(_against_the_rest(empty, fetch(made["advantages"]).value, rewards))


def _are_empty(ids: NDArray[Any], mask: NDArray[Any], tokenizer: Any) -> NDArray[Any]:
    def is_empty(tokens: list[int]) -> bool:
        return 0 < len(tokens) <= LONGEST_EMPTY and not decoded(tokenizer, tokens, skip_special=True).strip()

    return np.array([is_empty(row[kept != 0].tolist()) for row, kept in zip(ids, mask, strict=True)])


def _against_the_rest(
    empty: NDArray[Any], advantages: NDArray[Any], rewards: dict[str, list[float]]
) -> EmptyCompletions:
    leads = {}
    if empty.any() and not empty.all():
        by_function = {name: np.nan_to_num(np.array(values, float)) for name, values in rewards.items()}
        leads = {name: values[empty].mean() - values[~empty].mean() for name, values in by_function.items()}
    best = max(leads, key=leads.__getitem__, default=None)
    return EmptyCompletions(
        completions=len(empty),
        empty=int(empty.sum()),
        advantage=float(np.nansum(advantages[empty])),
        favoured_by=best.removeprefix("reward ") if best and leads[best] > 0 else None,
    )


class RewardsObserver(Observer):
    """Adds the rewards to each sample's `answers`."""

    part = "rewards"

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        driver = self.run.driver
        known = _latest.get(driver.trainer) if isinstance(driver, TrlDriver) and driver.trainer else None
        batch = next((call.batch for call in reversed(micro.calls) if call.batch), None)
        if known is None:
            self.sleep_until()
        elif batch is not None:
            rows = (tuple(row[kept].tolist()) for row, kept in zip(batch.ids, batch.real, strict=True))
            found = [known.get(row, {}) for row in rows]
            names = dict.fromkeys(name for rewards in found for name in rewards)
            batch.answers = {name: [rewards.get(name, np.nan) for rewards in found] for name in names}
            micro.samples = batch.samples(micro.index)


class Preference(Observer):
    """Writes `PreferenceFigures`, with means over the step, at the trainer's first steps, however seldom it logs."""

    part = "preference"
    _pairs = _equal_pairs = 0

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        batch = micro.calls[0].batch if len(micro.calls) == 1 else None
        is_paired = self.run.settings.get("objective") in ("dpo", "reward")
        if is_paired and batch is not None and batch.ids.size and len(batch.ids) % 2 == 0:
            chosen, rejected = batch.ids.reshape(2, len(batch.ids) // 2, -1)
            self._pairs += len(chosen)
            self._equal_pairs += int((chosen == rejected).all(axis=1).sum())

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        driver = self.run.driver
        if not isinstance(driver, TrlDriver) or driver.objective not in ("dpo", "reward", "grpo"):
            self.sleep_until()
            return
        if self.run.nth_step >= STEPS_FOLLOWED:
            self.sleep_until()
        # The trainer gathers a list of each figure until it logs them.
        kept = getattr(driver.trainer, "_metrics", None) or getattr(driver.trainer, "_stored_metrics", {})
        kept = kept.get("train", kept)
        recent = step_state.backward_passes if self._pairs else 1
        lists = {field: kept[name][-recent:] for field, name in _FIGURES.items() if kept.get(name)}
        figures: dict[str, Any] = {name: float(sum(values)) / len(values) for name, values in lists.items()}
        figures |= {"pairs": self._pairs, "equal_pairs": self._equal_pairs} if self._pairs else {}
        self.run.note(PreferenceFigures(**figures, **scalars(driver.arguments, _SETTINGS)))
        self._pairs = self._equal_pairs = 0
