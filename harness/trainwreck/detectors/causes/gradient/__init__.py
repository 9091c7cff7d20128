"""The gradient, from the backward pass to the optimizer."""
