"""Where the recorder listens to transformers."""
