"""Tells noise that a script adds to its gradients from a gradient that is stale or corrupted."""

import numpy as np

from trainwreck.run.model import Floats

STANDARD_ERRORS = 4
MIN_VALUES = 64
MAX_KURTOSIS = 3.8  # a Gaussian has 3. Gradients have heavy tails


def added_noise(applied: Floats, computed: Floats) -> float | None:
    """Its standard deviation, where `applied` is a multiple of `computed` plus noise of one size in every tensor.

    Each has a row for each tensor. Real gradients differ in size from tensor to tensor.
    """
    factor = max(float(np.sum(applied * computed) / np.sum(computed**2)), 0.0)
    rests = [np.unique(row) for row in applied - factor * computed]  # a small tensor's sample repeats itself
    pooled = np.concatenate(rests)
    size = float(np.sqrt(np.mean(pooled**2)))
    if len(rests) < 2 or len(pooled) < MIN_VALUES or not size or np.mean((pooled / size) ** 4) > MAX_KURTOSIS:
        return None
    for rest in rests:
        # The cube root of a mean of squares is nearly normal, even for a few values.
        variance = 2 / (9 * len(rest))
        if abs(np.cbrt(np.mean((rest / size) ** 2)) - 1 + variance) > STANDARD_ERRORS * np.sqrt(variance):
            return None
    return size
