"""The update and its schedule."""
