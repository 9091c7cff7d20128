"""Where the recorder listens to peft."""
