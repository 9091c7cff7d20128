"""Reads the recorder's probes of what a position can attend to."""

from trainwreck.detectors.base import PLAIN_RUN, NotChecked, RunView
from trainwreck.run.measurements.probes import AttentionLeak

# Tokens that go to other experts, or that change a quantizer's scale, move every output by some rounding.
MIN_LEAK, MIN_ROUNDED_LEAK = 1e-4, 0.05
NOISE_MULTIPLE = 4
PLAIN_LEAK = 0.5  # a probe that could not have shown this much has cleared nothing


def probes_of(run: RunView, source: str) -> list[AttentionLeak]:
    return [event for event in run.events_of(AttentionLeak) if event.source == source]


def first_leak(probes: list[AttentionLeak]) -> AttentionLeak | None:
    leak = next(filter(leaks, probes), None)
    if leak is None and all(NOISE_MULTIPLE * probe.noise > PLAIN_LEAK for probe in probes):
        raise NotChecked(
            "The model's outputs move too much by themselves, as with 8-bit layers or experts, for a leak to show.",
            PLAIN_RUN,
        )
    return leak


def leaks(probe: AttentionLeak) -> bool:
    return probe.leak > max(MIN_LEAK if probe.exact else MIN_ROUNDED_LEAK, NOISE_MULTIPLE * probe.noise)
