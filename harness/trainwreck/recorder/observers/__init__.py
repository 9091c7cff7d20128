"""Gathers the evidence for the cause detectors, from any model in any loop."""
