"""Where the recorder listens to pytorch."""
