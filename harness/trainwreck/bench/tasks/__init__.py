"""Turns cases into tasks for any solver, and grades a solver's work."""
