"""The loss, the gradient, the update and the schedule."""
