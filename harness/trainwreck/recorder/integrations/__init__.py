"""Where the recorder listens: one module for each library or kind of call."""
