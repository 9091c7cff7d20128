"""Trials: a command runs for a few steps, and what it writes is thrown away. `run.run_trial` is the way in."""
