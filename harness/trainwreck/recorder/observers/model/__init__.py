"""Observers of the model itself."""
