"""What the model was fed: batches, their samples, their rows and their loss."""
