"""The data that reaches the model, and its labels."""
