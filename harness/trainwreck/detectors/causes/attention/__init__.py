"""What a model's output depends on, and should not."""
