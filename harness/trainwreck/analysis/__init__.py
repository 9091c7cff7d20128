"""What is made of whole runs: a diagnosis, the samples of a step, and their rows in the data file."""
