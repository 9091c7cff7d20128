"""Which tokens count as costly."""

import math
from collections.abc import Sequence

import numpy as np

from trainwreck.run.model import Run
from trainwreck.run.samples import Sample, Token

SURPRISE = 3.0  # nats: such a token is 20 times less likely than the usual one
LOOK_BACK = 20


def usual_loss(run: Run, step: int) -> float | None:
    """The median loss of the steps just before `step`."""
    recent = run.curve("loss").until(step - 1).values[-LOOK_BACK:]
    recent = recent[np.isfinite(recent)]
    return float(np.median(recent)) if len(recent) else None


def costly_threshold(run: Run, step: int, samples: Sequence[Sample]) -> float:
    """A whole batch can be bad, so the steps before it have a say in what is usual."""
    losses = [sample.loss for sample in samples if sample.loss is not None and math.isfinite(sample.loss)]
    levels = [float(np.median(losses)) if losses else None, usual_loss(run, step)]
    return min((level for level in levels if level is not None), default=0.0) + SURPRISE


def is_costly(token: Token, threshold: float) -> bool:
    return token.supervised and token.loss is not None and not token.loss <= threshold
