"""The rows and the inputs that reach the model."""
