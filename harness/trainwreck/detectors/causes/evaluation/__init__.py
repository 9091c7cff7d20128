"""Evaluation and generation, against training."""
