"""What the symptom detectors need to know about a run's curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, Severity, lines
from trainwreck.detectors.objective import OBJECTIVE, require_fixed_targets
from trainwreck.detectors.symptoms.stats import median
from trainwreck.run.model import Floats, Run, Series
from trainwreck.run.records.data import NEXT_DATA_SET, Data
from trainwreck.run.records.progress import Log
from trainwreck.run.records.settings import Settings

CURVES = (Data, Log, Settings, *OBJECTIVE)  # the evidence of every symptom
TRAIN_ON = "Train for longer, or log more often."
MIN_RECORDS = 8  # fewer can show a fault, but cannot clear a run of one
SCALER_HALVINGS = 16  # a GradScaler starts at 2**16 and skips a step for each halving
ROUNDS_TO_ZERO = 1e-3  # Trainer logs four decimals: a loss this small is about to read 0.0
POLICY_OBJECTIVES = frozenset({"grpo", "ppo", "rloo"})
NEGATIVE_SHARE = 0.05  # a loss that is negative this often has no natural zero
FLOOR_SHARE = 0.1  # of the starting loss: changes far below this are too small to matter
HARDER, FEW_RECORDS = 1.15, 5  # times the loss before, in so many records on a new data set
LARGEST, SMALLEST = 1e100, 1e-100  # keeps sums and ratios of absurd values finite


def where(series: Series, keep: NDArray[np.bool_]) -> Series:
    return Series(series.steps[keep], series.values[keep])


def finite(series: Series) -> Series:
    kept = where(series, np.isfinite(series.values))
    return Series(kept.steps, np.clip(kept.values, -LARGEST, LARGEST))


def positive(series: Series) -> Series:
    kept = finite(series)
    return where(kept, kept.values > SMALLEST)


def need(series: Series, what: str, count: int = MIN_RECORDS) -> Series:
    if not len(series):
        raise NotChecked(f"the run has no usable record of the {what}", f"Log the {what}.")
    if len(series) < count:
        raise NotChecked(f"needs {count} records of the {what}, and the run has {len(series)}", TRAIN_ON)
    return series


def interval(series: Series) -> float:
    """The usual number of steps from one record to the next."""
    return median(np.diff(series.steps).astype(np.float64)) if len(series) > 1 else 1.0


def starting_level(values: Floats) -> float:
    return median(values[:3])


def on_log_scale(series: Series) -> Series:
    """Turns ratios into differences. The floor keeps the jitter of a loss near zero from looking large."""
    return Series(series.steps, np.log(series.values + FLOOR_SHARE * starting_level(series.values)))


def is_policy_run(run: Run) -> bool:
    """Whether the loss is a policy-gradient surrogate, which hovers about zero however training goes."""
    if run.settings.get("objective") in POLICY_OBJECTIVES or len(run.curve("reward")):
        return True
    # With the loss alone to go by, GRPO starts at zero, and its KL term then creeps up from there.
    loss = finite(run.curve("loss")).values
    moved = np.abs(loss[loss != 0])
    return bool(len(moved) and loss[0] == 0 and moved[0] <= ROUNDS_TO_ZERO)


def require_falling_loss(run: Run) -> None:
    require_fixed_targets(run)
    if is_policy_run(run):
        raise NotApplicable("the level of a policy-gradient loss does not tell how training goes")


def training_loss(run: Run, count: int = MIN_RECORDS) -> Series:
    """The records of a loss for which lower is better and ratios have a meaning."""
    require_falling_loss(run)
    loss = finite(run.curve("loss"))
    if np.count_nonzero(loss.values < 0) > NEGATIVE_SHARE * len(loss):
        raise NotApplicable("the loss takes negative values, so its ratios have no meaning")
    return need(positive(loss), "training loss", count)


def stages(run: Run, loss: Series) -> list[Series]:
    """Split where training moved on to a harder data set. Its first loss comes before any update on it."""
    moves = [one.step for one in run.events_of(Data) if one.name == NEXT_DATA_SET]
    cuts = []
    for at in np.unique(np.searchsorted(loss.steps, moves)):
        before, after = loss.values[max(at - 2 * FEW_RECORDS, 0) : at], loss.values[at : at + FEW_RECORDS]
        if len(before) and len(after) and min(after[0], median(after)) >= HARDER * median(before):
            cuts.append(at)
    return list(map(Series, np.split(loss.steps, cuts), np.split(loss.values, cuts)))


def evaluation_losses(run: Run) -> dict[str, Series]:
    """`eval_loss`, or else the loss on each of several evaluation sets."""
    if len(run.curve("eval_loss")):
        return {"eval_loss": run.curve("eval_loss")}
    return {
        name: series
        for name, series in run.curves.items()
        if name.startswith("eval_") and name.endswith("_loss") and len(series)
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def symptom(severity: Severity, step: int, sentences: Sequence[str], evidence: Mapping[str, Any]) -> Fault:
    """Its fix and its suspects depend on what else is found, so `likely_causes.py` adds them later."""
    return Fault(severity, lines(*sentences), "", step, evidence)
