"""Where the recorder listens to trl."""
