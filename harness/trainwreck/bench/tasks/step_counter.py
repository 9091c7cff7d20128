"""Adds a byte to a file at each optimizer step. It is the `sitecustomize` of every process that the solver starts."""

import os

from torch.optim.optimizer import register_optimizer_step_post_hook

_steps = os.open(os.environ["OPTIMIZER_STEPS_FILE"], os.O_WRONLY | os.O_APPEND)
register_optimizer_step_post_hook(lambda *_: os.write(_steps, b"."))
