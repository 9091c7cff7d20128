"""How the loss is computed from the outputs."""
