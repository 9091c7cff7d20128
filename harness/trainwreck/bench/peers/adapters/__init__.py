"""One adapter for each other tool: how it is attached, and which cause each of its messages names."""
