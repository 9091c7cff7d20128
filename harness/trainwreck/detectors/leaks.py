"""Reads the recorder's probes of what a position can attend to."""

from trainwreck.run.events.probes import AttentionLeak
from trainwreck.run.model import Run

# Tokens that go to other experts, or that change a quantizer's scale, move every output by some rounding.
MIN_LEAK, MIN_ROUNDED_LEAK = 1e-4, 0.05
NOISE_MULTIPLE = 4


def probes_of(run: Run, source: str) -> list[AttentionLeak]:
    return [event for event in run.events_of(AttentionLeak) if event.source == source]


def leaks(probe: AttentionLeak) -> bool:
    return probe.leak > max(MIN_LEAK if probe.exact else MIN_ROUNDED_LEAK, NOISE_MULTIPLE * probe.noise)
